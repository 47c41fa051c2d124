"""The matrix product of 8-bit integers."""

from __future__ import annotations

from hal_core.contract import Entry, QuantizedMatmulProblem
from hal_cpu.entries.integer_product import matrix_entries
from hal_cpu.entries.machine import Machine


def entries(machine: Machine, problem: QuantizedMatmulProblem) -> list[Entry]:
    """Offer the entry for dense rows."""
    return matrix_entries(machine, problem, (0, 2, 1))
