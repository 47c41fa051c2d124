"""Max and average pooling."""

from __future__ import annotations

from hal_core.contract.operations._windows import Padding, Sizes
from hal_core.contract.operations.pool import AVG_POOL, MAX_POOL
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_GEOMETRY = ("window", "stride", "padding", "dilation", "ceil_mode", "layout")
_MAX = Operator(MAX_POOL, *_GEOMETRY)
_AVERAGE = Operator(AVG_POOL, *_GEOMETRY, "count_padding")


def max_pool(
    x: Operand,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str = "channels_first",
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the greatest value in each window. Padding never wins, and NaN always does.

    Args:
        x: Images of a floating-point type, int8 or uint8, in 1 to 3 dimensions, with any strides.
        window: Its size: a number, or one for each spatial axis.
        stride: Its step, likewise; by default its size.
        padding: As for `hal.conv`. Every window must hold some of x.
        dilation: The step between its taps: a number, or one for each spatial axis.
        ceil_mode: Keep a last window that reaches past the padding, as in PyTorch.
        layout: What the axes mean: "channels_first" ("NCHW") or "channels_last" ("NHWC").
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: The geometry is invalid, or the type is another one.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.max_pool(np.float32([[[1, 5, 2, 3]]]), 2).numpy().tolist()
        [[[5.0, 3.0]]]
    """
    return _MAX.run((x,), (window, stride, padding, dilation, ceil_mode, layout), out, stream)


def avg_pool(
    x: Operand,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str = "channels_first",
    count_padding: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the mean of each window.

    Args:
        x: Images of a floating-point type, in 1 to 3 dimensions, with any strides.
        window: Its size: a number, or one for each spatial axis.
        stride: Its step, likewise; by default its size.
        padding: As for `hal.conv`. Every window must hold some of x.
        dilation: The step between its taps: a number, or one for each spatial axis.
        ceil_mode: Keep a last window that reaches past the padding, as in PyTorch.
        layout: What the axes mean: "channels_first" ("NCHW") or "channels_last" ("NHWC").
        count_padding: Count the padding as zeros. By default it is left out of the mean.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: The geometry is invalid, or the type is not a floating-point one.
        UnsupportedError: No entry of the device can do it.
    """
    parameters = (window, stride, padding, dilation, ceil_mode, layout, count_padding)
    return _AVERAGE.run((x,), parameters, out, stream)
