"""Joining, stretching and padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from hal_core.contract import ArgumentError, Call
from hal_core.contract._arguments import as_shape, check_size
from hal_core.contract.operations.concat import concat_operation
from hal_core.contract.operations.pad import PAD
from hal_core.ops.elementwise import copy
from hal_core.ops.operands import as_tensor, as_tensors, number_operand
from hal_core.planning.dispatch import PLAN_ONLY, Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor, view_of

_PAD = Operator(PAD, "widths", "mode")


@functools.lru_cache(maxsize=256)
def _concat(count: int) -> Operator:
    return Operator(concat_operation(count), "axis")


def concat(
    tensors: Sequence[Operand],
    axis: int | None = 0,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Join tensors along one of their axes.

    Args:
        tensors: A list or a tuple. Their types are promoted.
        axis: The only axis on which their shapes may differ. With None they are flattened.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: There are none, or their shapes or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.concat([np.int8([1]), np.float32([2, 3])]).numpy().tolist()
        [1.0, 2.0, 3.0]
    """
    parts = as_tensors(tensors, "concat", stream)
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    return _concat(len(parts)).run(tuple(parts), (axis,), out, stream)


def stack(
    tensors: Sequence[Operand],
    axis: int = 0,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Join tensors of one shape along a new axis.

    Args:
        tensors: A list or a tuple. Their types are promoted.
        axis: The new axis's place in the result.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: There are none, or their shapes or devices disagree.
        UnsupportedError: No entry of the device can do it.
    """
    parts, call = as_tensors(tensors, "stack", stream), Call("stack")
    if len(shapes := {part.shape: None for part in parts}) > 1:
        raise call.error(
            f"the tensors must have one shape, but have {', '.join(map(str, shapes))}."
        )
    axis = call.axis(axis, (*parts[0].shape, 1))
    return concat(
        [part[*[slice(None)] * axis, None] for part in parts], axis, out=out, stream=stream
    )


def broadcast_to(
    x: Operand, shape: Sequence[int], *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Stretch axes of size 1, and add axes in front.

    Args:
        x: Data of any type, with any strides.
        shape: The result's.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        A read-only view, or `out` with a copy of it.

    Raises:
        ArgumentError: x does not broadcast to that shape.
        UnsupportedError: No entry of the device can do it.
    """
    view, shape = view_of(as_tensor(x, "broadcast_to: x", stream)), as_shape(shape)
    spec = view.layout.spec
    if Call("broadcast_to").broadcast(spec.shape, shape, "the shapes") != shape:
        raise ArgumentError(
            f"broadcast_to: x has shape {spec.shape}, which cannot shrink to {shape}."
        )
    check_size(shape, spec.dtype)
    stretched = view.part(shape, spec.broadcast(shape).strides)
    stretched.readonly = True
    if out is None and stream is not PLAN_ONLY:
        return Tensor(stretched)
    return copy(Tensor(stretched), spec.dtype, out=out, stream=stream)


def pad(
    x: Operand,
    widths: Any,
    *,
    mode: str = "constant",
    value: float = 0,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Add elements before and after each axis, as `numpy.pad`.

    Args:
        x: Data of any type, with any strides.
        widths: A number, a (before, after) pair, or one such pair for each axis.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap".
        value: The number for the mode "constant".
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: A width is negative, the mode is unknown, or the type cannot hold the value.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.pad(np.int32([1, 2, 3]), (2, 1), mode="reflect").numpy().tolist()
        [3, 2, 1, 2, 3, 2]
    """
    x = as_tensor(x, "pad: x", stream)
    return _PAD.run((x, number_operand(value, x.dtype, "pad: value")), (widths, mode), out, stream)
