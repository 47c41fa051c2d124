"""Reading and writing by integer tensors."""

from __future__ import annotations

from typing import Any

from hal_core.contract._recovery import recovering
from hal_core.contract.operations.gather import TAKE, TAKE_ALONG_AXIS
from hal_core.contract.operations.scatter import SCATTER
from hal_core.ops.operands import as_tensor
from hal_core.planning.dispatch import PLAN_ONLY, Operand, Operator
from hal_core.runtime.copies.faults import fail_if_set
from hal_core.runtime.stream import Stream, stream_state
from hal_core.runtime.streams.state import stream_for
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.tensors.tensor import Tensor, view_of

_TAKE = Operator(TAKE, "axis")
_TAKE_ALONG_AXIS = Operator(TAKE_ALONG_AXIS, "axis")
_SCATTER = Operator(SCATTER, "axis", "reduce")


def take(
    x: Operand,
    indices: Operand,
    axis: int | None = None,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the slices along an axis that the indices name.

    An index out of range makes the operation fail, so that reading its result raises BackendError.

    Args:
        x: Data of any type, with any strides.
        indices: Integers. A negative one counts from the end. They may have any shape.
        axis: It may be left out if x has only one.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor with the indices' axes in place of that one.

    Raises:
        ArgumentError: The axis is missing or out of range, or the indices are no integers.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.take(np.int32([10, 20, 30]), np.array([-1, 0])).numpy().tolist()
        [30, 10]
    """
    return _checked(_TAKE, (x, indices), (axis,), out, stream)


def take_along_axis(
    x: Operand,
    indices: Operand,
    axis: int = -1,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return, for each index, that element of its own line along an axis.

    An index out of range makes the operation fail, so that reading its result raises BackendError.

    Args:
        x: Data of any type, with any strides.
        indices: Integers. A negative one counts from the end. They have as many axes as x, and the
            other axes broadcast.
        axis: The axis that they index.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: The shapes disagree, or the indices are no integers.
        UnsupportedError: No entry of the device can do it.
    """
    return _checked(_TAKE_ALONG_AXIS, (x, indices), (axis,), out, stream)


def scatter(
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    axis: int = 0,
    reduce: str | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return x with each update put where its index says along an axis, as `torch.scatter`.

    An index out of range makes the operation fail, so that reading its result raises BackendError.

    Args:
        x: Data of any type, with any strides.
        indices: Integers. A negative one counts from the end. They have as many axes as x, and are
            no longer on the other axes.
        updates: Of x's type, and at least the indices' shape.
        axis: The axis that they index.
        reduce: "add", "max" or "min" combines the updates with x. With None they replace it.
        out: Where to write the result. It may be exactly x.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: Shapes or types disagree, or `reduce` is unknown.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> ones, at = np.ones(3), np.array([2, 0, 2])
        >>> hal.scatter(ones, at, np.float64([10, 20, 30]), reduce="add").numpy().tolist()
        [21.0, 1.0, 41.0]
    """
    return _checked(_SCATTER, (x, indices, updates), (axis, reduce), out, stream)


@recovering
def _checked(
    operator: Operator, inputs: tuple[Any, ...], parameters: Any, out: Any, stream: Any
) -> Tensor:
    """Run an operation whose second output says whether an index was out of range."""
    name = operator.operation.name
    if out is not None:
        inputs = (as_tensor(inputs[0], f"{name}: x", stream), *inputs[1:])
        out = out, inputs[0].device.empty((), "int32")
    results = operator.run(inputs, parameters, out, stream)
    if stream is PLAN_ONLY or TRACE.get():
        return results
    y, fault = map(view_of, results)
    fail_if_set(name, fault, y, stream_for(y.layout.device, stream_state(stream)))
    return results[0]
