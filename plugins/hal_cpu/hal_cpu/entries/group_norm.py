"""Group norm, with channels first or last."""

from __future__ import annotations

import math

from hal_core.contract import Entry, GroupNormProblem, Run, ceil_div, pad_up
from hal_cpu.entries.machine import Machine
from hal_cpu.entries.norm import norm_run, variant
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.norm import SCRATCH_ROWS, Norm, norm_columns, norm_rows

_LINE = 16


def entries(machine: Machine, problem: GroupNormProblem) -> list[Entry]:
    """Offer the one entry, if x and y lie alike."""
    (batch, channels, places), groups = problem.x.shape, problem.groups
    plan, types = Norm(groups, channels // groups, places), variant(problem, centred=True)
    scratch_row = pad_up(channels, _LINE)

    def by_rows() -> Run:
        code = kernel(machine.form, norm_rows, types, places > 1)
        return norm_run(machine, problem, code, plan._replace(units=batch * groups))

    def by_columns() -> Run:
        # Whole cache lines, so that two threads do not write the same one.
        least = _LINE // math.gcd(plan.channels, _LINE)
        parts = machine.threads // math.gcd(machine.threads, batch)
        each = pad_up(ceil_div(groups, parts), least)
        units = batch * ceil_div(groups, each)
        cut = plan._replace(units=units, groups_per_unit=each, scratch_row=scratch_row)
        return norm_run(machine, problem, kernel(machine.form, norm_columns, types), cut)

    if problem.x.is_contiguous and problem.y.is_contiguous:
        return [Entry(name="norm", build=by_rows, rank=50)]
    if problem.x.is_channels_last and problem.y.is_channels_last:
        nbytes = machine.threads * SCRATCH_ROWS * scratch_row * 8
        return [Entry(name="norm", build=by_columns, rank=50, workspace_bytes=nbytes)]
    return []
