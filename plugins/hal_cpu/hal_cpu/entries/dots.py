"""Products of a few rows by weights that lie as a linear layer's do, as in decoding."""

from __future__ import annotations

import math

from hal_core.contract import Entry, Run, ceil_div
from hal_cpu import tuning
from hal_cpu.entries.gemm import Multiplication
from hal_cpu.entries.machine import Machine
from hal_cpu.entries.matrices import count
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.dots import COLUMNS, Dots, Lines, Variant, dots
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.programs import NOWHERE, Program, kernel_step

_DEEPEST = 1 << 17  # Each lane has one running sum, which would come to dwarf its terms.


def dot_entries(machine: Machine, work: Multiplication, rank: int) -> list[Entry]:
    """Offer the entry, if the rows are few and long, and every operand lies as it needs."""
    matrices = work.a, work.b.transposed, work.bias, work.residual, work.out
    rows, columns, depth = map(count, (work.out.rows, work.out.columns, work.a.columns))
    lanes = lanes_of(machine.form, work.a.dtype)
    if rows > tuning.DOT_ROWS or not tuning.DOT_VECTORS * lanes <= depth <= _DEEPEST:
        return []
    if not all(each.is_plain(each.dtype) for each in matrices if each):
        return []

    def build() -> Run:
        registers = math.prod(machine.form.register_tiles[0])
        height = 1 if rows == 1 else 4 if registers >= 4 * COLUMNS else 2
        variant = Variant(work.a.dtype, (work.bias or work.a).dtype, height, work.activation)
        units = ceil_div(columns, COLUMNS)
        cycles = COLUMNS * depth / lanes * (rows + tuning.DOT_READ_CYCLES)
        parts = ceil_div(units, machine.units_per_tile(units * work.groups, cycles))
        lines = tuple(Lines(x.group_stride, x.row_stride) if x else Lines() for x in matrices)
        places = [each.place if each else NOWHERE for each in matrices]
        plan, code = Dots(lines, rows, columns, depth, parts), kernel(machine.form, dots, variant)
        return Program([kernel_step(code, plan, parts * work.groups, places)]).run

    return [Entry(name="dots", build=build, rank=rank)]
