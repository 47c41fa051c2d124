"""How the primitives' kernels walk any number of operands, of any types and strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from hal_core.contract import Expression, ceil_div
from hal_cpu.jit.builder import Code, Module, Word, flatten
from hal_cpu.jit.values import F64, I32, Pointer, Value, element
from hal_cpu.kernels.elementwise import Access
from hal_cpu.kernels.expressions import as_stored, evaluate, lanes_for
from hal_cpu.kernels.layout import OPERANDS
from hal_cpu.kernels.numbers import read, store_some, widen

WIDEST_BLOCK = 1024
"""The most columns whose running totals a kernel keeps, on its stack."""
_MOST_STRIDED_LANES = 16


class Operand(NamedTuple):
    """All that a kernel is compiled to know of one. Access is along the axis of the vectors.

    A number comes in place of its address, and a float as a float64.
    """

    dtype: str
    access: Access


class Axis(NamedTuple):
    """A size, and the stride of each operand."""

    size: Word
    strides: tuple[Word, ...]


class Walk(NamedTuple):
    """Rows and columns are cut into blocks. The outer axes follow, and then the deep ones.

    Both lists are innermost first, and have at least one axis.
    """

    rows: Axis
    columns: Axis
    depth: Axis
    """The axis that is reduced, scanned or scattered. A reduction's others are the deep axes."""
    block_rows: Word = 1
    block_columns: Word = 1
    blocks: Word = 1
    blocks_per_tile: Word = 1
    outer_axes: Word = 1
    deep_axes: Word = 1

    @property
    def tiles(self) -> int:
        """How many tiles the step has."""
        return ceil_div(self.blocks, self.blocks_per_tile)


class Block(NamedTuple):
    """Ranges of rows and of columns, and the places of row 0 and column 0."""

    number: Value
    places: list[Pointer]
    first_row: Value
    end_row: Value
    first_column: Value
    end_column: Value


def vector_lanes(module: Module, expression: Expression, operands: Sequence[Operand]) -> int:
    """Return the lanes for an expression. A strided operand takes an instruction for each."""
    lanes = lanes_for(module.form, expression)
    return min(lanes, _MOST_STRIDED_LANES) if is_strided(operands) else lanes


def is_strided(operands: Sequence[Operand]) -> bool:
    """Say whether some operand is read or written element by element."""
    return any(operand.access is Access.STRIDED for operand in operands)


class Walker:
    """Emits the loops of a task whose parameters are a Walk, its axes, and perhaps more."""

    def __init__(self, code: Code, operands: Sequence[Operand]) -> None:
        self.code, self.operands = code, operands
        parameters, addresses, self._tile, _ = code.arguments
        axis = self._model = Axis(1, (0,) * len(operands))
        self.walk = code.read(lambda: Walk(axis, axis, axis), parameters)
        self._outer = code.pointer(parameters) + len(flatten(self.walk))
        self._deep = self._outer + self.walk.outer_axes * len(flatten(axis))
        self.more = self._deep + self.walk.deep_axes * len(flatten(axis))
        table = code.pointer(addresses)
        table = code.pointer(table[0]) if len(operands) > OPERANDS else table
        self.places = [code.pointer(table[n], element(x.dtype)) for n, x in enumerate(operands)]

    @contextmanager
    def blocks(self) -> Iterator[Block]:
        """Loop over the tile's blocks."""
        walk, first = self.walk, self._tile * self.walk.blocks_per_tile
        across = (walk.columns.size + walk.block_columns - 1) // walk.block_columns
        down = (walk.rows.size + walk.block_rows - 1) // walk.block_rows
        end = (first + walk.blocks_per_tile).at_most(walk.blocks)
        with self.code.loop(end, start=first) as number:
            band, column = divmod(number, across)
            plane, row = divmod(band, down)
            places = self._unravelled(self.places, self._outer, walk.outer_axes, plane)
            row, column = row * walk.block_rows, column * walk.block_columns
            end_row = (row + walk.block_rows).at_most(walk.rows.size)
            end_column = (column + walk.block_columns).at_most(walk.columns.size)
            yield Block(number, places, row, end_row, column, end_column)

    @contextmanager
    def along(
        self, places: Sequence[Pointer], axis: Axis, first: Value | int, end: Value
    ) -> Iterator[list[Pointer]]:
        """Loop over part of an axis. It adds the strides, since LLVM would multiply each time."""
        offsets = [self.code.variable(stride * first) for stride in axis.strides]
        with self.code.loop(end, start=first):
            yield self._offset(places, [offset.value for offset in offsets])
            for offset, stride in zip(offsets, axis.strides, strict=True):
                offset.value += stride

    def rows(self, block: Block) -> AbstractContextManager[list[Pointer]]:
        """Loop over a block's rows, with the places of their column 0."""
        return self.along(block.places, self.walk.rows, block.first_row, block.end_row)

    @contextmanager
    def elements(self, block: Block) -> Iterator[list[Pointer]]:
        """Loop over a block's rows and columns."""
        with (
            self.rows(block) as starts,
            self.along(starts, self.walk.columns, block.first_column, block.end_column) as places,
        ):
            yield places

    def moved(self, places: Sequence[Pointer], axis: Axis, index: Value) -> list[Pointer]:
        """Return the places so far along an axis."""
        return self._offset(places, [index * stride for stride in axis.strides])

    def deeper(self, places: Sequence[Pointer], index: Value) -> list[Pointer]:
        """Return the places at an index that counts through all the deep axes."""
        return self._unravelled(places, self._deep, self.walk.deep_axes, index)

    def _offset(self, places: Sequence[Pointer], offsets: Sequence[Value]) -> list[Pointer]:
        return [
            place if operand.access is Access.SCALAR else place + offset
            for place, offset, operand in zip(places, offsets, self.operands, strict=True)
        ]

    def _unravelled(
        self, places: Sequence[Pointer], axes: Pointer, count: Value, index: Value
    ) -> list[Pointer]:
        code, width = self.code, len(flatten(self._model))
        rest, offsets = code.variable(index), [code.variable(0) for _ in places]
        with code.loop(count - 1) as number:
            axis = code.read(lambda: self._model, axes + number * width)
            rest.value, along = divmod(rest.value, axis.size)
            for offset, stride in zip(offsets, axis.strides, strict=True):
                offset.value += along * stride
        # The outermost axis needs no division, and most often it is the only one.
        outermost = code.read(lambda: self._model, axes + (count - 1) * width)
        return self.moved(self._offset(places, [x.value for x in offsets]), outermost, rest.value)


class Line:
    """The operands along the axis of the vectors. With a `count`, only so many lanes are real."""

    def __init__(self, walker: Walker, places: Sequence[Pointer], axis: Axis, lanes: int) -> None:
        self._code, self._operands = walker.code, walker.operands
        self._places, self._strides, self._lanes = places, axis.strides, lanes
        # Read now, so that what depends only on these is computed once for the line.
        self._uniform = {
            number: self._number(place)
            if operand.access is Access.SCALAR
            else read(self._code, place)
            for number, (place, operand) in enumerate(zip(places, self._operands, strict=True))
            if operand.access in (Access.SCALAR, Access.FIXED)
        }

    def evaluate(self, expression: Expression, at: Value, count: Value | None) -> list[Value]:
        """Return the results of an expression whose inputs are the first operands."""
        return evaluate(self._code, expression, self._lanes, lambda n: self._load(n, at, count), at)

    def store(self, number: int, at: Value, value: Value, dtype: str, count: Value | None) -> None:
        """Convert a value of that type, and store it in an operand."""
        code, place, operand = self._code, self._places[number], self._operands[number]
        raw, stride = as_stored(code, value, dtype, operand.dtype), self._strides[number]
        if operand.access is Access.DENSE:
            store_some(code, place + at, raw, count)
        elif count is None:
            for lane in range(raw.lanes):
                place[(at + lane) * stride] = raw.lane(lane) if raw.lanes > 1 else raw
        else:
            spill = code.stack(place.element, raw.lanes)
            spill.store(raw)
            with code.loop(count) as index:
                place[(at + index) * stride] = spill[index]

    def _number(self, place: Pointer) -> Value:
        if "float" in place.element.name:
            return place.address.cast("bitcast", F64).cast("fptrunc", place.element.storage)
        return place.address.cast("trunc", place.element.storage)

    def _load(self, number: int, at: Value, count: Value | None) -> Value:
        place, operand = self._places[number], self._operands[number]
        if number in self._uniform:
            value = self._uniform[number]
        elif operand.access is Access.DENSE:
            value = read(self._code, place + at, self._lanes, count)
        else:
            stride = self._strides[number]
            value = widen(
                self._code, self._spaced(place + at * stride, stride, count), place.element
            )
        return value.ne(0) if operand.dtype == "bool" else value

    def _spaced(self, place: Pointer, stride: Value, count: Value | None) -> Value:
        lanes = [n if count is None else (count - 1).at_most(n) for n in range(self._lanes)]
        return assembled([place[stride * lane] for lane in lanes])


def assembled(scalars: Sequence[Value]) -> Value:
    """Return the vector of these. Gather instructions are slower than this on many processors."""
    builder, raw = scalars[0].builder, scalars[0].splat(len(scalars)).raw
    for lane, scalar in enumerate(scalars[1:], 1):
        raw = builder.insert_element(raw, scalar.raw, I32(lane))
    return Value(builder, raw)


def vectors(
    code: Code, first: Value, end: Value, lanes: int
) -> Iterator[tuple[Value, Value | None]]:
    """Yield (index, None) in a loop over whole vectors, and then (index, count) for the rest."""
    rest = end - (end - first) % lanes
    with code.loop(rest, start=first, step=lanes) as at:
        yield at, None
    if lanes > 1:
        with code.when(rest < end):
            yield rest, end - rest


def note_operands(module: Module) -> None:
    """Emit the task that copies its operands after the first to where the first points."""
    with module.function("main", 4) as code:
        operands = code.pointer(code.arguments[1])
        code.pointer(operands[0]).store((operands + 1).load(OPERANDS - 1))
