"""Reads a model so that its large weights lie in a temporary file, and never all in memory.

The model's own file is not mapped instead, because its owner is free to overwrite it.
"""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx

LOCATION = "\0"
"""What a moved tensor gives as its external file. No real one has this name."""

_SMALLEST_MOVED_BYTES = 64 << 10
_MOST_FIELDS = 200_000  # Beyond these, protobuf reads the rest, which is much faster.
_VARINT, _LENGTH_FIRST = 0, 2


def read_moving_weights(path: Path) -> tuple[onnx.ModelProto, mmap.mmap | None]:
    """Return a model in binary protobuf, and the mapping that its moved tensors refer to."""
    model = onnx.ModelProto()
    with path.open("rb") as file, tempfile.TemporaryFile() as store:
        for graph_end in _find(file, path.stat().st_size, model, "graph"):
            for end in _find(file, graph_end, model.graph, "initializer"):
                tensor = onnx.TensorProto.FromString(file.read(end - file.tell()))
                if tensor.data_location != tensor.EXTERNAL and (data := tensor.raw_data):
                    _move(tensor, data, store)
                model.graph.initializer.append(tensor)
        store.flush()
        pages = mmap.mmap(store.fileno(), 0, access=mmap.ACCESS_READ) if store.tell() else None
    return model, pages


def _move(tensor: onnx.TensorProto, data: bytes, store: BinaryIO) -> None:
    store.write(bytes(-store.tell() % mmap.PAGESIZE))
    where = {"location": LOCATION, "offset": store.tell(), "length": store.write(data)}
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))


def _find(file: BinaryIO, end: int, message: Any, name: str) -> Iterator[int]:
    """Stop inside each large field of this name, and give its end. Merge the rest into `message`.

    Whatever is odd or damaged goes to protobuf too, which then says what is wrong.
    """
    wanted, unread = message.DESCRIPTOR.fields_by_name[name].number, file.tell()

    def merge_up_to(place: int) -> None:
        file.seek(unread)
        message.MergeFromString(file.read(place - unread))

    for _ in range(_MOST_FIELDS):
        start = file.tell()
        number, form = divmod(_varint(file), 8)
        length = _varint(file) * (form == _LENGTH_FIRST)
        inside = file.tell()
        if not number or form not in (_VARINT, _LENGTH_FIRST) or inside + length > end:
            break
        if number == wanted and length >= _SMALLEST_MOVED_BYTES:
            merge_up_to(start)
            file.seek(inside)
            yield (unread := inside + length)
        file.seek(inside + length)
    merge_up_to(end)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value
