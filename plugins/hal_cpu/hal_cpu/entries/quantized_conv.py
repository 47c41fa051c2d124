"""Convolution of 8-bit integers."""

from __future__ import annotations

from hal_core.contract import Entry, QuantizedConvProblem
from hal_cpu.entries.correlation import as_stated
from hal_cpu.entries.integer_product import product_entries
from hal_cpu.entries.machine import Machine


def entries(machine: Machine, problem: QuantizedConvProblem) -> list[Entry]:
    """Offer the entry for channels-last data."""
    return product_entries(
        machine, problem, as_stated(problem), problem.w.shape[0] // problem.groups
    )
