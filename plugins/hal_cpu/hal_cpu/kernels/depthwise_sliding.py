"""Depthwise convolution whose neighbouring windows overlap along the width.

Each input of a line is loaded once for all the outputs that it reaches. There are only a few
products for each load, so the distances between pixels are compiled in and addresses cost nothing.

Operands: (x, packed weights, bias, residual, y).
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Variable
from hal_cpu.jit.values import WORD, Pointer, Value, element
from hal_cpu.kernels.depthwise import Depthwise, tile_range
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.numbers import read, working_element, write
from hal_cpu.kernels.windows import each_row_part, list_input_rows, prefetch_share

_MOST_UNROLLED_LINES = 3


class Sliding(NamedTuple):
    """What is compiled in. Distances count elements."""

    dtype: str
    bias_dtype: str | None
    activation: str | None
    lanes: int
    outputs: int
    """In a run: neighbours that are summed at once."""
    lines: int
    taps: int
    stride: int
    padding: tuple[int, int]
    """So many of a line's first and last inputs may lie outside the image."""
    x_pixel: int
    y_pixel: int
    residual_pixel: int | None
    tap_distance: int
    prefetched_lines: int
    """So many of the window's last lines are new to the cache, and asked for one run ahead."""

    @property
    def inputs(self) -> int:
        """The length of a line."""
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def outer_inputs(self) -> list[int]:
        """The inputs of a line that may be padding, and so have addresses of their own."""
        before, after = self.padding
        return [i for i in range(self.inputs) if not before <= i < self.inputs - after]


def depthwise_sliding(module: Module, form: Sliding) -> None:
    """Emit the task."""
    with module.function("main", 4) as code:
        _Tile(code, form).emit()


class _Tile:
    def __init__(self, code: Code, form: Sliding) -> None:
        self.code, self.form, self.kind = code, form, element(form.dtype)
        self.plan = code.read(Depthwise, code.arguments[0])
        operands, self.working = code.pointer(code.arguments[1]), working_element(form.dtype)
        kinds = (self.kind, self.working, element(form.bias_dtype or form.dtype), *[self.kind] * 2)
        self.x, self.w, self.bias, self.residual, self.y = (
            code.pointer(operands[index], kind) for index, kind in enumerate(kinds)
        )
        self.words = 2 + len(form.outer_inputs)
        self.table = code.stack(WORD, form.lines * self.words)
        """For each line, the addresses of its weights, its first input and its outer inputs."""

    def emit(self) -> None:
        code, plan, form = self.code, self.plan, self.form
        _, first, end, low, high = tile_range(code, plan)
        deep, down, across = plan.slides
        with code.loop(deep.taps) as i, code.loop(down.taps) as j:
            weights = self.w + i * plan.tap_strides[0] + j * plan.tap_strides[1]
            self.table[(i * down.taps + j) * self.words] = weights.address
        per_row = (across.outputs + form.outputs - 1) // form.outputs
        with each_row_part(code, plan.slides, per_row, first, end) as row:
            starts = list_input_rows(code, plan.slides, row, self.x, plan.x, form.lines)
            with code.loop(row.end, start=row.first) as number:
                # The last run and the last channels move back, and are computed a second time.
                left = (number * form.outputs).at_most(across.outputs - form.outputs)
                self._list_inputs(starts, left * form.stride - across.before)
                target = self.y + plan.y.offset(row.image, (*row.position, left))
                addend = self.residual + plan.residual.offset(row.image, (*row.position, left))
                with code.loop(high, start=low, step=form.lanes) as channel:
                    self._sum_run(channel.at_most(plan.channels - form.lanes), addend, target)

    def _each_line(self) -> Iterator[Value | int]:
        if self.form.lines <= _MOST_UNROLLED_LINES:
            yield from range(self.form.lines)
            return
        with self.code.loop(self.form.lines) as line:
            yield line

    def _list_inputs(self, starts: Pointer, begin: Value) -> None:
        plan, pixel_bytes = self.plan, self.form.x_pixel * self.kind.size
        for line in self._each_line():
            entry, real = self.table + line * self.words, starts[line].ne(0)
            first = real.select(starts[line] + begin * pixel_bytes, plan.zeros)
            entry[1] = first
            for word, place in enumerate(self.form.outer_inputs, 2):
                inside = (begin + place).is_index_of(plan.slides[2].inputs)
                entry[word] = inside.select(first + place * pixel_bytes, plan.zeros)

    def _sum_run(self, channel: Value, addend: Pointer, target: Pointer) -> None:
        code, form = self.code, self.form
        for back in range(form.prefetched_lines):
            first = code.pointer(self.table[(form.lines - 1 - back) * self.words + 1], self.kind)
            coming = first + form.inputs * form.x_pixel
            prefetch_share(coming, channel, form.lanes, form.outputs * form.stride)
        if form.prefetched_lines:
            prefetch_share(target + form.outputs * form.y_pixel, channel, form.lanes, form.outputs)
        start = code.constant(0, self.working.storage, form.lanes)
        if form.bias_dtype:
            start = read(code, self.bias + channel, form.lanes)
        sums = [code.variable(start) for _ in range(form.outputs)]
        for line in self._each_line():
            self._add_line(self.table + line * self.words, channel, sums)
            # Loads that LLVM moves up from later lines push the sums out of their registers.
            code.keep_order()
        for index, total in enumerate(sums):
            value = total.value
            if form.residual_pixel is not None:
                value += read(code, addend + channel + index * form.residual_pixel, form.lanes)
            write(code, target + channel + index * form.y_pixel, activate(value, form.activation))

    def _add_line(self, entry: Pointer, channel: Value, sums: list[Variable]) -> None:
        code, form, outer = self.code, self.form, self.form.outer_inputs
        first_tap = code.pointer(entry[0], self.working) + channel
        weights = [
            (first_tap + form.tap_distance * tap).load(form.lanes) for tap in range(form.taps)
        ]
        first = code.pointer(entry[1], self.kind) + channel
        for place in range(form.inputs):
            source = first + place * form.x_pixel
            if place in outer:
                source = code.pointer(entry[2 + outer.index(place)], self.kind) + channel
            value = read(code, source, form.lanes)
            for output, total in enumerate(sums):
                tap = place - output * form.stride
                if 0 <= tap < form.taps:
                    total.value = value.fma(weights[tap], total.value)
