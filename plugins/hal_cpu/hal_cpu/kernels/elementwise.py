"""Copies, arithmetic and activations over any strides. Operands: (a, b, y)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word, flatten
from hal_cpu.jit.values import F64, WORD, Element, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.numbers import SQUARE, convert, narrow, transpose_square, widen


class Access(StrEnum):
    """How an operand moves along the innermost axis."""

    DENSE = "dense"
    FIXED = "fixed"
    STRIDED = "strided"
    SCALAR = "scalar"
    """It is the number in the parameters."""


class Axis(NamedTuple):
    """A size, and the stride of each operand."""

    size: Word = 1
    strides: tuple[Word, Word, Word] = (0, 0, 0)


class Walk(NamedTuple):
    """Two inner axes are cut into blocks. The `outer_axes` follow this record, innermost first."""

    rows: Axis = Axis()
    columns: Axis = Axis()
    block_rows: Word = 1
    block_columns: Word = 1
    blocks: Word = 1
    blocks_per_tile: Word = 1
    scalar_bits: Word = 0
    outer_axes: Word = 0


class _Block(NamedTuple):
    walk: Walk
    places: list[Pointer]
    first_row: Value
    end_row: Value
    first_column: Value
    end_column: Value


@contextmanager
def _each_block(code: Code, elements: tuple[Element, Element, Element]) -> Iterator[_Block]:
    parameters, operands, tile, _ = code.arguments
    walk = code.read(Walk, parameters)
    outer = code.pointer(parameters) + len(flatten(Walk()))
    first = tile * walk.blocks_per_tile
    with code.loop((first + walk.blocks_per_tile).at_most(walk.blocks), start=first) as block:
        across = (walk.columns.size + walk.block_columns - 1) // walk.block_columns
        down = (walk.rows.size + walk.block_rows - 1) // walk.block_rows
        band, column = divmod(block, across)
        plane, row = divmod(band, down)
        rest, offsets = code.variable(plane), [code.variable(0) for _ in elements]
        with code.loop(walk.outer_axes) as number:
            axis = code.read(Axis, outer + number * len(flatten(Axis())))
            rest.value, index = divmod(rest.value, axis.size)
            for offset, stride in zip(offsets, axis.strides, strict=True):
                offset.value += index * stride
        places = [
            code.pointer(code.pointer(operands, WORD)[number], elements[number]) + offset.value
            for number, offset in enumerate(offsets)
        ]
        row, column = row * walk.block_rows, column * walk.block_columns
        end_row = (row + walk.block_rows).at_most(walk.rows.size)
        end_column = (column + walk.block_columns).at_most(walk.columns.size)
        yield _Block(walk, places, row, end_row, column, end_column)


def mapping(
    module: Module, operation: str, source: str, target: str, accesses: tuple[Access, ...]
) -> None:
    """Emit "copy", "add", "multiply" or an activation, with the accesses of (a, b, y)."""
    reads, writes = element(source), element(target)
    widest = max(reads.size, writes.size, 1 if source == target and operation == "copy" else 4)
    lanes = 1 if Access.STRIDED in accesses else module.form.vector_bytes // widest
    with module.function("main", 4) as code, _each_block(code, (reads, reads, writes)) as block:
        walk = block.walk

        def compute(rows: list[Pointer], column: Value, width: int) -> None:
            def place(operand: int) -> Pointer:
                stride: Value = walk.columns.strides[operand]
                steps: dict[Access, Value | int] = {Access.DENSE: 1, Access.STRIDED: stride}
                return rows[operand] + column * steps.get(accesses[operand], 0)

            def load(operand: int) -> Value:
                dense = accesses[operand] is Access.DENSE
                return place(operand).load(width if dense else 1).splat(width)

            if operation == "copy":
                place(2).store(convert(code, load(0), reads, writes))
                return
            a = widen(code, load(0), reads)
            if operation in ("add", "multiply"):
                number = walk.scalar_bits.cast("bitcast", F64).cast("fptrunc", a.scalar)
                b = number if accesses[1] is Access.SCALAR else widen(code, load(1), reads)
                result = a + b if operation == "add" else a * b
            else:
                result = activate(a, operation)
            place(2).store(narrow(code, result, writes))

        with code.loop(block.end_row, start=block.first_row) as row:
            rows = [at + row * gap for at, gap in zip(block.places, walk.rows.strides, strict=True)]
            rest = block.end_column - (block.end_column - block.first_column) % lanes
            with code.loop(rest, start=block.first_column, step=lanes) as column:
                compute(rows, column, lanes)
            if lanes > 1:
                with code.loop(block.end_column, start=rest) as column:
                    compute(rows, column, 1)


def transposition(module: Module, source: str, target: str) -> None:
    """Emit a copy in which `a` is dense along rows and `y` along columns, each SQUARE or more."""
    reads, writes = element(source), element(target)
    with module.function("main", 4) as code, _each_block(code, (reads, reads, writes)) as block:
        (a, _, y), walk = block.places, block.walk
        a_step, y_step = walk.columns.strides[0], walk.rows.strides[2]
        with (
            code.loop(block.end_row, start=block.first_row, step=SQUARE) as row,
            code.loop(block.end_column, start=block.first_column, step=SQUARE) as column,
        ):
            # A square at an edge moves back, and copies some elements a second time.
            top = row.at_most(walk.rows.size - SQUARE)
            left = column.at_most(walk.columns.size - SQUARE)
            for down, line in enumerate(transpose_square(a + left * a_step + top, a_step)):
                (y + (top + down) * y_step + left).store(convert(code, line, reads, writes))


def interleaving(module: Module, source: str, target: str, rows: int) -> None:
    """Emit a copy of up to four dense rows of SQUARE or more into one, as of an image's colours."""
    reads, writes = element(source), element(target)
    with module.function("main", 4) as code, _each_block(code, (reads, reads, writes)) as block:
        (a, _, y), walk = block.places, block.walk
        with code.loop(block.end_column, start=block.first_column, step=SQUARE) as column:
            left = column.at_most(walk.columns.size - SQUARE)
            lines = [(a + walk.rows.strides[0] * row + left).load(SQUARE) for row in range(rows)]
            pairs = [
                lines[n].shuffle(lines[n + 1 - rows], range(2 * SQUARE)) for n in (0, 2 % rows)
            ]
            order = [row * SQUARE + lane for lane in range(SQUARE) for row in range(rows)]
            for part in range(rows):
                mixed = pairs[0].shuffle(pairs[1], order[part * SQUARE :][:SQUARE])
                (y + left * rows + part * SQUARE).store(convert(code, mixed, reads, writes))
