"""The operators that only move data.

Each takes tensors or NumPy arrays: constants are folded, and shapes worked out, on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.network import Node


def _listed(node: Node, name: str, given: Any) -> Any:
    """Return integers that are an input in newer opsets and an attribute in older ones."""
    return node.attributes.get(name) if given is None else np.ravel(given).tolist()


def axis_of(axis: int, ndim: int) -> int:
    """Return an axis counted from the front."""
    if not -ndim <= axis < ndim:
        raise hal.ArgumentError(f"the axis is {axis}, but there are {ndim} axes.")
    return axis % ndim


def _constant(node: Node) -> Any:
    ((kind, value),) = node.attributes.items()
    if kind == "value":
        return value
    if kind.startswith(("value_float", "value_int")):
        return np.array(value, np.float32 if "float" in kind else np.int64)
    raise node.refusal(f"it has a {kind}, but must hold dense numbers")


def _reshape(node: Node, x: Any, shape: Any) -> Any:
    keep_zeros = node.attributes.get("allowzero", 0)
    sizes = enumerate(shape.tolist())
    return x.reshape([x.shape[i] if size == 0 and not keep_zeros else size for i, size in sizes])


def flatten(x: Any, axis: int) -> Any:
    """Return a matrix whose columns are the axes from this one on."""
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _squeeze(node: Node, x: Any, axes: Any = None) -> Any:
    axes = _listed(node, "axes", axes)
    if axes is None:
        return x.reshape([size for size in x.shape if size != 1])
    dropped = {axis_of(axis, x.ndim) for axis in axes}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(node: Node, x: Any, axes: Any = None) -> Any:
    axes, shape = _listed(node, "axes", axes), list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _shape(node: Node, x: Any) -> Any:
    return np.array(x.shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)


def _slice(
    node: Node, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    starts, ends = _listed(node, "starts", starts), _listed(node, "ends", ends)
    axes = _listed(node, "axes", axes) or range(len(starts))
    steps = _listed(node, "steps", steps) or [1] * len(starts)
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _gather(node: Node, x: Any, indices: Any) -> Any:
    axis = axis_of(node.attributes.get("axis", 0), x.ndim)
    if not isinstance(x, hal.Tensor):
        return np.take(x, indices, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    y = x.device.empty((*before, *indices.shape, *after), x.dtype)
    leading = (slice(None),) * axis
    for place, index in np.ndenumerate(indices):
        hal.copy(x[(*leading, int(index))], out=y[(*leading, *place)])
    return y


def concatenate(parts: Sequence[Any], axis: int) -> Any:
    """Join parts along an axis. The result is channels-last if one of them is."""
    first = parts[0]
    if not isinstance(first, hal.Tensor):
        return np.concatenate(parts, axis)
    axis = axis_of(axis, first.ndim)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if first.ndim > 2 and any(part.strides[1] < part.strides[-1] for part in parts):
        y = channels_first(first.device.empty((shape[0], *shape[2:], shape[1]), first.dtype))
    else:
        y = first.device.empty(shape, first.dtype)
    start = 0
    for part in parts:
        end = start + part.shape[axis]
        hal.copy(part, out=y[(*[slice(None)] * axis, slice(start, end))])
        start = end
    return y


def channels_last(x: Any) -> Any:
    """Return a view of (N, C, ...) as (N, ..., C)."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Any) -> Any:
    """Return a view of (N, ..., C) as (N, C, ...)."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def row_major(x: hal.Tensor) -> hal.Tensor:
    """Return the tensor if it is contiguous, and else a copy that is."""
    step = x.dtype.itemsize
    for size, stride in zip(reversed(x.shape), reversed(x.strides), strict=True):
        if size > 1 and stride != step:
            return hal.copy(x, order="C")
        step *= size
    return x


VIEWS: dict[str, Callable[..., Any]] = {
    "Concat": lambda node, *parts: concatenate(parts, node.attributes.get("axis", 1)),
    "Constant": _constant,
    "Flatten": lambda node, x: flatten(x, node.attributes.get("axis", 1)),
    "Gather": _gather,
    "Identity": lambda node, x: x,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": lambda node, x: x.transpose(node.attributes.get("perm")),
    "Unsqueeze": _unsqueeze,
}
"""`function(node, *inputs)` for each operator."""
