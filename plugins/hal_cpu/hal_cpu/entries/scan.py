"""Running sums. Threads share out the sums, and never cut one."""

from __future__ import annotations

import math

from hal_core.contract import Entry, ScanProblem
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.machine import Machine
from hal_cpu.kernels.scan import scan_across, scan_along
from hal_cpu.kernels.walks import WIDEST_BLOCK


def entries(machine: Machine, problem: ScanProblem) -> list[Entry]:
    """Offer the one entry, which takes any types and strides."""
    specs, expression = (*problem.inputs, *problem.results), walks.lowered(problem.expression)
    arrays, (depth, *others) = walks.arrays_of(specs), walks.axes_of(specs, specs[-1].shape)
    kept, _, along = walks.vector_axis_first(machine, arrays, others, [depth])
    operands = walks.operands_along(arrays, depth if along else kept[0], len(problem.inputs))
    cycles = (walks.element_cycles(machine, operands, expression) + tuning.SCAN_CYCLES) * depth.size
    columns = (1, math.inf) if along else (walks.LINE_BYTES, WIDEST_BLOCK)
    walk = walks.plan_walk(machine, kept, cycles, [depth], columns=columns)
    task = walks.Task(scan_along if along else scan_across, (operands, expression), arrays, walk)
    return [walks.entry_of("scan", machine, specs, [task])]
