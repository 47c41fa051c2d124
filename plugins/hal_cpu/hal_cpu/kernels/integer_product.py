"""The task of every 8-bit product: a block of rows meets some panels, strip by strip.

With x' and w' for the bytes as the dot product reads them, and their zero points likewise,

    sum((x' - x_zero) * (w' - w_zero))
        = sum(x' * w') - x_zero * (sum(w') - terms * w_zero) - w_zero * sum(x'),

which is exact modulo 2**32. Each strip's sums are finished while they are in the nearest cache.

Operands: (x, packed weights, bias, residual, y, workspace). The workspace starts with a word for
each scale and zero point that is present: the number itself, or its address.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import BYTE, F32, I8, I32, INT32, Element, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.integer_sums import Panels, multiply_add
from hal_cpu.kernels.integer_windows import Windows
from hal_cpu.kernels.numbers import each_vector, fold, load, store_some

MOST_BLOCK_ROWS = 256
_FLOAT = element("float32")
_LINE_BYTES = 64
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to an integer, which its lowest bits then hold."""


class Variant(NamedTuple):
    """What is compiled in."""

    result: str
    """"int32", "float32", or "uint8" for both 8-bit types."""
    residual: str | None
    activation: str | None
    row_sums: bool
    """w' has a zero point, which is not taken off before the multiplication."""
    depthwise: bool


class Given(IntEnum):
    """How a value reaches the kernel."""

    ABSENT = 0
    NUMBER = 1
    ONE = 2
    EACH = 3


class Parameter(NamedTuple):
    """A scale or a zero point."""

    given: Word = 0
    word: Word = 0
    flip: Word = 0
    """For a zero point: 128 if its top bit is to be flipped."""


class Matrix(NamedTuple):
    """Strides, in elements."""

    group: Word = 0
    row: Word = 0


class Product(NamedTuple):
    """A tile is one part of the rows and one of the panels, of one group."""

    windows: Windows = Windows()
    gather: Word = 0
    """The address of the kernel that makes the rows; 0 if they are read where they lie."""
    sums: tuple[Word, Word] = (0, 0)
    """Those of the kernels for a whole panel, and for the last."""
    panels: Panels = Panels()
    terms: Word = 1
    rows: Word = 1
    row_parts: Word = 1
    panel_parts: Word = 1
    x: Matrix = Matrix()
    x_bytes: Word = 0
    y: Matrix = Matrix()
    residual: Matrix = Matrix()
    group_channels: Word = 0
    """From one group's bias, scales and zero points to the next's."""
    integer_bias: Word = 0
    float_bias: Word = 0
    scratch: Word = 0
    scratch_stride: Word = 0
    x_scale: Parameter = Parameter()
    x_zero: Parameter = Parameter()
    w_scale: Parameter = Parameter()
    w_zero: Parameter = Parameter()
    y_scale: Parameter = Parameter()
    y_zero: Parameter = Parameter()
    residual_scale: Parameter = Parameter()
    residual_zero: Parameter = Parameter()


class _Columns(NamedTuple):
    """What finishes the sums of a panel, or of one vector of it."""

    offset: Word
    w_zero: Word
    factor: Word
    shift: Word


def product(module: Module, variant: Variant) -> None:
    """Emit the task."""
    with module.function("main", 4) as code:
        _Tile(code, variant).emit()


class _Tile:
    def __init__(self, code: Code, variant: Variant) -> None:
        self.code, self.variant, self.lanes = code, variant, code.form.vector_bytes // 4
        self.height, vectors = code.form.register_tiles[0]
        self.width = vectors * self.lanes
        self.plan = plan = code.read(Product, code.arguments[0])
        self.x, self.w, self.bias, residual, y, self.workspace = (
            code.pointer(code.arguments[1])[index] for index in range(6)
        )
        rest, self.panel_part = divmod(code.arguments[2], plan.panel_parts)
        self.group, row_part = divmod(rest, plan.row_parts)
        strips = share(row_part, plan.row_parts, (plan.rows + self.height - 1) // self.height)
        self.first_row = strips[0] * self.height
        self.rows = (strips[1] * self.height).at_most(plan.rows - self.first_row)
        self.y = self._start(y, element(variant.result), plan.y)
        self.residual = self._start(residual, element(variant.residual or "uint8"), plan.residual)
        self.sums = code.stack(INT32, self.height * self.width)
        self.row_sums = code.stack(INT32, MOST_BLOCK_ROWS)
        kinds = INT32, INT32, _FLOAT, _FLOAT
        self.columns = _Columns(*(code.stack(kind, self.width) for kind in kinds))
        self.nothing = code.write((0,)).address

        self.x_zero = self._zero(plan.x_zero, code.form.dot.signed and not variant.depthwise)
        self.x_scale, self.residual_scale, y_scale = (
            code.pointer(self._address(scale), _FLOAT)[0]
            for scale in (plan.x_scale, plan.residual_scale, plan.y_scale)
        )
        residual_zero = self._zero(plan.residual_zero, variant.residual == "int8")
        self.residual_shift = residual_zero.cast("sitofp", F32) * self.residual_scale
        self.inverse_y_scale = 1 / y_scale
        above_least = self._zero(plan.y_zero, signed=False)
        self.y_zero = above_least - plan.y_zero.flip.cast("trunc", I32)
        least = _ROUNDER - above_least.cast("sitofp", F32)
        self.bounds = least.like(_ROUNDER) if variant.activation == "relu" else least, least + 255

    def emit(self) -> None:
        code, plan, panels = self.code, self.plan, self.plan.panels
        x, row_bytes = self._rows()
        if self.variant.row_sums:
            self._sum_rows(x, row_bytes)
        # The rows are shared evenly, because a strip of one or two runs at half speed.
        strips = (self.rows + self.height - 1) // self.height
        low, tall = divmod(self.rows, strips)
        step_bytes = self.width * code.form.dot.depth
        ahead_step = ((strips + step_bytes - 1) // strips).at_most(_LINE_BYTES)
        first, count = share(self.panel_part, plan.panel_parts, panels.count)
        with code.loop(first + count, start=first) as number:
            column = number * self.width
            columns = (panels.columns - column).at_most(self.width)
            panel = self.w + (self.group * panels.count + number) * panels.nbytes
            weights = panel + (columns + self.lanes - 1 & -self.lanes) * INT32.size
            kernel = (number + 1 < panels.count).select(*plan.sums)
            self._prepare_columns(code.pointer(panel, INT32), column, columns)
            with code.loop(strips) as strip:
                row, height = strip * low + strip.at_most(tall), low + (strip < tall).select(1, 0)
                self._prefetch(row, column)
                start = x + row * row_bytes
                last: tuple[Value | Pointer, Value]
                if self.variant.depthwise:
                    start, last = start + column, (self.columns.w_zero, panels.columns)
                else:  # While the strips pass one panel, they fetch the next.
                    last = panel + panels.nbytes + strip * panels.steps * ahead_step, ahead_step
                code.call(kernel, start, row_bytes, weights, panels.steps, height, self.sums, *last)
                self._finish_strip(row, height, column, columns)

    def _start(self, address: Value, kind: Element, strides: Matrix) -> Pointer:
        offset: Value = self.group * strides.group + self.first_row * strides.row
        return self.code.pointer(address, kind) + offset

    def _address(self, parameter: Parameter) -> Value:
        word = self.code.pointer(self.workspace) + parameter.word
        given: Value = parameter.given
        place = given.eq(Given.ABSENT).select(self.nothing, word.address)
        return (given >= Given.ONE).select(self.code.pointer(place)[0], place)

    def _zero(self, parameter: Parameter, signed: bool) -> Value:
        byte: Value = self.code.pointer(self._address(parameter), BYTE)[0]
        flip: Value = parameter.flip.cast("trunc", I8)
        return (byte ^ flip).cast("sext" if signed else "zext", I32)

    def _rows(self) -> tuple[Value, Value]:
        """Return the address of the block's rows, and the bytes from one to the next."""
        code, plan = self.code, self.plan
        scratch = self.workspace + plan.scratch + code.arguments[3] * plan.scratch_stride
        in_place = plan.gather.eq(0)
        with code.when(~in_place):
            image, end = self.x + self.group * plan.x.group, self.x + plan.x_bytes
            padding = self.x_zero.cast("sext", scratch.scalar)
            block = self.first_row, self.rows, padding, scratch
            code.call(plan.gather, code.arguments[0], image, end, *block)
        start = in_place.select(self._start(self.x, BYTE, plan.x).address, scratch)
        return start, in_place.select(plan.x.row, plan.windows.row_bytes)

    def _sum_rows(self, x: Value, row_bytes: Value) -> None:
        code, lanes = self.code, self.lanes
        each = code.constant(1, I8, lanes * code.form.dot.depth)
        with code.loop(self.rows) as row:
            total = code.variable(code.constant(0, I32, lanes))
            for at, count in each_vector(code, self.plan.panels.steps, lanes):
                words = load(code, code.pointer(x + row * row_bytes, INT32) + at, lanes, count)
                total.value = multiply_add(code, total.value, words, each)
            self.row_sums[row] = fold(total.value, Value.__add__)

    def _prepare_columns(self, w_sums: Pointer, column: Value, columns: Value) -> None:
        code, plan, lanes = self.code, self.plan, self.lanes
        with code.loop(columns, step=lanes) as at:
            channel = self.group * plan.group_channels + column + at
            count = (columns - at).at_most(lanes)

            def each(given: Value, address: Value, kind: Element) -> Value:
                place = code.pointer(given.eq(Given.ABSENT).select(self.nothing, address), kind)
                values = code.variable(place[0].splat(lanes))
                with code.when(given.eq(Given.EACH)):
                    values.value = load(code, place + channel, lanes, count)
                return values.value

            w_zero = each(plan.w_zero.given, self._address(plan.w_zero), BYTE)
            w_zero = (w_zero ^ plan.w_zero.flip.cast("trunc", I8)).cast("sext", I32)
            centred = (w_sums + at).load(lanes) - w_zero * plan.terms.cast("trunc", I32)
            found = _Columns(
                each(plan.integer_bias, self.bias, INT32) - centred * self.x_zero,
                w_zero,
                each(plan.w_scale.given, self._address(plan.w_scale), _FLOAT) * self.x_scale,
                each(plan.float_bias, self.bias, _FLOAT) - self.residual_shift,
            )
            for place, values in zip(self.columns, found, strict=True):
                (place + at).store(values)

    def _prefetch(self, row: Value, column: Value) -> None:
        """Ask for what the strip's last stage will touch."""
        matrices = [(self.y, self.plan.y), (self.residual, self.plan.residual)]
        for start, strides in matrices[: 2 if self.variant.residual else 1]:
            place = start + (row * strides.row + column)
            for _ in range(self.height):
                for offset in range(0, self.width, _LINE_BYTES // start.element.size):
                    (place + offset).prefetch()
                place += strides.row

    def _finish_strip(self, first: Value, height: Value, column: Value, columns: Value) -> None:
        code, lanes = self.code, self.lanes

        def finish(offsets: list[Value], count: Value | None) -> None:
            known = [
                _Columns(*((place + at).load(lanes) for place in self.columns)) for at in offsets
            ]
            with code.loop(height) as row:
                for at, constants in zip(offsets, known, strict=True):
                    total = (self.sums + (row * self.width + at)).load(lanes)
                    self._finish(total, constants, first + row, column + at, count)

        for whole in code.branches(columns.eq(self.width)):
            if whole:
                finish([code.word(at) for at in range(0, self.width, lanes)], None)
            else:
                for at, count in each_vector(code, columns, lanes):
                    finish([at], count)

    def _finish(
        self, total: Value, known: _Columns, row: Value, column: Value, count: Value | None
    ) -> None:
        code, plan, variant = self.code, self.plan, self.variant
        value = total + known.offset
        if variant.row_sums:
            value -= known.w_zero * self.row_sums[row]
        if variant.result != "int32":
            value = value.cast("sitofp", F32).fma(known.factor, known.shift)
        if variant.residual:
            place = self.residual + (row * plan.residual.row + column)
            addend = load(code, place, self.lanes, count)
            if addend.is_float:
                value += addend
            else:
                addend = addend.cast("sext" if variant.residual == "int8" else "zext", I32)
                value = addend.cast("sitofp", F32).fma(self.residual_scale, value)
        if variant.result == "uint8":
            value = self._quantized(value)
        else:
            value = activate(value, variant.activation)
        store_some(code, self.y + (row * plan.y.row + column), value, count)

    def _quantized(self, value: Value) -> Value:
        if self.variant.activation != "relu":  # That one is the lower bound.
            value = activate(value, self.variant.activation)
        rounded = value.fma(self.inverse_y_scale, _ROUNDER)
        rounded = rounded.at_least(self.bounds[0]).at_most(self.bounds[1])
        whole: Value = rounded.cast("bitcast", I32) + self.y_zero
        return whole.cast("trunc", I8)
