"""Blocks of a matrix that exists only as a view: an unfolded image, say, or strided weights.

An element's offset is the sum of its row's and its column's. So is its code, an integer with one
field for each padded axis, which holds the coordinate plus a guard bit: one subtraction then shows
on all axes at once whether the element is real or padding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word, flatten
from hal_cpu.jit.values import INT32, WORD, Element, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.numbers import (
    SQUARE,
    lanes_of,
    read,
    transpose_square,
    widen,
    working_element,
    write,
)

MOST_AXES = 4
LONGEST_SIDE = 512
"""Of a block, since its tables lie on the stack."""
SLACK = 16
"""Rows and columns of a block's buffer are followed by this many that may be overwritten."""


class Axis(NamedTuple):
    """One of the nested axes that make up a view's rows or columns."""

    size: Word = 1
    stride: Word = 0
    code: Word = 0


class View(NamedTuple):
    """Offsets count elements. Axes are outermost first."""

    rows: tuple[Axis, ...] = (Axis(),) * MOST_AXES
    columns: tuple[Axis, ...] = (Axis(),) * MOST_AXES
    origin: Word = 0
    origin_code: Word = 0
    guards: Word = 0
    sizes: Word = 0
    """The real size of each padded axis, in that axis's field."""
    low: Word = 0
    high: Word = 0
    """Offsets from `low` up to `high` may be read, even where they are not of this view."""
    last_code: Word = 0
    """The last column's. A row whose first and last elements are real has no padding."""
    rows_ahead: Word = 0
    """While one row is gathered, the row so much further on is prefetched."""


class Block(NamedTuple):
    """Part of a view, and the dense rows of its working type that it is copied to or from."""

    address: Word = 0
    offset: Word = 0
    first_row: Word = 0
    rows: Word = 0
    first_column: Word = 0
    columns: Word = 0
    buffer: Word = 0
    buffer_stride: Word = 0


class _Table(NamedTuple):
    offsets: Pointer
    codes: Pointer


def _tabulate(code: Code, axes: Pointer, first: Value, count: Value, codes: Element) -> _Table:
    """List the offsets and codes of `count` rows or columns."""
    table = _Table(code.stack(WORD, LONGEST_SIDE), code.stack(codes, LONGEST_SIDE + SLACK))
    done, width = code.variable(0), len(Axis())
    inner = code.read(Axis, axes + (MOST_AXES - 1) * width)
    with code.repeat() as leave_if:
        start = done.value
        leave_if(start >= count)
        outer, along = divmod(first + start, inner.size)
        rest, offset, mark = map(code.variable, (outer, along * inner.stride, along * inner.code))
        with code.loop(MOST_AXES - 1) as level, code.when(rest.value.ne(0)):
            axis = code.read(Axis, axes + (MOST_AXES - 2 - level) * width)
            rest.value, index = divmod(rest.value, axis.size)
            offset.value += index * axis.stride
            mark.value += index * axis.code
        done.value = (start + inner.size - along).at_most(count)
        with code.loop(done.value, start=start) as entry:
            table.offsets[entry] = offset.value
            table.codes[entry] = mark.value.cast("trunc", codes.storage)
            offset.value += inner.stride
            mark.value += inner.code
    return table


def _column_axes(code: Code) -> Pointer:
    return code.pointer(code.arguments[0]) + len(flatten(View().rows))


class _Segments:
    """Columns cut into runs that one vector can reach, at `pitch` elements from lane to lane."""

    def __init__(self, code: Code, offsets: Pointer, count: Value, lanes: int, pitch: int) -> None:
        self._code = code
        self._starts = code.stack(WORD, LONGEST_SIDE + 1)
        self._offsets = code.stack(WORD, LONGEST_SIDE)
        found, start = code.variable(0), code.variable(-lanes)
        expected, lowest, highest = (code.variable(offsets[0]) for _ in range(3))
        with code.loop(count) as column:
            offset = offsets[column]
            with code.when(offset.ne(expected.value) | (column - start.value).eq(lanes)):
                self._starts[found.value], self._offsets[found.value] = column, offset
                start.value = column
                found.value += 1
                lowest.value = lowest.value.at_most(offset)
                highest.value = highest.value.at_least(offset)
            expected.value = offset + pitch
        self._count, self.lowest, self.highest = found.value, lowest.value, highest.value
        self._starts[self._count] = count

    @contextmanager
    def each(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loop over (first column, end column, offset)."""
        with self._code.loop(self._count) as index:
            yield self._starts[index], self._starts[index + 1], self._offsets[index]


class _RowReader:
    """Emits the copy of one row of a block."""

    def __init__(self, code: Code, dtype: str, pitch: int, code_bits: int) -> None:
        self._code, self._pitch, self._padded = code, pitch, bool(code_bits)
        self._lanes, codes = lanes_of(code.form, dtype), WORD if code_bits > 32 else INT32
        self._view = view = code.read(View, code.arguments[0])
        self._block = block = code.read(Block, code.arguments[1])
        self._data = code.pointer(block.address, element(dtype))
        row_axes = code.pointer(code.arguments[0])
        self._rows = _tabulate(code, row_axes, block.first_row, block.rows, codes)
        self._columns = _tabulate(
            code, _column_axes(code), block.first_column, block.columns, codes
        )
        if pitch:
            self._segments = _Segments(
                code, self._columns.offsets, block.columns, self._lanes, pitch
            )
        self._blank = code.stack(self._data.element, 1)
        self._blank.store(0)
        self._safe_starts = (view.high - view.low - self._lanes * pitch + 1).at_least(0)
        self._origin_code, self._last_code, self._guards, self._sizes = (
            word.cast("trunc", codes.storage)
            for word in (view.origin_code, view.last_code, view.guards, view.sizes)
        )

    def copy(self, row: Value, target: Pointer) -> None:
        """Copy the row, and a vector of zeros after it."""
        code, width = self._code, self._block.columns
        offset = self._rows.offsets[row] + self._view.origin + self._block.offset
        mark = self._rows.codes[row] + self._origin_code
        if not self._pitch:
            self._singly(offset, mark, target, code.word(0), width)
        else:
            segments = self._segments
            later = (row + self._view.rows_ahead).at_most(self._block.rows - 1)
            coming = self._data + self._view.origin + self._block.offset + self._rows.offsets[later]
            plain = self._is_safe(offset + segments.lowest) & self._is_safe(
                offset + segments.highest
            )
            if self._padded:
                plain &= self._is_real(mark) & self._is_real(mark + self._last_code)
            for unchecked in code.branches(plain):
                # Lanes past a segment's end are overwritten by the next one.
                with segments.each() as (first, end, along):
                    (coming + along).prefetch()
                    if unchecked:
                        target[first] = self._vector(offset + along)
                    else:
                        self._carefully(offset, mark, target, first, end, along)
        target[width] = code.constant(0, target.element.storage, self._lanes)

    def _carefully(
        self, offset: Value, mark: Value, target: Pointer, first: Value, end: Value, along: Value
    ) -> None:
        for safe in self._code.branches(self._is_safe(offset + along)):
            if not safe:
                self._singly(offset, mark, target, first, end)
                continue
            value = self._vector(offset + along)
            if self._padded:
                marks = (self._columns.codes + first).load(self._lanes) + mark
                value = self._is_real(marks).select(value, 0)
            target[first] = value

    def _singly(
        self, offset: Value, mark: Value, target: Pointer, first: Value, end: Value
    ) -> None:
        code = self._code
        with code.loop(end, start=first) as column:
            place = self._data + (offset + self._columns.offsets[column])
            if self._padded:
                real = self._is_real(self._columns.codes[column] + mark)
                place = code.pointer(real.select(place.address, self._blank.address), place.element)
            target[column] = read(code, place)

    def _vector(self, offset: Value) -> Value:
        raw = (self._data + offset).load(self._lanes * self._pitch)
        return widen(
            self._code, raw.shuffle(raw, range(0, raw.lanes, self._pitch)), self._data.element
        )

    def _is_safe(self, offset: Value) -> Value:
        from_low: Value = offset - self._view.low
        return from_low.is_index_of(self._safe_starts)

    def _is_real(self, mark: Value) -> Value:
        inside: Value = mark & ~(mark - self._sizes) & self._guards
        return inside.eq(self._guards)


def gather(module: Module, dtype: str, pitch: int, code_bits: int, transposed: bool) -> None:
    """Emit `main(view, block)`, which fills the buffer and pads its rows with zeros.

    `pitch` is the usual distance between neighbouring columns, 1 or 2, or 0 if there is none.
    `code_bits` is 0 for a view without padding. With `transposed`, rows become columns.
    """
    working, lanes = working_element(dtype), lanes_of(module.form, dtype)
    with module.function("main", 2) as code:
        reader, block = (
            _RowReader(code, dtype, pitch, code_bits),
            code.read(Block, code.arguments[1]),
        )
        buffer = code.pointer(block.buffer, working)
        if not transposed:
            with code.loop(block.rows) as row:
                reader.copy(row, buffer + row * block.buffer_stride)
            return
        band_stride = LONGEST_SIDE + SLACK
        band = code.stack(working, SQUARE * band_stride)
        with code.loop(block.rows + (lanes - 1) & -lanes, step=SQUARE) as top:
            with code.loop(SQUARE) as down:
                target = band + down * band_stride
                for real in code.branches(top + down < block.rows):
                    if real:
                        reader.copy(top + down, target)
                    else:
                        code.call("memset", target, 0, (block.columns + SQUARE) * working.size)
            with code.loop(block.columns, step=SQUARE) as left:
                for index, line in enumerate(transpose_square(band + left, band_stride)):
                    (buffer + (left + index) * block.buffer_stride + top).store(line)


def scatter(module: Module, dtype: str, activation: str | None, by_vectors: bool) -> None:
    """Emit `main(view, block, row_bias, column_bias)`, which finishes the sums and stores them."""
    working = working_element(dtype)
    lanes = lanes_of(module.form, dtype) if by_vectors else 1
    with module.function("main", 4) as code:
        view, block = code.read(View, code.arguments[0]), code.read(Block, code.arguments[1])
        row_bias, column_bias = (code.pointer(address, working) for address in code.arguments[2:])
        data = code.pointer(block.address, element(dtype)) + view.origin + block.offset
        rows = _tabulate(code, code.pointer(code.arguments[0]), block.first_row, block.rows, INT32)
        columns = _tabulate(code, _column_axes(code), block.first_column, block.columns, INT32)
        segments = _Segments(code, columns.offsets, block.columns, lanes, 1)
        with code.loop(block.rows) as row:
            sums = code.pointer(block.buffer, working) + row * block.buffer_stride
            target, bias = data + rows.offsets[row], row_bias[row]
            with segments.each() as (first, end, along):
                value = (sums + first).load(lanes) + (column_bias + first).load(lanes) + bias
                value = activate(value, activation)
                for whole in code.branches((end - first).eq(lanes)) if by_vectors else [True]:
                    write(code, target + along, value, None if whole else end - first)
