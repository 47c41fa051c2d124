"""A few rows times a matrix whose columns are dense, which is read once and where it lies.

The vectors run along the depth, so nothing is packed. Operands: (a, b, bias, residual, out).
"""

from __future__ import annotations

from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.numbers import each_vector, lanes_of, read, working_element, write

COLUMNS = 4
"""So many are summed at once."""
_A, _B, _BIAS, _RESIDUAL, _OUT = range(5)


class Variant(NamedTuple):
    """What is compiled in."""

    dtype: str
    bias_dtype: str
    rows: int
    activation: str | None


class Lines(NamedTuple):
    """The elements from one group to the next, and from one dense row or column to the next."""

    group: Word = 0
    line: Word = 0


class Dots(NamedTuple):
    """A tile is one part of a group's columns."""

    operands: tuple[Lines, ...] = (Lines(),) * 5
    rows: Word = 1
    columns: Word = 1
    depth: Word = 1
    parts: Word = 1


def dots(module: Module, variant: Variant) -> None:
    """Emit the task."""
    with module.function("main", 4) as code:
        plan, addresses = code.read(Dots, code.arguments[0]), code.pointer(code.arguments[1])
        group, part = divmod(code.arguments[2], plan.parts)

        def line(operand: int, index: Value) -> Pointer:
            kind = element(variant.bias_dtype if operand == _BIAS else variant.dtype)
            strides = plan.operands[operand]
            offset: Value = group * strides.group + index * strides.line
            return code.pointer(addresses[operand], kind) + offset

        first, count = share(part, plan.parts, (plan.columns + COLUMNS - 1) // COLUMNS)
        with (
            code.loop((first + count) * COLUMNS, start=first * COLUMNS, step=COLUMNS) as column,
            code.loop(plan.rows, step=variant.rows) as top,
        ):
            # Past the last row or column, that one is summed again.
            rows = [(top + n).at_most(plan.rows - 1) for n in range(variant.rows)]
            b = [line(_B, (column + n).at_most(plan.columns - 1)) for n in range(COLUMNS)]
            sums = _sums(code, [line(_A, row) for row in rows], b, plan)
            present = (plan.columns - column).at_most(COLUMNS)
            for row, total in zip(rows, map(code.variable, sums), strict=True):
                for addend in (_BIAS, _RESIDUAL):
                    with code.when(addresses[addend].ne(0)):
                        total.value += read(code, line(addend, row) + column, COLUMNS, present)

                result = activate(total.value, variant.activation)
                write(code, line(_OUT, row) + column, result, present)


def _sums(code: Code, a: list[Pointer], b: list[Pointer], plan: Dots) -> list[Value]:
    """Return for each row a vector of its products with the columns."""
    dtype = a[0].element.name
    lanes = lanes_of(code.form, dtype)
    zero = code.constant(0, working_element(dtype).storage, lanes)
    sums = [[code.variable(zero) for _ in b] for _ in a]
    for k, count in each_vector(code, plan.depth, lanes):
        weights = [read(code, column + k, lanes, count) for column in b]
        for column in b:
            (column + k + plan.operands[_B].line * COLUMNS).prefetch(level=2)
        for row, totals in zip(a, sums, strict=True):
            value = read(code, row + k, lanes, count)
            for total, weight in zip(totals, weights, strict=True):
                total.value = value.fma(weight, total.value)
    return [_each_folded([total.value for total in totals]) for totals in sums]


def _each_folded(vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [first.shuffle(second, range(2 * first.lanes)) for first, second in pairs]
    (joined,) = vectors
    while joined.lanes > COLUMNS:
        even, odd = (joined.shuffle(joined, range(at, joined.lanes, 2)) for at in (0, 1))
        joined = even + odd
    return joined
