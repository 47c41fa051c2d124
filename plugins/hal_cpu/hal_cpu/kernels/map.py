"""An expression of each element. Operands: its inputs, and then its results."""

from __future__ import annotations

from hal_core.contract import Expression
from hal_cpu.jit.builder import Module
from hal_cpu.kernels.walks import Line, Operand, Walker, vector_lanes, vectors


def map_rows(module: Module, operands: tuple[Operand, ...], expression: Expression) -> None:
    """Emit a map whose vectors lie along the columns."""
    lanes = vector_lanes(module, expression, operands)
    types = [expression.nodes[number].dtype for number in expression.results]
    with module.function("main", 4) as code:
        walker = Walker(code, operands)
        with walker.blocks() as block, walker.rows(block) as places:
            line = Line(walker, places, walker.walk.columns, lanes)
            for at, count in vectors(code, block.first_column, block.end_column, lanes):
                results = zip(line.evaluate(expression, at, count), types, strict=True)
                for number, (value, dtype) in enumerate(results, -len(types)):
                    line.store(number, at, value, dtype, count)
