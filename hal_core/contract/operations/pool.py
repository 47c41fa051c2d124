"""Max and average pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

from hal_core.contract._arrays import FLOAT_TYPES, Array, as_dtype, is_float, np, wide
from hal_core.contract._rounding import ceil_div
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import WIDEN, Form, Rewrite, restaged
from hal_core.contract.operations import _windows as windows
from hal_core.contract.operations.quantize import BYTE_TYPES
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


class PoolKind(StrEnum):
    """How a window becomes one number."""

    MAX = "max"
    AVERAGE = "average"


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    """Pooling in 1 to 3 dimensions; axes as in ConvProblem. Every window holds some of x.

    Since contract version 2, the maximum also takes int8 and uint8.

    Buffers: (x, y).
    """

    kind: PoolKind
    x: TensorSpec
    y: TensorSpec
    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    ceil_mode: bool = False
    """Some last window reaches past the padding. What lies there is never counted."""
    count_padding: bool = False
    """An average's divisor counts the padding in its window."""

    version_1_hook = "hal_pool_entries"

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", PoolKind(self.kind))

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "y": Role.OUTPUT}

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return {"x": 0, "y": 0}, {"x": 1, "y": 1}

    def reference(self, *inputs: Any) -> Array:
        names = ("window", "stride", "padding", "dilation", "count_padding")
        return pool(inputs[0], self.kind, self.y.shape[2:], **{n: getattr(self, n) for n in names})

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        widen = WIDEN if is_float(self.x.dtype) else [Rewrite(8, _in_float32)]
        return windows.LIFT, widen, windows.IMAGE_LAYOUTS

    @property
    def contract_version(self) -> int:
        return 1 if is_float(self.x.dtype) else 2

    @property
    def label(self) -> str:
        return f"pool {self.kind}"


def _in_float32(problem: PoolProblem) -> Form | None:
    staged = [spec.densified(dtype=as_dtype("float32")) for spec in (problem.x, problem.y)]
    return restaged(problem, "float32", staged)


def _describe(
    kind: PoolKind,
    call: Call,
    x: TensorSpec,
    window: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    layout: Any = "channels_first",
    count_padding: Any = False,
) -> Form:
    axes = windows.Axes(call, layout, "x", x.shape)
    is_quantized = kind is PoolKind.MAX and x.dtype.name in BYTE_TYPES
    dtype, shape = x.dtype if is_quantized else call.common_float(x=x), axes.inner_shape(x.shape)
    window = windows.per_axis(call, window, "window", axes.rank)
    stride = window if stride is None else stride
    ceil_mode = call.flag(ceil_mode, "ceil_mode")
    moves = windows.slide(call, shape[2:], window, stride, padding, dilation, ceil_mode=ceil_mode)
    overhangs = False
    for size, taps, step, (before, after), gap, places in zip(
        shape[2:], window, *moves, strict=True
    ):
        if _has_empty_window(size, taps, step, before, gap, places):
            raise call.error(
                f"with padding {moves.padding}, a window of {window} holds nothing of x. "
                "Use less padding or dilation."
            )
        overhangs |= (places - 1) * step + (taps - 1) * gap >= size + before + after
    y = call.output(axes.user_shape((*shape[:2], *moves.sizes)), dtype, axes.order_like(x))
    given = axes.inner(x), axes.inner(y)
    problem = PoolProblem(
        kind=kind,
        x=given[0].forwards(),
        y=given[1].forwards(),
        window=window,
        stride=moves.stride,
        padding=moves.padding,
        dilation=moves.dilation,
        ceil_mode=overhangs,
        count_padding=call.flag(count_padding, "count_padding"),
    )
    return Form(problem, problem.operands, given)


def _has_empty_window(size: int, taps: int, step: int, before: int, gap: int, places: int) -> bool:
    if before > (taps - 1) * gap or (places - 1) * step - before >= size:
        return True
    # A window that starts in the padding can also step over an input narrower than its gaps.
    starts = range(-before, 0, step)[: min(places, gap)] if gap > size else ()
    return any(start + ceil_div(-start, gap) * gap >= size for start in starts)


MAX_POOL = Operation(
    name="max_pool",
    describe=partial(_describe, PoolKind.MAX),
    inputs=("x",),
    samples=lambda draw: [{"x": draw(2, 8, 9, 7), "window": 3, "stride": 2, "padding": 1}],
    types=FLOAT_TYPES + BYTE_TYPES,
)
AVG_POOL = replace(
    MAX_POOL, name="avg_pool", describe=partial(_describe, PoolKind.AVERAGE), types=FLOAT_TYPES
)


def pool(
    x: Array,
    kind: PoolKind | str,
    sizes: Sequence[int],
    *,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    count_padding: bool = False,
) -> Array:
    """Return max or average pooling, with an output of the spatial `sizes` given."""
    pad = windows.padded_with
    overhang = [(0, step) for step in stride]  # room for ceil_mode's last windows
    met = [index for _, index in windows.taps(window, sizes, stride, dilation)]
    if PoolKind(kind) is PoolKind.MAX:
        padded = pad(pad(wide(x), padding, -np.inf), overhang, -np.inf)
        y = np.array(padded[met[0]])
        for index in met:
            np.maximum(y, padded[index], out=y)
        return y
    padded = pad(pad(wide(x), padding), overhang)
    counted = pad(pad(np.ones((1, 1, *x.shape[2:])), padding, float(count_padding)), overhang)
    return np.asarray(sum(padded[i] for i in met) / sum(counted[i] for i in met))
