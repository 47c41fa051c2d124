"""A model's inputs: read from a file, or made up."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal_core.cli.benchmarking.memory import host_room
from hal_core.contract import ArgumentError, OutOfMemoryError
from hal_core.contract.reference import Array
from hal_core.contract.sizes import format_size

_SAVE = "Save the inputs with numpy.savez(FILE, NAME=ARRAY, ...)."


def read_feeds(file: Path, inputs: Sequence[Any]) -> dict[str, Array]:
    """Return the arrays of an .npz or .npy file, under the model's names and in its types."""
    arrays = _load(file)
    names = [wanted.name for wanted in inputs]
    if list(arrays) == [f"arr_{place}" for place in range(len(names))]:  # saved without names
        arrays = dict(zip(names, arrays.values(), strict=True))
    if set(arrays) != set(names):
        raise ArgumentError(f"{file} holds {list(arrays)}, but the model takes {names}. {_SAVE}")
    return {wanted.name: _converted(file, arrays[wanted.name], wanted) for wanted in inputs}


def _load(file: Path) -> dict[str, Array]:
    try:
        with file.open("rb") as stream:
            loaded = np.load(stream)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ArgumentError(f"--inputs: cannot read {file}: {error.strerror or error}.") from None
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own kinds
        # NumPy takes any unknown file for a pickle, and advises loading it as one.
        reason = "" if "pickle" in str(error) else f" ({error})"
        message = f"{file} is damaged, or is no .npz or .npy file of numbers{reason}. {_SAVE}"
        raise ArgumentError(message) from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{file} is an archive of other things than arrays. {_SAVE}")
    return arrays


def _converted(file: Path, array: Array, wanted: Any) -> Array:
    """Round floats to the model's, as NumPy's default is float64. Change no other value."""
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted: Array = array.astype(wanted.dtype, copy=False)
        if converted.dtype.kind in "biu":
            kept = np.array_equal(converted, array)
        else:
            kept = np.array_equal(np.isfinite(converted), np.isfinite(array))
        if kept:
            return converted
    raise ArgumentError(
        f"{file}: {wanted.name!r} holds {array.dtype} values that do not fit the model's"
        f" {wanted.dtype}. Convert them before saving."
    )


def make_feeds(inputs: Sequence[Any], shape_options: Sequence[str]) -> dict[str, Array]:
    """Return seeded inputs. An open size comes from --shape, or is 1 on the first axis."""
    given = _given_shapes(inputs, shape_options)
    symbols = {
        symbol: size
        for wanted in inputs
        for symbol, size in zip(wanted.shape or (), given.get(wanted.name, ()), strict=False)
        if isinstance(symbol, str)
    }
    shapes = [given.get(wanted.name) or _settled(wanted, symbols) for wanted in inputs]
    # Each is drawn in float32 or held in its own type, and then copied.
    need = sum(math.prod(s) * (4 + x.dtype.itemsize) for s, x in zip(shapes, inputs, strict=True))
    if (room := host_room()) is not None and need > room:
        raise OutOfMemoryError(
            f"The inputs are too large: making them needs {format_size(need)} of memory, and"
            f" {format_size(room)} is free. Use a smaller --shape."
        )
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], dtype: Any) -> Array:
        if dtype == np.uint8:  # an image
            return np.asarray(random.integers(0, 256, shape, np.uint8))
        if dtype.kind in "biu":  # 1 is valid as a token, a mask and a length
            return np.ones(shape, dtype)
        return np.asarray(random.standard_normal(shape, np.float32), dtype)

    return {x.name: draw(shape, x.dtype) for x, shape in zip(inputs, shapes, strict=True)}


def _given_shapes(inputs: Sequence[Any], options: Sequence[str]) -> dict[str, tuple[int, ...]]:
    names, given = [wanted.name for wanted in inputs], {}
    for option in options:
        name, _, sizes = option.rpartition("=")
        name = names[0] if not name and len(names) == 1 else name
        if name not in names:
            raise ArgumentError(
                f"--shape {option}: it must start with one of the model's inputs, {names}, and `=`."
            )
        parts = re.split("[xX,]", sizes.strip("()[] "))
        if len(parts) > 32 or not all(re.fullmatch(" *[1-9][0-9]{0,9} *", n) for n in parts):
            raise ArgumentError(
                f"--shape {option}: {sizes!r} is no shape. Give sizes of 1 or more, as in 1x128."
            )
        if name in given:
            raise ArgumentError(f"--shape is given twice for {name!r}. Give one shape a run.")
        given[name] = tuple(map(int, parts))
    return given


def _settled(wanted: Any, symbols: dict[str, int]) -> tuple[int, ...]:
    shape = [symbols.get(size, size) for size in wanted.shape or ()]
    if shape and not isinstance(shape[0], int):
        shape[0] = 1
    if wanted.shape is None or not all(isinstance(size, int) for size in shape):
        example = "x".join(str(n if isinstance(n, int) else 128) for n in shape or (1, None))
        raise ArgumentError(
            f"The input {wanted.name!r} has the open shape {wanted.shape}. Give its sizes,"
            f" as in --shape {wanted.name}={example}, or give --inputs FILE.npz."
        )
    return tuple(shape)
