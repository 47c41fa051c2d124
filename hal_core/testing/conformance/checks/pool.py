"""Max and average pooling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hal_core.contract import PoolKind
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import FLOAT_TYPES, Finding, check
from hal_core.testing.conformance.operands import (
    DENSE,
    Layout,
    Operand,
    channels_last,
    scattered,
    shifted,
)
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

_LAST = partial(channels_last, 4)
_OPERATIONS = {PoolKind.MAX: "max_pool", PoolKind.AVERAGE: "avg_pool"}


class Axis(NamedTuple):
    """How one axis is pooled."""

    size: int
    window: int
    stride: int
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    def windows(self, ceil_mode: bool) -> int:
        """Count its windows. One that would start in the trailing padding is left out."""
        room = self.size + sum(self.padding) - (self.window - 1) * self.dilation - 1
        count = room // self.stride + 1
        fits = count * self.stride < self.size + self.padding[0]
        return count + (ceil_mode and room % self.stride > 0 and fits)

    def is_legal(self) -> bool:
        """Say whether it has windows, and each holds some of the input."""
        starts = [place * self.stride - self.padding[0] for place in range(self.windows(True))]
        return self.windows(False) > 0 and all(
            any(0 <= start + tap * self.dilation < self.size for tap in range(self.window))
            for start in starts
        )


def pool_case(
    x: Any,
    dtype: str,
    kind: PoolKind,
    axes: list[Axis],
    layout: Callable[[], Layout],
    *,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Case:
    """Make a case from its input."""
    sizes = [axis.windows(ceil_mode) for axis in axes]
    settings: dict[str, Any] = {
        name: tuple(getattr(axis, name) for axis in axes) for name in Axis._fields[1:]
    }
    settings |= {
        "ceil_mode": ceil_mode,
        "count_padding": count_padding and kind is PoolKind.AVERAGE,
    }
    operands = {
        "x": Operand.of(x, dtype, layout()),
        "y": Operand.output((*x.shape[:2], *sizes), dtype, layout()),
    }
    return Case(operation=_OPERATIONS[kind], operands=operands, settings=settings)


@check("pool.{kind}.{dtype}", kind=PoolKind, dtype=FLOAT_TYPES)
def every_entry_matches_the_reference(subject: Subject, kind: PoolKind, dtype: str) -> Finding:
    between, pick = subject.between, subject.pick

    def draw(channels: int, axes: list[Axis], layout: Callable[[], Layout], **modes: bool) -> Case:
        # Mostly negative, so that padding which counts as 0 wins a maximum.
        x = subject.random.normal(-1.5, 1, (between(1, 3), channels, *(a.size for a in axes)))
        modes = {"ceil_mode": subject.chance(), "count_padding": subject.chance()} | modes
        return pool_case(x, dtype, kind, axes, layout, **modes)

    def odd_axis() -> Axis:
        while True:
            window = between(1, 4)
            padding = between(0, window // 2), between(0, window // 2)
            axis = Axis(between(1, 12), window, between(1, 3), padding, pick([1, 1, 2]))
            if axis.is_legal():
                return axis

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            stem = [Axis(2 * between(4, 12), 3, 2, (1, 1)) for _ in range(2)]
            halving = [Axis(between(8, 24), 2, 2) for _ in range(2)]
            yield draw(64, stem, _LAST, ceil_mode=False, count_padding=False)
            yield draw(pick([19, 40]), stem, _LAST, ceil_mode=True, count_padding=True)
            yield draw(pick([200, 512]), [Axis(7, 7, 1)] * 2, _LAST)
            yield draw(32, halving, lambda: shifted(subject, _LAST()))
            yield draw(pick([3, 16]), pick([stem, halving]), lambda: DENSE)
            for rank in (1, 2, 3):
                axes = [odd_axis() for _ in range(rank)]
                layouts = [partial(scattered, subject, rank + 2), partial(channels_last, rank + 2)]
                yield draw(between(1, 20), axes, pick(layouts))
            yield draw(5, [odd_axis(), odd_axis()], partial(scattered, subject, 4, reverse=True))

    return survey(subject, cases())


@check("pool.special_values")
def nan_propagates_and_sums_are_wide(subject: Subject) -> Finding:
    """NaN wins a maximum, -inf can be one, and the average of 4096 float16 ones is 1."""

    def cases() -> Iterator[Case]:
        x = subject.random.standard_normal((1, 16, 8, 8))
        x[0, 1, 3, 3] = x[0, 2, 0, 0] = np.nan
        x[0, 3] = -np.inf
        for dtype in FLOAT_TYPES[:2]:
            for kind in PoolKind:
                yield pool_case(x, dtype, kind, [Axis(8, 3, 2, (1, 1))] * 2, _LAST)
        whole = [Axis(64, 64, 1)] * 2
        yield pool_case(np.ones((1, 8, 64, 64)), "float16", PoolKind.AVERAGE, whole, _LAST)

    return survey(subject, cases())
