"""Matrix products: cuBLASLt, and a plain loop for the strides that it cannot take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import LAST_RESORT, Entry, MatmulProblem, Run, ceil_div
from hal_cuda.entries import matmul_cublas
from hal_cuda.entries.elementwise import with_epilogue
from hal_cuda.entries.kernel import Kernel, divisors, epilogue_settings
from hal_cuda.entries.vendor import if_installed

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_MOST_ALGORITHMS = 4


def entries(context: CudaContext, problem: MatmulProblem) -> Iterator[Entry]:
    """Offer cuBLASLt's algorithms and the last resort."""
    yield from if_installed(_library_entries(context, problem))
    yield Entry(name="plain", rank=LAST_RESORT, build=lambda: plain_kernel(problem).build(context))


def plain_kernel(problem: MatmulProblem) -> Kernel:
    """Describe a launch of matmul_plain.cu."""
    a, b, y = problem.a, problem.b, problem.y
    return Kernel(
        file="matmul_plain",
        settings=epilogue_settings(y, problem.bias, False, problem.activation),
        sizes={
            "outputs": y.size,
            "depth": a.shape[2],
            "counts": divisors(y.shape[1:]),
            "strides": [a.strides, b.strides, y.strides],
        },
        operands=problem.operands,
        blocks=ceil_div(y.size, _THREADS),
        threads=_THREADS,
    )


def _library_entries(context: CudaContext, problem: MatmulProblem) -> Iterator[Entry]:
    fused = list(matmul_cublas.fused_entries(context, problem, None, most=_MOST_ALGORITHMS))
    yield from fused
    if not fused:
        for entry in matmul_cublas.bare_entries(context, problem, most=_MOST_ALGORITHMS):
            yield replace(entry, build=partial(_then_epilogue, context, problem, entry))


def _then_epilogue(context: CudaContext, problem: MatmulProblem, entry: Entry) -> Run:
    run = with_epilogue(
        context,
        entry.build,
        problem.y,
        bias=problem.bias,
        bias_axis=2,
        residual=None,
        activation=problem.activation,
    )
    return lambda stream, buffers, workspace: run(
        stream, (buffers[0], buffers[1], buffers[2], None, buffers[3]), workspace
    )
