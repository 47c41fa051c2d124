"""Reductions. Few results are each found in parts, which a second step merges in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from hal_core.contract import Entry, Expression, Node, ReduceProblem, Reduction, ceil_div, pad_up
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.machine import Machine
from hal_cpu.jit.values import WORD
from hal_cpu.kernels.reduce import Parts, reduce_across, reduce_along, total_types
from hal_cpu.kernels.walks import WIDEST_BLOCK, Axis, Operand
from hal_cpu.programs import WORKSPACE


class _Pass(NamedTuple):
    """One step. The vectors lie along the first deep axis, or else along the first kept one."""

    kind: Reduction
    expression: Expression
    inputs: Sequence[walks.Array]
    outputs: Sequence[walks.Array]
    kept: Sequence[Axis]
    deep: Sequence[Axis]
    along: bool

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.deep)

    @property
    def results(self) -> int:
        return math.prod(axis.size for axis in self.kept)

    @property
    def operands(self) -> tuple[Operand, ...]:
        axis = self.deep[0] if self.along else self.kept[0]
        return walks.operands_along([*self.inputs, *self.outputs], axis, len(self.inputs))

    def task(self, machine: Machine, divisor: int, per_part: int | None = None) -> walks.Task:
        per_part = per_part or self.length
        cycles = walks.element_cycles(machine, self.operands, self.expression) * per_part
        if self.along:
            cycles, columns = cycles + tuning.FOLD_CYCLES, (1, math.inf)
        else:
            columns = (min(self.kept[0].size, tuning.NARROWEST_TOTALS), WIDEST_BLOCK)
        walk = walks.plan_walk(machine, self.kept, cycles, self.deep, columns=columns)
        parts = Parts(
            self.length, per_part, walk[0].blocks // ceil_div(self.length, per_part), divisor
        )
        return walks.Task(
            reduce_along if self.along else reduce_across,
            (self.operands, self.expression, self.kind, len(self.outputs)),
            [*self.inputs, *self.outputs],
            (*walk, parts),
        )


def entries(machine: Machine, problem: ReduceProblem) -> list[Entry]:
    """Offer the entry that finds each result in one piece, and if it pays that which cuts them."""
    specs = (*problem.inputs, *problem.results)
    *inputs, y = walks.arrays_of(specs)
    axes = walks.axes_of(specs, problem.shape)
    kept, deep, along = walks.vector_axis_first(
        machine, inputs, axes[problem.axes :], axes[: problem.axes]
    )
    whole = _Pass(problem.kind, _of_numbers(problem.expression), inputs, [y], kept, deep, along)
    offered = [walks.entry_of("reduce", machine, specs, [whole.task(machine, whole.length)])]
    per_part = _per_part(machine, whole)
    if per_part < whole.length:
        tasks, nbytes = _in_parts(machine, whole, per_part)
        offered.insert(0, walks.entry_of("reduce_in_parts", machine, specs, tasks, nbytes, rank=60))
    return offered


def _of_numbers(expression: Expression) -> Expression:
    """Lower it, and make a bool a byte, which can lie in memory."""
    expression = walks.lowered(expression)
    nodes, results = expression.nodes, expression.results
    if nodes[results[0]].dtype != "bool":
        return expression
    return Expression((*nodes, Node("convert", "uint8", results)), (len(nodes),))


def _per_part(machine: Machine, whole: _Pass) -> int:
    """Return how many of a result's elements one tile takes."""
    cycles = walks.element_cycles(machine, whole.operands, whole.expression)
    per_tile = machine.units_per_tile(whole.results * whole.length, cycles)
    width = 1 if whole.along else min(whole.kept[0].size, WIDEST_BLOCK)
    parts = ceil_div(whole.length, max(per_tile // width, tuning.SHORTEST_PART))
    enough_results = whole.results >= width * machine.threads * tuning.TILES_PER_THREAD
    if enough_results and parts <= tuning.LONGEST_RESULT_TILES:
        return whole.length
    return pad_up(ceil_div(whole.length, parts), tuning.SHORTEST_PART)


def _in_parts(machine: Machine, whole: _Pass, per_part: int) -> tuple[list[walks.Task], int]:
    """Return both steps, and the bytes of their totals, which lie as (parts, results)."""
    types = total_types(whole.kind, whole.expression.nodes[whole.expression.results[0]].dtype)
    parts, count = ceil_div(whole.length, per_part), len(types)
    start = walks.table_bytes(len(whole.inputs) + count)
    nbytes = pad_up(parts * whole.results * WORD.size, walks.LINE_BYTES)
    totals = [walks.Array(WORKSPACE.at(start + n * nbytes), dtype) for n, dtype in enumerate(types)]
    written, read, stride = [], [], 1
    for size, strides in whole.kept:
        written.append(Axis(size, (*strides[:-1], *[stride] * count)))
        read.append(Axis(size, (*[stride] * count, strides[-1])))
        stride *= size
    written.append(Axis(parts, (*[0] * len(whole.inputs), *[stride] * count)))
    deep = [Axis(size, (*strides[:-1], *[0] * count)) for size, strides in whole.deep]
    # The axis of parts must be an outer one, or a block would span several.
    written[-1:-1] = [Axis(1, (0,) * len(deep[0].strides))] * (3 - len(written))
    first = whole._replace(outputs=totals, kept=written, deep=deep)
    leaves = tuple(Node("input", dtype, value=n) for n, dtype in enumerate(types))
    second = _Pass(
        whole.kind,
        Expression(leaves, tuple(range(count))),
        totals,
        whole.outputs,
        read,
        [Axis(parts, (*[stride] * count, 0))],
        along=False,
    )
    return [
        first.task(machine, 1, per_part),
        second.task(machine, whole.length),
    ], start + count * nbytes
