"""Reading by index."""

from __future__ import annotations

from dataclasses import replace

from hal_core.contract import Entry, GatherProblem, Run
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.elementwise import zero_step
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.kernels.indexing import gather
from hal_cpu.programs import Place, Program, Step

_SHORTEST_ROW = 4


def entries(machine: Machine, problem: GatherProblem) -> list[Entry]:
    """Offer the one entry, which takes any types and strides."""
    return [Entry(name="gather", build=lambda: _build(machine, problem), rank=50)]


def clear_fault(machine: Machine, place: Place) -> Step:
    """Return the step that must come before a kernel that may report a fault."""
    return zero_step(machine, Strided(place, "int32", (1,), (1,)))


def _build(machine: Machine, problem: GatherProblem) -> Run:
    rest = replace(problem.x, shape=problem.x.shape[1:], strides=problem.x.strides[1:])
    specs, itemsize = (rest, problem.indices, problem.y, problem.fault), rest.dtype.itemsize
    x, indices, y, fault = walks.arrays_of(specs)
    arrays = [
        x._replace(dtype=f"uint{8 * itemsize}"),
        indices,
        y._replace(dtype=f"uint{8 * itemsize}"),
        fault,
    ]
    axes = walks.axes_of(specs, problem.y.shape)
    whole_rows = axes[0].strides[:3] == (1, 0, 1) and axes[0].size >= _SHORTEST_ROW
    cycles = tuning.SCALAR_MOVE_CYCLES
    if whole_rows:
        cycles = 2 * itemsize * tuning.BYTE_CYCLES + tuning.INDEXED_ROW_CYCLES / axes[0].size
    walk = walks.plan_walk(machine, axes, cycles)
    operands = tuple(array.along(1) for array in arrays)
    task = walks.Task(
        gather, (operands, whole_rows), arrays, (*walk, problem.x.shape[0], problem.x.strides[0])
    )
    return Program([clear_fault(machine, fault.place), *task.steps(machine)]).run
