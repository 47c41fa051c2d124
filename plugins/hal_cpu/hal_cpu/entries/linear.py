"""A linear layer is a 1x1 convolution of one line of pixels, and gets its entries and one more."""

from __future__ import annotations

from hal_core.contract import Entry, LinearProblem, TensorSpec
from hal_cpu import tuning
from hal_cpu.entries.conv import correlation_entries
from hal_cpu.entries.conv_gemm import product_of
from hal_cpu.entries.correlation import Correlation
from hal_cpu.entries.dots import dot_entries
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.programs import BUFFERS

_FIRST, _AFTER_PACKED = 58, 45


def entries(machine: Machine, problem: LinearProblem) -> list[Entry]:
    """Offer every entry that can take the problem. Each fuses the whole epilogue."""

    def image(rows: TensorSpec, buffer: int) -> Strided:
        return Strided.of(rows, BUFFERS[buffer]).permuted(1, 0).padded_to(4, at=1).padded_to(6, 0)

    work = Correlation(
        x=image(problem.x, 0),
        w=Strided.of(problem.w, BUFFERS[1]).padded_to(5, at=2).padded_to(6, at=0),
        y=image(problem.y, 4),
        stride=(1, 1, 1),
        before=(0, 0, 0),
        dilation=(1, 1, 1),
        bias=Strided.of(problem.bias, BUFFERS[2]).split(0, 1) if problem.bias else None,
        residual=image(problem.residual, 3) if problem.residual else None,
        activation=problem.activation.value if problem.activation else None,
    )
    found = correlation_entries(machine, work, problem.constant_weights)
    if work.pixels <= tuning.DOT_ROWS:  # Spares each new length the making of the matrices.
        rank = _AFTER_PACKED if problem.constant_weights else _FIRST
        found += dot_entries(machine, product_of(work, channels_inside=True), rank)
    return found
