"""Reductions of an expression. Operands: its inputs, and then the result.

A few neighbours are merged in their own type, and then into a total that is float64 for sums and
products of floats. So the error does not grow with the length, at little cost for conversions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from hal_core.contract import Expression, Reduction
from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import F64, Pointer, Value, element
from hal_cpu.kernels.expressions import as_stored, compare, constant, is_short, positions
from hal_cpu.kernels.numbers import first_lanes
from hal_cpu.kernels.walks import (
    WIDEST_BLOCK,
    Block,
    Line,
    Operand,
    Walker,
    is_strided,
    vector_lanes,
    vectors,
)

PLACES = (Reduction.ARGMAX, Reduction.ARGMIN)
_SUMS = (Reduction.SUM, Reduction.MEAN)
_GROUP = 4

_Total: TypeAlias = list[Value]
"""A value, and after it its place if that is sought."""


class Parts(NamedTuple):
    """Each result's `length` elements are cut into parts. Their axis is the outermost."""

    length: Word = 1
    per_part: Word = 1
    blocks_per_part: Word = 1
    divisor: Word = 1


def total_types(kind: Reduction, dtype: str) -> list[str]:
    """Return the types in which values of this type accumulate."""
    if kind in PLACES:
        return [dtype, "int64"]
    widens = kind is Reduction.MEAN or (kind in (*_SUMS, Reduction.PROD) and "float" in dtype)
    return ["float64" if widens else dtype]


class _Reducer:
    """What both directions share. The expression's second result, if it has one, is the place."""

    def __init__(
        self, code: Code, operands: Sequence[Operand], expression: Expression, kind: Reduction
    ) -> None:
        self._code, self._expression, self._kind = code, expression, kind
        self.walker = Walker(code, operands)
        self._parts = code.read(Parts, self.walker.more)
        self._dtype = expression.nodes[expression.results[0]].dtype
        self.types = total_types(kind, self._dtype)
        self._greatest = kind in (Reduction.MAX, Reduction.ARGMAX)
        self.group = _GROUP if is_short(expression) and not is_strided(operands) else 1

    @contextmanager
    def runs(
        self, span: Sequence[Value], places: list[Pointer]
    ) -> Iterator[tuple[list[Pointer], Value, Value]]:
        """Loop over the ranges of the depth that a `span` covers, with the places of their 0."""
        (first_line, first, last_line, last), size = span, self.walker.walk.depth.size
        with self._code.loop(last_line + 1, start=first_line) as line:
            start, end = (
                line.eq(first_line).select(first, 0),
                line.eq(last_line).select(last + 1, size),
            )
            yield self.walker.deeper(places, line), start, end

    def span(self, block: Block) -> list[Value]:
        """Return where the block's part starts and ends, on the deep axes and on the depth."""
        parts, size = self._parts, self.walker.walk.depth.size
        first = block.number // parts.blocks_per_part * parts.per_part
        last = (first + parts.per_part).at_most(parts.length) - 1
        return [*divmod(first, size), *divmod(last, size)]

    def empty(self, lanes: int) -> _Total:
        """Return the total of nothing. Place 0 is right if no element ever beats it."""
        dtype = self.types[0]
        number: float = int(self._kind is Reduction.PROD)
        if self._kind not in (*_SUMS, Reduction.PROD):
            half = 1 << 8 * element(dtype).size - 1
            limits = {"f": (-math.inf, math.inf), "i": (-half, half - 1), "u": (0, 2 * half - 1)}
            number = limits[dtype[0]][not self._greatest]
        total = [constant(self._code, number, dtype), self._code.constant(0)]
        return [value.splat(lanes) for value in total[: len(self.types)]]

    def values(self, line: Line, at: Value, count: Value | None, place: Value) -> _Total:
        """Return one vector of elements, as totals in their own type."""
        found = line.evaluate(self._expression, at, count)
        if not found[0].is_float:
            found = self.widened(found)
        return [*found, place.splat(found[0].lanes)][: len(self.types)]

    def widened(self, total: _Total) -> _Total:
        """Convert it to the type that accumulates."""
        if total[0].scalar == element(self.types[0]).storage:
            return total
        return [as_stored(self._code, total[0], self._dtype, self.types[0])]

    def merged(self, *totals: _Total) -> _Total:
        """Merge totals pairwise. The earlier of equals wins, and NaN beats all."""
        if len(totals) == 1:
            return totals[0]
        earlier, later = (
            self.merged(*totals[: len(totals) // 2]),
            self.merged(*totals[len(totals) // 2 :]),
        )
        a, b = earlier[0], later[0]
        if self._kind in (*_SUMS, Reduction.PROD):
            return [a + b if self._kind in _SUMS else a * b]
        if a.is_float and self._kind not in PLACES and "neon" in self._code.form.name:
            return [
                a.apply("maximum" if self._greatest else "minimum", b)
            ]  # One instruction there.
        stays = compare(a, ">=" if self._greatest else "<=", b, self.types[0])
        stays = stays | a.is_nan() if a.is_float else stays
        return [stays.select(old, new) for old, new in zip(earlier, later, strict=True)]

    def folded(self, total: _Total) -> _Total:
        """Merge a total's lanes."""
        best = total[0]
        while best.lanes > 1:
            (best,) = self.merged(*([half] for half in _halves(best)))
        if self._kind not in PLACES:
            return [best]
        ties = total[0].eq(best) | total[0].is_nan() if best.is_float else total[0].eq(best)
        place = ties.select(total[1], 2**63 - 1)
        while place.lanes > 1:
            place = Value.at_most(*_halves(place))
        return [best, place]

    def finished(self, total: _Total, outputs: int) -> Iterator[tuple[int, Value, str]]:
        """Yield each output's number from the end, with its value and that one's type."""
        if self._kind is Reduction.MEAN:
            total = [total[0] / self._parts.divisor.cast("sitofp", F64)]
        for number in range(-outputs, 0):
            yield number, total[number], self.types[number]


def _halves(value: Value) -> list[Value]:
    half = value.lanes // 2
    if half == 1:
        return [value.lane(0), value.lane(1)]
    return [value.shuffle(value, range(first, first + half)) for first in (0, half)]


def _lanes(
    module: Module, operands: Sequence[Operand], expression: Expression, kind: Reduction
) -> int:
    lanes = vector_lanes(module, expression, operands)
    return min(lanes, module.form.vector_bytes // 4) if kind in PLACES else lanes


def reduce_along(
    module: Module,
    operands: tuple[Operand, ...],
    expression: Expression,
    kind: Reduction,
    outputs: int,
) -> None:
    """Emit a reduction with vectors along the depth. Two `outputs` are a value and its place."""
    lanes = _lanes(module, operands, expression, kind)
    with module.function("main", 4) as code:
        reducer = _Reducer(code, operands, expression, kind)
        walker, step = reducer.walker, reducer.group * lanes

        def values(line: Line, at: Value, count: Value | None = None) -> _Total:
            return reducer.values(line, at, count, positions(code, at, lanes))

        def add(total: _Total) -> None:
            merged = reducer.merged([variable.value for variable in running], total)
            for variable, value in zip(running, merged, strict=True):
                variable.value = value

        with walker.blocks() as block:
            span = reducer.span(block)
            with walker.elements(block) as places:
                running = [code.variable(value) for value in reducer.empty(lanes)]
                with reducer.runs(span, places) as (starts, first, end):
                    line = Line(walker, starts, walker.walk.depth, lanes)
                    if reducer.group > 1:
                        rest = end - (end - first) % step
                        with code.loop(rest, start=first, step=step) as at:
                            group = (values(line, at + gap) for gap in range(0, step, lanes))
                            add(reducer.widened(reducer.merged(*group)))
                        first = rest
                    for at, count in vectors(code, first, end, lanes):
                        total = reducer.widened(values(line, at, count))
                        if count is not None:
                            real = first_lanes(code, lanes, count)
                            total[0] = real.select(total[0], reducer.empty(lanes)[0])
                        add(total)
                total = reducer.folded([variable.value for variable in running])
                for number, value, dtype in reducer.finished(total, outputs):
                    places[number].store(as_stored(code, value, dtype, operands[number].dtype))


def reduce_across(
    module: Module,
    operands: tuple[Operand, ...],
    expression: Expression,
    kind: Reduction,
    outputs: int,
) -> None:
    """Emit the same with vectors along the columns, which have their totals on the stack."""
    lanes = _lanes(module, operands, expression, kind)
    with module.function("main", 4) as code:
        reducer = _Reducer(code, operands, expression, kind)
        walker, walk = reducer.walker, reducer.walker.walk
        rooms = [code.stack(element(dtype), WIDEST_BLOCK) for dtype in reducer.types]

        def running(at: Value) -> _Total:
            return [(room + (at - block.first_column)).load(lanes) for room in rooms]

        def keep(at: Value, total: _Total) -> None:
            for room, value in zip(rooms, total, strict=True):
                room[at - block.first_column] = value

        def add(starts: list[Pointer], first: Value, end: Value, group: int) -> None:
            with code.loop(end, start=first, step=group) as depth:
                lines = [
                    Line(walker, walker.moved(starts, walk.depth, depth + n), walk.columns, lanes)
                    for n in range(group)
                ]
                for at, count in vectors(code, block.first_column, block.end_column, lanes):
                    found = (reducer.values(x, at, count, depth + n) for n, x in enumerate(lines))
                    keep(at, reducer.merged(running(at), reducer.widened(reducer.merged(*found))))

        with walker.blocks() as block:
            span = reducer.span(block)
            with walker.rows(block) as places:
                with code.loop(block.end_column, start=block.first_column, step=lanes) as at:
                    keep(at, reducer.empty(lanes))
                with reducer.runs(span, places) as (starts, first, end):
                    rest = end - (end - first) % reducer.group
                    add(starts, first, rest, reducer.group)
                    if reducer.group > 1:
                        add(starts, rest, end, 1)
                line = Line(walker, places, walk.columns, lanes)
                for at, count in vectors(code, block.first_column, block.end_column, lanes):
                    for number, value, dtype in reducer.finished(running(at), outputs):
                        line.store(number, at, value, dtype, count)
