"""Softmax and its backward pass on dense (outer, length, inner) operands: (x, dy, y)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import F64, Pointer, Value, element
from hal_cpu.kernels.functions import exp
from hal_cpu.kernels.numbers import first_lanes, fold, lanes_of, read, working_element, write

WIDEST_BLOCK = 1024
_CHUNK = 1024
"""So many terms are summed in the working type, and the chunks in float64, so no sum sticks."""
_CHAINS = 4
_PREFETCH_DISTANCES = (512, 32768)


class Softmax(NamedTuple):
    """A unit is one row, or one block of columns."""

    length: Word = 1
    inner: Word = 1
    block_columns: Word = 1
    units: Word = 1
    units_per_tile: Word = 1


class _Spot(NamedTuple):
    """One vector of each operand. With `used`, only that many lanes exist."""

    code: Code
    operands: Sequence[Pointer]
    offset: Value
    lanes: int
    used: Value | None

    def read(self, operand: int) -> Value:
        return read(self.code, self.operands[operand] + self.offset, self.lanes, self.used)

    def write(self, value: Value) -> None:
        write(self.code, self.operands[_Y] + self.offset, value, self.used)

    def masked(self, value: Value, filler: float) -> Value:
        if self.used is None:
            return value
        return first_lanes(self.code, self.lanes, self.used).select(value, filler)


_X, _DY, _Y = range(3)


class _Formula(NamedTuple):
    """The arithmetic, which is the same along rows and down columns."""

    dtype: str
    log: bool
    backward: bool

    @property
    def keeps_exponentials(self) -> bool:
        """They can wait in `y` for their sum without being rounded."""
        return not self.log and self.dtype in ("float32", "float64")

    @property
    def sums(self) -> int:
        """The logarithm counts its peaks apart, since beside their 1 the small terms are lost."""
        return 2 if self.log and not self.backward else 1

    def terms(self, spot: _Spot, peak: Value, keep: bool) -> list[Value]:
        if self.backward:
            return [spot.read(_DY) if self.log else spot.read(_DY) * spot.read(_X)]
        shifted = spot.read(_X) - peak
        term = exp(shifted)
        if keep:
            spot.write(term)
        if not self.log:
            return [term]
        return [shifted.eq(0).select(0, term), shifted.eq(0).select(term.like(1), 0)]

    def summary(self, totals: Sequence[Value]) -> Value:
        if self.backward:
            return totals[0]
        if not self.log:
            return 1 / totals[0]
        excess = totals[0] + (totals[1] - 1)
        whole = excess + 1
        # The quotient undoes the rounding of `whole`, which makes this log1p(excess).
        return whole.eq(1).select(excess, whole.apply("log") * (excess / (whole - 1)))

    def result(self, spot: _Spot, peak: Value, summary: Value, kept: bool) -> Value:
        if self.backward and self.log:
            return spot.read(_DY) - exp(spot.read(_X), may_be_positive=True) * summary
        if self.backward:
            return spot.read(_X) * (spot.read(_DY) - summary)
        if self.log:
            return spot.read(_X) - peak - summary
        return (spot.read(_Y) if kept else exp(spot.read(_X) - peak)) * summary


def _units(code: Code, dtype: str) -> tuple[Softmax, list[Pointer], Value, Value]:
    plan, operands = code.read(Softmax, code.arguments[0]), code.pointer(code.arguments[1])
    first = code.arguments[2] * plan.units_per_tile
    places = [code.pointer(operands[index], element(dtype)) for index in range(3)]
    return plan, places, first, (first + plan.units_per_tile).at_most(plan.units)


def softmax_rows(module: Module, dtype: str, log: bool, backward: bool) -> None:
    """Emit the task for an `inner` of 1.

    NaN and infinities need no care: `x - peak` is then NaN somewhere, and so is the sum.
    """
    formula, lanes = _Formula(dtype, log, backward), lanes_of(module.form, dtype)
    scalar, keeps = working_element(dtype).storage, formula.keeps_exponentials
    with module.function("main", 4) as code:
        plan, operands, first, end = _units(code, dtype)
        whole, rest = plan.length & -lanes, plan.length & lanes - 1
        ahead = plan.length.at_least(_PREFETCH_DISTANCES[0]).at_most(_PREFETCH_DISTANCES[1])
        with code.loop(end, start=first) as row:

            def spot(column: Value, count: Value | None = None) -> _Spot:
                return _Spot(code, operands, row * plan.length + column, lanes, count)

            peak = code.constant(-math.inf, scalar, lanes)
            if not backward:
                peaks = [code.variable(peak) for _ in range(_CHAINS)]
                chained = plan.length & -(lanes * _CHAINS)
                with code.loop(chained, step=lanes * _CHAINS) as column:
                    for index, chain in enumerate(peaks):
                        chain.value = chain.value.at_least(spot(column + index * lanes).read(_X))
                with code.loop(whole, start=chained, step=lanes) as column:
                    peaks[0].value = peaks[0].value.at_least(spot(column).read(_X))
                with code.when(rest.ne(0)):
                    last = spot(whole, rest)
                    peaks[1].value = peaks[1].value.at_least(last.masked(last.read(_X), -math.inf))
                pairs = [peaks[at].value.at_least(peaks[at + 1].value) for at in (0, 2)]
                peak = fold(pairs[0].at_least(pairs[1]), Value.at_least).splat(lanes)

            zeros = code.constant(0, scalar, lanes)
            partials = [code.variable(zeros) for _ in range(formula.sums)]
            totals = [code.variable(code.constant(0, F64)) for _ in partials]
            with code.when(rest.ne(0)):
                last = spot(whole, rest)
                for partial, term in zip(partials, formula.terms(last, peak, False), strict=True):
                    partial.value = last.masked(term, 0)
            last_terms = partials[0].value
            with code.loop(plan.length, step=_CHUNK * lanes) as start:
                stop = (start + _CHUNK * lanes).at_most(whole)
                with code.loop(stop, start=start, step=lanes) as column:
                    # The next row arrives from memory while this one keeps the core busy.
                    for source in operands[: _DY + 1 if backward else _DY]:
                        (source + row * plan.length + column + ahead).prefetch(level=2)
                    terms = formula.terms(spot(column), peak, keeps)
                    for partial, term in zip(partials, terms, strict=True):
                        partial.value += term
                for partial, total in zip(partials, totals, strict=True):
                    total.value += fold(partial.value, Value.__add__).cast("fpext", F64)
                    partial.value = zeros
            rounded = [total.value.cast("fptrunc", scalar) for total in totals]
            summary = formula.summary(rounded).splat(lanes)

            with code.loop(whole, step=lanes) as column:
                spot(column).write(formula.result(spot(column), peak, summary, keeps))
            with code.when(rest.ne(0)):
                last = spot(whole, rest)
                if log or backward:
                    last.write(formula.result(last, peak, summary, kept=False))
                else:
                    last.write(last_terms * summary)


def softmax_columns(module: Module, dtype: str, log: bool, backward: bool) -> None:
    """Emit the task for an `inner` above 1. Each lane has a column of its own."""
    formula, lanes = _Formula(dtype, log, backward), lanes_of(module.form, dtype)
    working, keeps = working_element(dtype), formula.keeps_exponentials
    with module.function("main", 4) as code:
        plan, operands, first, end = _units(code, dtype)
        peaks, summaries = code.stack(working, WIDEST_BLOCK), code.stack(working, WIDEST_BLOCK)
        partials = [code.stack(working, WIDEST_BLOCK) for _ in range(formula.sums)]
        totals = [code.stack(element("float64"), WIDEST_BLOCK) for _ in partials]
        with code.loop(end, start=first) as unit:
            blocks = (plan.inner + plan.block_columns - 1) // plan.block_columns
            outer, block = divmod(unit, blocks)
            left = block * plan.block_columns
            width = plan.block_columns.at_most(plan.inner - left)
            corner, whole = outer * plan.length * plan.inner + left, width & -lanes

            def sweep(body: Callable[[_Spot, Value], None], top: Value | int, stop: Value) -> None:
                with code.loop(stop, start=top) as row:
                    start = corner + row * plan.inner
                    with code.loop(whole, step=lanes) as column:
                        body(_Spot(code, operands, start + column, lanes, None), column)
                    with code.when(whole < width):
                        body(_Spot(code, operands, start + whole, lanes, width - whole), whole)

            def find_peak(spot: _Spot, column: Value) -> None:
                peaks[column] = (peaks + column).load(lanes).at_least(spot.read(_X))

            def add_terms(spot: _Spot, column: Value) -> None:
                terms = formula.terms(spot, (peaks + column).load(lanes), keeps)
                for partial, term in zip(partials, terms, strict=True):
                    partial[column] = (partial + column).load(lanes) + term

            def finish(spot: _Spot, column: Value) -> None:
                peak, summary = ((each + column).load(lanes) for each in (peaks, summaries))
                spot.write(formula.result(spot, peak, summary, keeps))

            zeros = code.constant(0, working.storage, lanes)
            with code.loop(width, step=lanes) as column:
                peaks[column] = zeros.like(-math.inf)
                for partial, total in zip(partials, totals, strict=True):
                    partial[column], total[column] = zeros, zeros.cast("fpext", F64)
            if not backward:
                sweep(find_peak, 0, plan.length)
            with code.loop(plan.length, step=_CHUNK) as top:
                sweep(add_terms, top, (top + _CHUNK).at_most(plan.length))
                with code.loop(width, step=lanes) as column:
                    for partial, total in zip(partials, totals, strict=True):
                        chunk = (partial + column).load(lanes).cast("fpext", F64)
                        total[column], partial[column] = (total + column).load(lanes) + chunk, zeros
            with code.loop(width, step=lanes) as column:
                wide = [(total + column).load(lanes) for total in totals]
                rounded = [total.cast("fptrunc", working.storage) for total in wide]
                summaries[column] = formula.summary(rounded)
            sweep(finish, 0, plan.length)
