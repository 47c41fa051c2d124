"""Reading and writing by index. The last operand is the fault, which must start as 0.

The two words after the Walk's axes are the length and the stride of the indexed axis.
"""

from __future__ import annotations

from hal_core.contract import Expression
from hal_cpu.jit.builder import Module
from hal_cpu.jit.values import I64, Pointer, Value
from hal_cpu.kernels.walks import Line, Operand, Walker, vector_lanes, vectors


def _index(place: Pointer, length: Value) -> tuple[Value, Value]:
    """Return an index as counted from the start, and whether it is in range."""
    given = place.load().cast("sext", I64)
    index = (given < 0).select(given + length, given)
    return index, index.is_index_of(length)


def gather(module: Module, operands: tuple[Operand, ...], whole_rows: bool) -> None:
    """Emit the copy of elements, or of dense rows. Operands: (x, indices, y, fault)."""
    with module.function("main", 4) as code:
        walker = Walker(code, operands)
        length, stride, fault = walker.more[0], walker.more[1], walker.places[-1]
        each = walker.rows if whole_rows else walker.elements
        with walker.blocks() as block, each(block) as (x, indices, y, _):
            index, in_range = _index(indices, length)
            first, nbytes = (
                block.first_column,
                (block.end_column - block.first_column) * y.element.size,
            )
            for valid in code.branches(in_range):
                if not whole_rows:
                    y.store(x[index * stride] if valid else 0)
                elif valid:
                    code.call("memcpy", y + first, x + index * stride + first, nbytes)
                else:
                    code.call("memset", y + first, 0, nbytes)
                if not valid:
                    fault.store(1)


def scatter(module: Module, operands: tuple[Operand, ...], combine: Expression, order: str) -> None:
    """Emit `y = combine(y, updates)` at each index in turn. Operands: (y, updates, indices, fault).

    `order` names the innermost loop: "depth", "columns", or "vectors" of columns with one index.
    """
    lanes = vector_lanes(module, combine, operands) if order == "vectors" else 1
    dtype = combine.nodes[combine.results[0]].dtype
    with module.function("main", 4) as code:
        walker = Walker(code, operands)
        walk, length, stride = walker.walk, walker.more[0], walker.more[1]

        def update(places: list[Pointer], first: Value, end: Value) -> None:
            index, in_range = _index(places[2], length)
            for valid in code.branches(in_range):
                if not valid:
                    walker.places[-1].store(1)
                    continue
                line = Line(walker, [places[0] + index * stride, *places[1:]], walk.columns, lanes)
                for at, count in vectors(code, first, end, lanes):
                    line.store(0, at, line.evaluate(combine, at, count)[0], dtype, count)

        each = walker.elements if order == "depth" else walker.rows
        with (
            walker.blocks() as block,
            each(block) as starts,
            walker.along(starts, walk.depth, 0, walk.depth.size) as places,
        ):
            if order == "vectors":
                update(places, block.first_column, block.end_column)
            elif order == "depth":
                update(places, code.word(0), code.word(1))
            else:
                with walker.along(places, walk.columns, block.first_column, block.end_column) as at:
                    update(at, code.word(0), code.word(1))
