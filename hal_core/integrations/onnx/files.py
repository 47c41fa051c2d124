"""Models and their weights, out of files and protobufs."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped, unused-ignore]

import hal_core as hal
from hal_core.integrations.onnx import large_files
from hal_core.integrations.onnx.graph import BAD_DATA, Array, DType, words

Model: TypeAlias = onnx.ModelProto | str | os.PathLike[str]

LARGEST_FILE = 2**31 - 1
"""Protobuf's own limit. Weights in other files do not count."""

_LARGE_FILE = 16 << 20
_TYPES = {
    getattr(onnx.TensorProto, name.upper()): np.dtype(name)
    for name in words("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 double")
} | {onnx.TensorProto.FLOAT: np.dtype("float32"), onnx.TensorProto.BFLOAT16: np.dtype(hal.bfloat16)}


def load(model: Model) -> tuple[onnx.ModelProto, Weights]:
    """Return a model, and the reader of its weights."""
    if isinstance(model, onnx.ModelProto):
        return model, Weights(Path())
    if not isinstance(model, str | os.PathLike):
        raise hal.ArgumentError(
            f"The model is of type {type(model).__name__}, but must be a ModelProto or a path."
        )
    path = Path(model)
    try:
        if (size := path.stat().st_size) <= LARGEST_FILE:
            return _from_file(path, size)
    except (OSError, ProtobufError, onnx.parser.ParseError, *BAD_DATA) as error:
        raise hal.ArgumentError(f"{path} cannot be read as ONNX: {error}") from None
    raise hal.UnsupportedError(
        f"{path} has {size} bytes, but the limit is {LARGEST_FILE}. Save its weights as external "
        "data."
    )


def _from_file(path: Path, size: int) -> tuple[onnx.ModelProto, Weights]:
    form = onnx.serialization.registry.get_format_from_file_extension(path.suffix)
    if size >= _LARGE_FILE and form in (None, "protobuf"):
        with contextlib.suppress(OSError):  # There may be no room for a temporary file.
            model, moved = large_files.read_moving_weights(path)
            return model, Weights(path.parent, moved)
    return onnx.load(path, load_external_data=False), Weights(path.parent)


def element_type(code: int) -> DType:
    """Return one of ONNX's types as NumPy's, if tensors have it."""
    if code not in _TYPES:
        if not code or code not in onnx.TensorProto.DataType.values():
            raise hal.ArgumentError(f"its type is {code}, which is none of ONNX's.")
        raise hal.UnsupportedError(
            f"the type {onnx.TensorProto.DataType.Name(code).lower()} is not supported. Keep to: "
            f"{', '.join(dtype.name for dtype in _TYPES.values())}."
        )
    return _TYPES[code]


class Weights:
    """Reads tensors as read-only arrays. Those in files of their own are mapped, not copied."""

    def __init__(self, folder: Path, moved: mmap.mmap | None = None) -> None:
        self._folder, self._moved = folder, moved
        self._files: dict[str, mmap.mmap] = {}

    def read(self, tensor: onnx.TensorProto) -> Array:
        """Return a tensor's values."""
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise hal.ArgumentError(f"its shape is {shape}, but no size may be negative.")
        if tensor.data_location != tensor.EXTERNAL:
            array = onnx.numpy_helper.to_array(tensor)
        elif count := math.prod(shape):
            where = {entry.key: entry.value for entry in tensor.external_data}
            array = self._mapped(where, dtype, count).reshape(shape)
        else:
            array = np.empty(shape, dtype)
        array = np.require(array, requirements="A")
        array.flags.writeable = False
        return array

    def _mapped(self, where: dict[str, Any], dtype: DType, count: int) -> Array:
        location, offset = where.get("location", ""), int(where.get("offset", 0))
        if self._moved and location == large_files.LOCATION:
            return np.frombuffer(memoryview(self._moved)[offset:][: int(where["length"])], dtype)
        # Links are followed, since Hugging Face's cache is made of them.
        relative = Path(os.path.normpath(location))
        if relative.anchor or ".." in relative.parts:
            raise hal.ArgumentError(
                f"its data is in {location!r}, but must be inside the model's folder."
            )
        path, needed = self._folder / relative, count * dtype.itemsize
        if not path.is_file():
            raise hal.ArgumentError(
                f"its data is in {str(path)!r}, which is missing. Put that file beside the model, "
                "and pass the model's path."
            )
        present = min(int(where.get("length", needed)), path.stat().st_size - offset)
        if present < needed or offset < 0:
            raise hal.ArgumentError(
                f"it needs {needed} bytes at {offset} in {str(path)!r}, which is cut short. Fetch "
                "or export the model again."
            )
        if location not in self._files:
            with path.open("rb") as file:
                self._files[location] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._files[location], dtype, count, offset)
