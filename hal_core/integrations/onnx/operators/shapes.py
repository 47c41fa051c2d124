"""Operators that read shapes, make tensors of a shape, or only move data."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator
from hal_core.integrations.onnx.namespaces import HALVES, along, axis_of, is_float, listed


def _shape(xp: Any, node: Node, x: Any) -> Any:
    return np.array(x.shape[node["start"] : node["end"]], np.int64)


def _reshape(xp: Any, node: Node, x: Any, shape: Any) -> Any:
    sizes = shape.tolist()
    if 0 in sizes and not node["allowzero"]:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if node["keeps_batch"]:
        sizes[0] = x.shape[0]
    return x.reshape(sizes)


def flatten(x: Any, axis: int) -> Any:
    """Return a matrix whose columns are the axes from this one on."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(xp: Any, node: Node, x: Any, axes: Any = None) -> Any:
    axes = listed(axes, node["axes"])
    if not axes:
        return x.reshape([size for size in x.shape if size != 1])
    dropped = {axis_of(axis, x.ndim) for axis in axes}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(xp: Any, node: Node, x: Any, axes: Any = None) -> Any:
    axes, shape = listed(axes, node["axes"]), list(x.shape)
    rank = len(shape) + len(axes)
    for axis in sorted([axis_of(axis, rank) for axis in axes]):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _slice(
    xp: Any,
    node: Node,
    x: Any,
    starts: Any = None,
    ends: Any = None,
    axes: Any = None,
    steps: Any = None,
) -> Any:
    starts, ends = listed(starts, node["starts"]), listed(ends, node["ends"])
    axes = listed(axes, node["axes"]) or range(len(starts))
    steps = listed(steps, None) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(xp: Any, node: Node, x: Any, sizes: Any = None) -> Any:
    axis, count = node["axis"], len(node.outputs)
    length, sizes = x.shape[axis], listed(sizes, node["split"])
    if sizes and (sum(sizes) != length or len(sizes) != count or min(sizes) < 0):
        raise hal.ArgumentError(f"{sizes} is no way to split {length} elements in {count}.")
    ends = itertools.accumulate(sizes or [hal.ceil_div(length, count)] * count, initial=0)
    return tuple(along(x, axis, slice(*pair)) for pair in itertools.pairwise(ends))


def _expand(xp: Any, node: Node, x: Any, shape: Any) -> Any:
    return xp.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist()))


def _tile(xp: Any, node: Node, x: Any, repeats: Any) -> Any:
    pairs = list(zip(repeats.tolist(), x.shape, strict=True))
    for axis, (count, size) in enumerate(pairs):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            copies = xp.broadcast_to(along(x, axis, None), (*before, count, size, *after))
            x = copies.reshape(*before, count * size, *after)
    return x


def _pad(xp: Any, node: Node, x: Any, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    pads, axes = listed(pads, node["pads"]), listed(axes, range(x.ndim))
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis]
        if before < 0 or after < 0:
            x = along(x, axis, slice(max(-before, 0), after if after < 0 else None))
        # To cut more than there is takes from the padding at the other end.
        widths[axis] = max(before + min(size + after, 0), 0), max(after + min(size + before, 0), 0)
    if not any(map(any, widths)):
        return x
    (value,) = listed(value, None) or [node["value"] or 0]
    return xp.pad(x, widths, mode=node["mode"], value=value)


def _fill(xp: Any, node: Node, shape: Any) -> Any:
    value = np.float32(0) if node["value"] is None else node["value"]
    return xp.full(shape.tolist(), value.item(), value.dtype)


def _range(xp: Any, node: Node, start: Any, limit: Any, delta: Any) -> Any:
    dtype, first, last, step = start.dtype, start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if is_float(start) else -((first - last) // step)
    places = xp.arange(max(count, 0))
    if is_float(start):
        places = xp.astype(places, "float32" if dtype in HALVES else dtype)
    return xp.astype(places if (first, step) == (0, 1) else places * step + first, dtype)


def _diagonals(xp: Any, shape: Any) -> Any:
    return xp.arange(shape[-1]) - xp.arange(shape[-2])[:, None]


def _triangle(xp: Any, node: Node, x: Any, k: Any = 0) -> Any:
    compare = xp.greater_equal if node["upper"] else xp.less_equal
    kept = compare(_diagonals(xp, x.shape), 0 if k is None else k)
    return xp.where(kept, x, x.dtype.type(0))


def _eye(xp: Any, node: Node, x: Any) -> Any:
    assert node.outputs[0]
    return xp.astype(_diagonals(xp, x.shape) == node["k"], node.outputs[0].dtype)


def _depth_to_space(xp: Any, node: Node, x: Any) -> Any:
    (batch, channels, height, width), n = x.shape, node["blocksize"]
    if node["mode"] == "CRD":
        x = x.reshape(batch, channels // n**2, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        x = x.reshape(batch, n, n, channels // n**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, channels // n**2, height * n, width * n)


def _space_to_depth(xp: Any, node: Node, x: Any) -> Any:
    (batch, channels, height, width), n = x.shape, node["blocksize"]
    x = x.reshape(batch, channels, height // n, n, width // n, n)
    x = x.transpose((0, 1, 3, 5, 2, 4) if node["mode"] == "CRD" else (0, 3, 5, 1, 2, 4))
    return x.reshape(batch, channels * n**2, height // n, width // n)


TABLE = {
    "Concat": Operator(
        lambda xp, node, *parts: xp.concat(parts, 1 if node["axis"] is None else node["axis"])
    ),
    "ConstantOfShape": Operator(_fill, host=[0], grows=True),
    "DepthToSpace": Operator(_depth_to_space),
    "Expand": Operator(_expand, host=[1], grows=True),
    "EyeLike": Operator(_eye, unread=[0], grows=True),
    "Flatten": Operator(lambda xp, node, x: flatten(x, node["axis"])),
    "Pad": Operator(_pad, host=[1, 2, 3], grows=True),
    "Range": Operator(_range, host=[0, 1, 2], grows=True),
    "Reshape": Operator(_reshape, host=[1]),
    "Shape": Operator(_shape, unread=[0]),
    "Size": Operator(lambda xp, node, x: np.array(x.size, np.int64), unread=[0]),
    "Slice": Operator(_slice, host=[1, 2, 3, 4]),
    "SpaceToDepth": Operator(_space_to_depth),
    "Split": Operator(_split, host=[1]),
    "Squeeze": Operator(_squeeze, host=[1]),
    "Tile": Operator(_tile, host=[1], grows=True),
    "Transpose": Operator(lambda xp, node, x: x.transpose(node["perm"] or range(x.ndim)[::-1])),
    "Trilu": Operator(_triangle),
    "Unsqueeze": Operator(_unsqueeze, host=[1]),
}
