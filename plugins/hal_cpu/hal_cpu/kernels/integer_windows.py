"""Copies the windows of an 8-bit convolution into rows, as the dot product wants their elements."""

from __future__ import annotations

from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import BYTE, I8, Pointer, Value, element
from hal_cpu.kernels.numbers import load
from hal_cpu.kernels.windows import SLIDES, Slide, Strides, each_row_part, place_of_tap


class Windows(NamedTuple):
    """An image with dense channels, and the rows that are made of it."""

    slides: tuple[Slide, ...] = SLIDES
    x: Strides = Strides()
    channels: Word = 1
    lines_are_dense: Word = 0
    """The taps along the width are neighbours in memory."""
    flip: Word = 0
    """The bit that gives a byte the dot product's signedness."""
    row_bytes: Word = 0
    """It has a vector to spare, since copies write whole ones."""


def gather(module: Module, dtype: str, lanes: int, is_short: bool) -> None:
    """Emit `main(windows, x, end_of_x, first_pixel, pixels, padding, rows)`, for rows of a type.

    It moves `lanes` elements at once. With `is_short`, that is a window's whole line.
    """
    with module.function("main", 7) as code:
        _Gather(code, dtype, lanes, is_short).emit()


class _Gather:
    def __init__(self, code: Code, dtype: str, lanes: int, is_short: bool) -> None:
        self.code, self.kind, self.lanes, self.is_short = code, element(dtype), lanes, is_short
        self.plan = code.read(Windows, code.arguments[0])

    def emit(self) -> None:
        code, plan = self.code, self.plan
        _, x, _, first, pixels, _, rows = code.arguments
        deep, down, across = plan.slides
        line = across.taps * plan.channels
        done = code.variable(rows)
        with each_row_part(code, plan.slides, across.outputs, first, first + pixels) as part:
            with code.loop(deep.taps) as i, code.loop(down.taps) as j:
                corner = place_of_tap((deep, down), part.position, (i, j))
                inside = corner[0].is_index_of(deep.inputs) & corner[1].is_index_of(down.inputs)
                source = code.pointer(x, BYTE) + plan.x.offset(part.image, corner)
                width = inside.select(across.inputs, 0)
                starts = ((width - across.taps + 1) * plan.lines_are_dense).at_least(0)
                target = code.variable(done.value + (i * down.taps + j) * line * self.kind.size)
                with code.loop(part.end, start=part.first) as pixel:
                    left, place = pixel * across.stride - across.before, target.value
                    for whole in code.branches(left.is_index_of(starts)):
                        if whole:
                            self._copy(source + left * plan.x.spatial[2], place, line)
                        else:
                            self._each_tap(source, left, width, place)
                    target.value += plan.row_bytes
            done.value += (part.end - part.first) * plan.row_bytes
        # The rest of the last word counts in a row's sum.
        end = rows + deep.taps * down.taps * line * self.kind.size
        with code.loop(pixels) as row:
            code.pointer(end + row * plan.row_bytes, BYTE).store(code.constant(0, I8, 4))

    def _each_tap(self, source: Pointer, left: Value, width: Value, target: Value) -> None:
        code, plan, across = self.code, self.plan, self.plan.slides[2]
        with code.loop(across.taps) as tap:
            at, place = left + tap * across.dilation, target + tap * plan.channels * self.kind.size
            for inside in code.branches(at.is_index_of(width)):
                if inside:
                    self._copy(source + at * plan.x.spatial[2], place, plan.channels)
                    continue
                padding = code.arguments[5].cast("trunc", self.kind.storage).splat(self.lanes)
                with code.loop(plan.channels, step=self.lanes) as offset:
                    (code.pointer(place, self.kind) + offset).store(padding)

    def _copy(self, source: Pointer, target: Value, count: Value) -> None:
        code, lanes, flip = self.code, self.lanes, self.plan.flip.cast("trunc", I8)
        for far_from_end in code.branches((source + count).address + lanes <= code.arguments[2]):
            with code.loop(1 if self.is_short else count, step=lanes) as offset:
                some = None if far_from_end else (count - offset).at_most(lanes)
                values = load(code, source + offset, lanes, some) ^ flip
                (code.pointer(target, self.kind) + offset).store(
                    values.cast("zext", self.kind.storage)
                )
