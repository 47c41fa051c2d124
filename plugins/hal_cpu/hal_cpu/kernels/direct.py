"""Convolution of channels-last images with weights that stay in a near cache, with no copy.

A window is a few lines, each dense in the image: all channels of all taps along the width. A strip
of neighbouring outputs meets every panel of the weights before the next begins. Such sums are too
short to hide the general product's gather and branches, so the epilogue is compiled in.

Operands: (x, packed weights, bias, residual, y).
"""

from __future__ import annotations

from typing import NamedTuple

from hal_core.contract import ceil_div
from hal_cpu.jit.builder import Code, Module, Variable, Word
from hal_cpu.jit.values import WORD, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.numbers import lanes_of, read, write
from hal_cpu.kernels.windows import (
    SLIDES,
    Slide,
    Strides,
    each_row_part,
    list_input_rows,
    prefetch_share,
)

UNROLL = 8
MOST_LINES = 64
EDGE_ELEMENTS = 4096
"""Room for the lines of one strip that reaches into the padding."""
_CACHE_LINE = 64


class Variant(NamedTuple):
    """What is compiled in."""

    dtype: str
    rows: int
    vectors: int
    last_columns: int
    """Of a last panel that is narrower than the others; 0 if there is none."""
    odd_depth: int
    """What is left of a line after its whole rounds of UNROLL."""
    has_residual: bool
    activation: str | None


class Direct(NamedTuple):
    """A tile is some strips. Sizes and strides count elements."""

    slides: tuple[Slide, ...] = SLIDES
    x: Strides = Strides()
    y: Strides = Strides()
    residual: Strides = Strides()
    line: Word = 1
    span: Word = 1
    """The pixels along the width that one strip reads."""
    whole_panels: Word = 0
    strips: Word = 1
    parts: Word = 1
    zeros: Word = 0
    """The address of as many zeros as a strip's line, or the bias, has elements."""
    input_ahead: Word = 0
    """How far on a strip prefetches its last line."""
    output_ahead: Word = 0
    """The same for the output and the residual, in pixels."""
    prefetch_step: Word = 0
    """The bytes between prefetches of the input, so that a strip's cover a later one."""


def prefetches_per_round(rows: int, dtype: str) -> int:
    """Return how many cache lines a strip of dense pixels reads in UNROLL steps."""
    return ceil_div(rows * UNROLL * element(dtype).size, _CACHE_LINE)


def direct(module: Module, variant: Variant) -> None:
    """Emit the task."""
    with module.function("main", 4) as code:
        _Tile(code, variant).emit()


class _Tile:
    def __init__(self, code: Code, variant: Variant) -> None:
        self.code, self.variant, self.kind = code, variant, element(variant.dtype)
        self.lanes = lanes_of(code.form, variant.dtype)
        self.lines, self.edge = code.stack(WORD, MOST_LINES), code.stack(self.kind, EDGE_ELEMENTS)
        self.plan = plan = code.read(Direct, code.arguments[0])
        operands = code.pointer(code.arguments[1])
        self.x, self.w, bias, self.residual, self.y = (
            code.pointer(operands[index], self.kind) for index in range(5)
        )
        self.bias = code.pointer(bias.address.eq(0).select(plan.zeros, bias.address), self.kind)
        self.ahead = code.variable(0)
        self.line_count = plan.slides[0].taps * plan.slides[1].taps

    def emit(self) -> None:
        code, plan, rows = self.code, self.plan, self.variant.rows
        first, strips = share(code.arguments[2], plan.parts, plan.strips)
        width, columns = plan.slides[2].outputs, self.variant.vectors * self.lanes
        per_row = (width + rows - 1) // rows
        with each_row_part(code, plan.slides, per_row, first, first + strips) as row:
            starts = list_input_rows(code, plan.slides, row, self.x, plan.x, MOST_LINES)
            with code.loop(row.end, start=row.first) as number:
                # The last strip moves back, and some outputs are computed a second time.
                left = (number * rows).at_most(width - rows)
                self._list_lines(starts, left)
                target = self.y + plan.y.offset(row.image, (*row.position, left))
                addend = self.residual + plan.residual.offset(row.image, (*row.position, left))
                weights = code.variable(self.w)
                last_line = code.pointer(self.lines[self.line_count - 1], self.kind)
                self.ahead.value = (last_line + plan.input_ahead).address
                with code.loop(plan.whole_panels) as panel:
                    self._panel(panel, columns, weights, addend, target)
                if self.variant.last_columns:
                    last = self.variant.last_columns
                    self._panel(plan.whole_panels, last, weights, addend, target)

    def _list_lines(self, starts: Pointer, left: Value) -> None:
        """List where a strip's lines begin. One that reaches past the row's ends is copied."""
        code, plan, size = self.code, self.plan, self.kind.size
        across, pixel = plan.slides[2], plan.x.spatial[2]
        begin = left * across.stride - across.before
        for inside in code.branches((begin >= 0) & (begin + plan.span <= across.inputs)):
            if inside:
                with code.loop(self.line_count) as index:
                    start = starts[index]
                    self.lines[index] = start.eq(0).select(plan.zeros, start + begin * pixel * size)
                continue
            low, high = begin.at_least(0), (begin + plan.span).at_most(across.inputs)
            code.call("memset", self.edge, 0, self.line_count * plan.span * pixel * size)
            with code.loop(self.line_count) as index:
                copy = self.edge + index * plan.span * pixel
                self.lines[index] = copy.address
                with code.when(starts[index].ne(0) & (low < high)):
                    source = starts[index] + low * pixel * size
                    nbytes = (high - low) * pixel * size
                    code.call("memcpy", copy + (low - begin) * pixel, source, nbytes)

    def _panel(
        self, panel: Value, columns: int, weights: Variable, addend: Pointer, target: Pointer
    ) -> None:
        code, plan, variant, lanes = self.code, self.plan, self.variant, self.lanes
        column = panel * (variant.vectors * lanes)
        counts = [
            None if columns - start >= lanes else code.word(columns - start)
            for start in range(0, columns, lanes)
        ]
        coming = target + plan.y.spatial[2] * plan.output_ahead
        prefetch_share(coming, column, columns, variant.rows)
        if variant.has_residual:
            coming = addend + plan.residual.spatial[2] * plan.output_ahead
            prefetch_share(coming, column, columns, variant.rows)
        biases = [
            read(code, self.bias + column + index * lanes, lanes, count)
            for index, count in enumerate(counts)
        ]
        sums = [[code.variable(bias) for bias in biases] for _ in range(variant.rows)]
        with code.loop(self.line_count) as index:
            self._add_line(code.pointer(self.lines[index], self.kind), weights, sums)
        for row, totals in enumerate(sums):
            for vector, (total, count) in enumerate(zip(totals, counts, strict=True)):
                value, offset = total.value, column + vector * lanes
                if variant.has_residual:
                    value += read(
                        code, addend + plan.residual.spatial[2] * row + offset, lanes, count
                    )
                place = target + plan.y.spatial[2] * row + offset
                write(code, place, activate(value, variant.activation), count)

    def _add_line(self, start: Pointer, weights: Variable, sums: list[list[Variable]]) -> None:
        code, plan, lanes = self.code, self.plan, self.lanes
        width = self.variant.vectors * lanes
        step = plan.slides[2].stride * plan.x.spatial[2]

        def add(first: Value, depth: int) -> None:
            panel = code.pointer(weights.value, self.kind)
            for k in range(depth):
                factors = [
                    (panel + (k * width + i * lanes)).load(lanes) for i in range(len(sums[0]))
                ]
                for row, totals in enumerate(sums):
                    value = (start + step * row + first)[k].splat(lanes)
                    for total, factor in zip(totals, factors, strict=True):
                        total.value = value.fma(factor, total.value)
                # Loads that LLVM moves up from later steps push the sums out of their registers.
                code.keep_order()
            weights.value = (panel + depth * width).address

        rounded = plan.line & -UNROLL
        with code.loop(rounded, step=UNROLL) as first:
            for _ in range(prefetches_per_round(len(sums), self.kind.name)):
                code.pointer(self.ahead.value).prefetch()
                self.ahead.value += plan.prefetch_step
            add(first, UNROLL)
        add(rounded, self.variant.odd_depth)
