"""Softmax, log-softmax and their gradients, for rows of any length."""

from __future__ import annotations

from hal_core.contract import Entry, Run, SoftmaxProblem, ceil_div
from hal_core.contract.toolkit.portable import type_code
from hal_opencl import kernels
from hal_opencl.context import OpenCLContext
from hal_opencl.devices import GROUP_SIZE

_FEWEST_ELEMENTS_A_WORKER = 16
_ROWS_TO_FILL_A_DEVICE = 4096


def entries(context: OpenCLContext, problem: SoftmaxProblem) -> list[Entry]:
    """Offer the one general entry."""
    outer, length, inner = problem.y.shape
    rows = outer * inner

    def build() -> Run:
        team = _team(rows, length, inner)
        fields = (rows, length, inner, team, type_code(problem.y))
        kernel = kernels.load(context, "softmax", problem.y)
        return kernel.bind(
            ceil_div(rows * team, GROUP_SIZE), [*fields, problem.log, problem.dy is not None]
        )

    return [Entry(name="rows", build=build)]


def _team(rows: int, length: int, inner: int) -> int:
    """Return how many workers share a row: a power of two that divides a group."""
    if inner >= GROUP_SIZE and rows >= _ROWS_TO_FILL_A_DEVICE:
        return 1  # Neighbouring rows are neighbours in memory, so their workers read together.
    wanted = max(length // _FEWEST_ELEMENTS_A_WORKER, 1)
    return min(1 << wanted.bit_length() - 1, GROUP_SIZE)
