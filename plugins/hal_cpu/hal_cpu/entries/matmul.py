"""Batched matrix products."""

from __future__ import annotations

from hal_core.contract import LAST_RESORT, Entry, MatmulProblem, Run
from hal_cpu.entries.dots import dot_entries
from hal_cpu.entries.gemm import Multiplication, cheapest_steps, scratch_bytes
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.entries.matrices import matrix
from hal_cpu.programs import BUFFERS, Program


def entries(machine: Machine, problem: MatmulProblem) -> list[Entry]:
    """Offer the blocked product, with and without a workspace. Both take any strides."""
    work = _multiplication(problem)

    def build(*, on_stack: bool) -> Run:
        return Program(cheapest_steps(machine, [work], on_stack=on_stack)).run

    return [
        *dot_entries(machine, work, rank=55),
        Entry(
            name="gemm",
            build=lambda: build(on_stack=False),
            rank=50,
            workspace_bytes=scratch_bytes(machine),
        ),
        Entry(name="small_gemm", build=lambda: build(on_stack=True), rank=LAST_RESORT),
    ]


def _multiplication(problem: MatmulProblem) -> Multiplication:
    a, b = Strided.of(problem.a, BUFFERS[0]), Strided.of(problem.b, BUFFERS[1])
    y = Strided.of(problem.y, BUFFERS[3])
    # Where the whole batch shares b, it is just more rows.
    group, rows = (None, (0, 1)) if b.strides[0] == 0 else (0, (1,))
    return Multiplication(
        a=matrix(a, group, rows, (2,)),
        b=matrix(b, group, (1,), (2,)),
        out=matrix(y, group, rows, (2,)),
        groups=1 if group is None else y.shape[0],
        bias=matrix(Strided.of(problem.bias, BUFFERS[2]), None, (), (0,)) if problem.bias else None,
        activation=problem.activation.value if problem.activation else None,
    )
