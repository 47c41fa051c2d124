"""Resampling along rows and columns. Operands: (x, y), and y's columns are dense.

Each source row is resampled along its columns once, and kept while output rows blend it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from hal_cpu.jit.builder import Module, Word
from hal_cpu.jit.forms import Form
from hal_cpu.jit.values import WORD, Element, Pointer, Value, element
from hal_cpu.kernels.elementwise import Access
from hal_cpu.kernels.numbers import narrow, read, store_some, widen, working_element
from hal_cpu.kernels.walks import WIDEST_BLOCK, Operand, Walker, assembled, vectors


class Taps(NamedTuple):
    """The addresses of two arrays of shape (taps, length)."""

    sources: Word = 0
    """Row numbers, or the offsets of columns."""
    weights: Word = 0
    length: Word = 0


class Tables(NamedTuple):
    """What follows the Walk's axes. The table of columns is padded to whole vectors."""

    rows: Taps = Taps()
    columns: Taps = Taps()
    row_stride: Word = 0


def _working(dtype: str) -> Element:
    return working_element(dtype) if "float" in dtype else element(dtype)


def resize_lanes(form: Form, dtype: str) -> int:
    """Return how many columns are computed at once."""
    return form.vector_bytes // max(_working(dtype).size, 4)


def _blend(values: Sequence[Value], weights: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    terms = zip(values[1:], weights[1:], strict=True)
    return functools.reduce(lambda total, x: x[0].fma(x[1], total), terms, values[0] * weights[0])


def resize(module: Module, dtype: str, row_taps: int, column_taps: int, by_vectors: bool) -> None:
    """Emit it. `by_vectors`, the table has one column for each vector, whose source is dense."""
    lanes, working = resize_lanes(module.form, dtype), _working(dtype)
    with module.function("main", 4) as code:
        walker = Walker(code, [Operand(dtype, Access.DENSE)] * 2)
        tables = code.read(Tables, walker.more)
        kept, numbers = code.stack(working, row_taps * WIDEST_BLOCK), code.stack(WORD, row_taps)

        def taps(table: Taps, count: int, at: Value) -> tuple[list[Pointer], list[Pointer]]:
            places = [at + table.length * tap for tap in range(count)]
            sources, weights = code.pointer(table.sources), code.pointer(table.weights, working)
            return [sources + place for place in places], [weights + place for place in places]

        def load(row: Pointer, offsets: Pointer) -> Value:
            if by_vectors:
                return read(code, row + offsets[0], lanes)
            return widen(code, assembled([row[offsets[n]] for n in range(lanes)]), row.element)

        def resample(row: Pointer, room: Pointer) -> None:
            with code.loop(block.end_column, start=block.first_column, step=lanes) as at:
                sources, weights = taps(
                    tables.columns, column_taps, at // (lanes if by_vectors else 1)
                )
                factors = [weight.load(1 if by_vectors else lanes) for weight in weights]
                room[at] = _blend([load(row, offsets) for offsets in sources], factors)

        with walker.blocks() as block:
            x, y = block.places
            numbers.store(code.constant(-1, lanes=row_taps))
            with code.loop(block.end_row, start=block.first_row) as row:
                sources, weights = taps(tables.rows, row_taps, row)
                rooms = []
                for number in (source.load() for source in sources):
                    slot = number % row_taps  # Taps are neighbours, so they never share one.
                    rooms.append(kept + (slot * WIDEST_BLOCK - block.first_column))
                    with code.when(numbers[slot].ne(number)):
                        numbers[slot] = number
                        resample(x + number * tables.row_stride, rooms[-1])
                factors, target = [w.load() for w in weights], y + row * walker.walk.rows.strides[1]
                for at, count in vectors(code, block.first_column, block.end_column, lanes):
                    value = _blend([(room + at).load(lanes) for room in rooms], factors)
                    value = narrow(code, value, y.element) if value.is_float else value
                    store_some(code, target + at, value, count)
