"""Any expression of each element."""

from __future__ import annotations

import math

from hal_core.contract import Entry, MapProblem
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.machine import Machine
from hal_cpu.kernels.map import map_rows
from hal_cpu.kernels.walks import Axis, is_strided

_SHORT_ROW = 4


def entries(machine: Machine, problem: MapProblem) -> list[Entry]:
    """Offer the one entry, which takes any types and strides."""
    specs, expression = (*problem.inputs, *problem.results), walks.lowered(problem.expression)
    arrays, axes = walks.arrays_of(specs), _ordered(walks.axes_of(specs, specs[-1].shape))
    operands = walks.operands_along(arrays, axes[0], len(problem.inputs))
    cycles = walks.element_cycles(machine, operands, expression)
    if is_strided(operands) and len(axes) > 1:
        side = tuning.TRANSPOSE_SIDE
        width, height = (side * max(side // axis.size, 1) for axis in (axes[1], axes[0]))
        walk = walks.plan_walk(machine, axes, cycles, columns=(side, width), most_rows=height)
    else:
        walk = walks.plan_walk(machine, axes, cycles)
    task = walks.Task(map_rows, (operands, expression), arrays, walk)
    return [walks.entry_of("map", machine, specs, [task])]


def _ordered(axes: list[Axis]) -> list[Axis]:
    """Put the columns first and the rows second. A block should use whole lines of each operand."""
    columns, *outer = axes
    if not outer:
        return axes
    rows, widest = outer[0], columns.strides.index(max(columns.strides, key=abs))
    if abs(columns.strides[widest]) > 1:
        rows = min(outer, key=lambda axis: abs(axis.strides[widest]) or math.inf)
    outer.remove(rows)
    return (
        [rows, columns, *outer]
        if columns.size <= _SHORT_ROW < rows.size
        else [columns, rows, *outer]
    )
