"""Layer norm and RMS norm, and what group norm shares with them."""

from __future__ import annotations

from hal_core.contract import Entry, GroupNormProblem, NormProblem, Run, ceil_div
from hal_cpu import tuning
from hal_cpu.entries.machine import Machine, dtype_name
from hal_cpu.jit.builder import float_word
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.linker import MachineCode
from hal_cpu.kernels.norm import Norm, Variant, norm_rows
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.programs import BUFFERS, WORKSPACE, Program, kernel_step


def entries(machine: Machine, problem: NormProblem) -> list[Entry]:
    """Offer the one entry, which needs no workspace."""

    def build() -> Run:
        rows, length = problem.x.shape
        code = kernel(machine.form, norm_rows, variant(problem, centred=problem.centred), False)
        return norm_run(machine, problem, code, Norm(channels=length, units=rows))

    return [Entry(name="norm", build=build, rank=50)]


def variant(problem: NormProblem | GroupNormProblem, *, centred: bool) -> Variant:
    """Return what the problem's kernel has compiled in."""
    weight, bias = (dtype_name(s.dtype) if s else None for s in (problem.weight, problem.bias))
    return Variant(dtype_name(problem.x.dtype), weight, bias, centred)


def norm_run(
    machine: Machine, problem: NormProblem | GroupNormProblem, code: MachineCode, plan: Norm
) -> Run:
    """Share the plan's units among tiles."""
    vectors = problem.x.size / plan.units / lanes_of(machine.form, dtype_name(problem.x.dtype))
    cycles = vectors * tuning.NORM_VECTOR_CYCLES + tuning.NORM_GROUP_CYCLES
    per_tile = machine.units_per_tile(plan.units, cycles)
    plan = plan._replace(eps_bits=float_word(problem.eps), units_per_tile=per_tile)
    places = (*BUFFERS[:4], WORKSPACE)
    return Program([kernel_step(code, plan, ceil_div(plan.units, per_tile), places)]).run
