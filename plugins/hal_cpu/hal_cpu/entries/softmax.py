"""Softmax, log-softmax and their backward passes."""

from __future__ import annotations

from hal_core.contract import Entry, Run, SoftmaxProblem, ceil_div, pad_up
from hal_cpu import tuning
from hal_cpu.entries.machine import Machine, dtype_name
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.kernels.softmax import WIDEST_BLOCK, Softmax, softmax_columns, softmax_rows
from hal_cpu.programs import BUFFERS, Program, kernel_step

_VECTOR_CYCLES = 12
_ROW_CYCLES = 40
_LINE = 16


def entries(machine: Machine, problem: SoftmaxProblem) -> list[Entry]:
    """Offer the one entry, which needs no workspace."""
    return [Entry(name="softmax", build=lambda: _build(machine, problem), rank=50)]


def _build(machine: Machine, problem: SoftmaxProblem) -> Run:
    (outer, length, inner), dtype = problem.x.shape, dtype_name(problem.x.dtype)
    lanes = lanes_of(machine.form, dtype)
    if inner == 1:
        generator, block = softmax_rows, 1
        cycles = ceil_div(length, lanes) * _VECTOR_CYCLES + _ROW_CYCLES
    else:
        cached = tuning.SOFTMAX_COLUMN_BYTES // (length * problem.x.dtype.itemsize)
        # Narrow blocks of a tall array would waste the prefetchers, so those go uncached.
        widest = min(cached if cached >= 4 * _LINE else WIDEST_BLOCK, WIDEST_BLOCK)
        blocks = pad_up(outer * ceil_div(inner, widest), machine.threads)
        generator, block = softmax_columns, pad_up(ceil_div(inner, ceil_div(blocks, outer)), _LINE)
        cycles = length * ceil_div(min(block, inner), lanes) * _VECTOR_CYCLES
    units = outer * ceil_div(inner, block)
    per_tile = machine.units_per_tile(units, cycles)
    code = kernel(machine.form, generator, dtype, problem.log, problem.dy is not None)
    plan = Softmax(length, inner, block, units, per_tile)
    return Program([kernel_step(code, plan, ceil_div(units, per_tile), BUFFERS[:3])]).run
