"""Running sums of an expression along the depth. Operands: its inputs, and then the result.

Floats are summed in float64, so the error does not grow with the length.
"""

from __future__ import annotations

from hal_core.contract import Expression
from hal_cpu.jit.builder import Module
from hal_cpu.jit.values import F64, Value, element
from hal_cpu.kernels.walks import WIDEST_BLOCK, Line, Operand, Walker, vector_lanes, vectors


def _sum_type(expression: Expression) -> str:
    dtype = expression.nodes[expression.results[0]].dtype
    return "float64" if "float" in dtype else dtype


def _terms(line: Line, expression: Expression, at: Value, count: Value | None) -> Value:
    (value,) = line.evaluate(expression, at, count)
    return value.cast("fpext", F64) if value.is_float else value


def scan_along(module: Module, operands: tuple[Operand, ...], expression: Expression) -> None:
    """Emit a scan whose vectors lie along the depth."""
    dtype = _sum_type(expression)
    # Lanes add in different orders. Without spare bits, a sum of positive terms could then fall.
    is_exact_enough = expression.nodes[expression.results[0]].dtype != "float64"
    lanes = module.form.vector_bytes // 8 if is_exact_enough else 1
    with module.function("main", 4) as code:
        walker, zeros = Walker(code, operands), code.constant(0, element(dtype).storage, lanes)
        with walker.blocks() as block, walker.elements(block) as places:
            line, before = Line(walker, places, walker.walk.depth, lanes), code.variable(zeros)
            for at, count in vectors(code, code.word(0), walker.walk.depth.size, lanes):
                sums = _terms(line, expression, at, count)
                for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
                    sums += zeros.shuffle(sums, range(lanes - shift, 2 * lanes - shift))
                sums += before.value
                line.store(-1, at, sums, dtype, count)
                before.value = sums.lane(lanes - 1).splat(lanes) if lanes > 1 else sums


def scan_across(module: Module, operands: tuple[Operand, ...], expression: Expression) -> None:
    """Emit the same with vectors along the columns, which have their sums on the stack."""
    dtype, lanes = _sum_type(expression), vector_lanes(module, expression, operands)
    with module.function("main", 4) as code:
        walker, room = Walker(code, operands), code.stack(element(dtype), WIDEST_BLOCK)
        with walker.blocks() as block, walker.rows(block) as places:
            with code.loop(block.end_column - block.first_column, step=lanes) as at:
                room[at] = code.constant(0, room.element.storage, lanes)
            with walker.along(places, walker.walk.depth, 0, walker.walk.depth.size) as starts:
                line = Line(walker, starts, walker.walk.columns, lanes)
                for at, count in vectors(code, block.first_column, block.end_column, lanes):
                    before = room + (at - block.first_column)
                    sums = before.load(lanes) + _terms(line, expression, at, count)
                    before.store(sums)
                    line.store(-1, at, sums, dtype, count)
