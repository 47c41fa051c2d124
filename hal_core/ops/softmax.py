"""Softmax, log-softmax and their backward pass."""

from __future__ import annotations

from hal_core.contract.operations.softmax import LOG_SOFTMAX, SOFTMAX, SOFTMAX_BACKWARD
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_SOFTMAX = Operator(SOFTMAX, "axis")
_LOG_SOFTMAX = Operator(LOG_SOFTMAX, "axis")
_BACKWARD = Operator(SOFTMAX_BACKWARD, "axis", "log")


def softmax(
    x: Operand, axis: int = -1, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `exp(x) / sum(exp(x))` along an axis, without overflow.

    Args:
        x: Floating-point data, with any strides. A row with NaN or +inf, or of only -inf,
            gives NaN.
        axis: The axis along which the rows run; negative counts from the end.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: The axis is out of range, or the type is not a floating-point one.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.softmax(np.float32([1000, 1000])).numpy().tolist()
        [0.5, 0.5]
    """
    return _SOFTMAX.run((x, None), (axis,), out, stream)


def log_softmax(
    x: Operand, axis: int = -1, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return the logarithm of softmax along an axis, without underflow.

    Args:
        x: Floating-point data, with any strides. A row with NaN or +inf, or of only -inf,
            gives NaN.
        axis: The axis along which the rows run; negative counts from the end.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: The axis is out of range, or the type is not a floating-point one.
        UnsupportedError: No entry of the device can do it.
    """
    return _LOG_SOFTMAX.run((x, None), (axis,), out, stream)


def softmax_backward(
    y: Operand,
    dy: Operand,
    axis: int = -1,
    *,
    log: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of softmax's input, or of log-softmax's.

    Args:
        y: The forward pass's result.
        dy: The gradient of that result, of the same shape and type.
        axis: The forward pass's axis.
        log: The forward pass was `log_softmax`.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as y does.

    Raises:
        ArgumentError: The axis is out of range, or shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.
    """
    return _BACKWARD.run((y, dy), (axis, log), out, stream)
