"""Max and average pooling."""

from __future__ import annotations

from typing import Any

from hal_core.contract import PoolKind, PoolProblem, ceil_div
from hal_core.ops import checks
from hal_core.ops.dispatch import Call, Operand, Operator
from hal_core.ops.geometry import Axes, Padding, Sizes, per_axis, slide
from hal_core.ops.task import Task
from hal_core.runtime.layout import Layout, as_flag
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor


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
    """Return the greatest value in each window, in 1 to 3 dimensions. `stride` is the window's."""
    parameters = (PoolKind.MAX, window, stride, padding, dilation, ceil_mode, layout, False)
    return _MAX.run((x,), parameters, out, stream)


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
    """Return the mean of each window. Padding is left out of it unless `count_padding`."""
    geometry = (window, stride, padding, dilation, ceil_mode, layout)
    return _AVERAGE.run((x,), (PoolKind.AVERAGE, *geometry, count_padding), out, stream)


def _describe(
    call: Call,
    x: Layout,
    kind: PoolKind,
    window: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    layout: Any,
    count_padding: Any,
) -> Task:
    axes = Axes(call, layout, "x", x.spec.shape)
    dtype = checks.common_float(call, x=x)
    shape = axes.inner_shape(x.spec.shape)
    window = per_axis(call, window, "window", axes.rank)
    stride = window if stride is None else stride
    ceil_mode = as_flag(ceil_mode, f"{call.name}: ceil_mode")
    count_padding = as_flag(count_padding, f"{call.name}: count_padding")
    geometry = slide(call, shape[2:], window, stride, padding, dilation, ceil_mode=ceil_mode)
    overhangs = False
    for size, taps, step, (before, after), gap, places in zip(
        shape[2:],
        window,
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        geometry.sizes,
        strict=True,
    ):
        if _has_empty_window(size, taps, step, before, gap, places):
            raise call.error(
                f"with padding {geometry.padding}, a window of {window} holds nothing of x. "
                "Use less padding or dilation."
            )
        overhangs |= (places - 1) * step + (taps - 1) * gap >= size + before + after
    y_shape = axes.user_shape((*shape[:2], *geometry.sizes))
    y = checks.output_of(call, x, y_shape, dtype, axes.order_like(x))
    if not y.nbytes:
        return Task(y)
    given = (axes.spec(x), axes.spec(y))
    staged = tuple(map(checks.forwards, given))
    problem = PoolProblem(
        kind=kind,
        x=staged[0],
        y=staged[1],
        window=window,
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        ceil_mode=overhangs,
        count_padding=count_padding,
        options=call.options,
    )
    return Task(y, problem, given, staged)


def _has_empty_window(size: int, taps: int, step: int, before: int, gap: int, places: int) -> bool:
    if before > (taps - 1) * gap or (places - 1) * step - before >= size:
        return True
    # A window that starts in the padding can also step over an input narrower than its gaps.
    starts = range(-before, 0, step)[: min(places, gap)] if gap > size else ()
    return any(start + ceil_div(-start, gap) * gap >= size for start in starts)


_MAX = Operator("max_pool", _describe, ("x",))
_AVERAGE = Operator("avg_pool", _describe, ("x",))
