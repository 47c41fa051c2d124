"""Writing by index. Threads share out the other axes, so equal indices are met in their order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hal_core.contract import Buffer, Entry, Expression, Node, Run, ScatterProblem
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.elementwise import copy_step
from hal_cpu.entries.gather import clear_fault
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.kernels.indexing import scatter
from hal_cpu.kernels.numbers import working_element
from hal_cpu.programs import BUFFERS, Program


def entries(machine: Machine, problem: ScatterProblem) -> list[Entry]:
    """Offer the one entry, which takes any types and strides."""
    return [Entry(name="scatter", build=lambda: _build(machine, problem), rank=50)]


def _build(machine: Machine, problem: ScatterProblem) -> Run:
    steps = [clear_fault(machine, BUFFERS[4]), *_task(machine, problem).steps(machine)]
    copy = copy_step(machine, Strided.of(problem.x, BUFFERS[0]), Strided.of(problem.y, BUFFERS[3]))
    in_place, into_a_copy = Program(steps), Program([copy, *steps])

    def run(stream: Any, buffers: Sequence[Any], workspace: Buffer | None) -> None:
        same = buffers[0].address == buffers[3].address
        (in_place if same else into_a_copy).run(stream, buffers, workspace)

    return run


def _task(machine: Machine, problem: ScatterProblem) -> walks.Task:
    _, indices, updates, y, fault = walks.arrays_of(
        (problem.x, problem.indices, problem.updates, problem.y, problem.fault)
    )
    dtype = y.dtype if problem.combine else f"uint{8 * problem.y.dtype.itemsize}"
    arrays = [y._replace(dtype=dtype), updates._replace(dtype=dtype), indices, fault]
    specs = (problem.y, problem.updates, problem.indices, problem.fault)
    *axes, depth = walks.axes_of(specs, problem.indices.shape)
    columns, combine = axes[0], _combination(problem.combine, dtype)
    operands, cycles = tuple(array.along(1) for array in arrays), tuning.SCALAR_MOVE_CYCLES
    if columns.size > 1 and columns.strides[:3] == (1, 1, 0):
        order, cycles = "vectors", walks.element_cycles(machine, operands[:2], combine)
    elif columns.size == 1 or abs(depth.strides[0]) < abs(columns.strides[0]):
        order = "depth"
    else:
        order = "columns"
    widths = (1 if order == "depth" else walks.LINE_BYTES, math.inf)
    standing = depth._replace(strides=(0, *depth.strides[1:]))
    walk = walks.plan_walk(machine, axes, cycles * depth.size, [standing], columns=widths)
    parameters = (*walk, problem.y.shape[0], problem.y.strides[0])
    return walks.Task(scatter, (operands, combine, order), arrays, parameters)


def _combination(function: str | None, stored: str) -> Expression:
    """Return the expression of (old, new)."""
    dtype = working_element(stored).name if "float" in stored else stored
    old, new = (Node("input", dtype, value=number) for number in range(2))
    if function is None:
        return Expression((new,), (0,))
    return walks.lowered(Expression((old, new, Node(function, dtype, (0, 1))), (2,)))
