"""A 1x1 convolution of channels-last data as one matrix product, in any direction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import ConvProblem, Direction, Entry, MatmulProblem, TensorSpec
from hal_cuda.entries import matmul_cublas
from hal_cuda.entries.elementwise import with_epilogue
from hal_cuda.entries.geometry import is_pointwise
from hal_cuda.entries.vendor import FIRST_CHOICE, deferred

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_ALTERNATIVE = 20


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer cuBLASLt's best two algorithms."""
    if problem.groups > 1 or not is_pointwise(problem):
        return
    if not (problem.x.is_channels_last and problem.y.is_channels_last):
        return
    x, y = _pixels(problem.x), _pixels(problem.y)
    w = replace(problem.w, shape=(1, *problem.w.shape[:2]), strides=(0, *problem.w.strides[:2]))
    a, b, result = {
        Direction.FORWARD: (x, matmul_cublas.transposed(w), y),
        Direction.BACKWARD_DATA: (y, w, x),
        Direction.BACKWARD_WEIGHTS: (matmul_cublas.transposed(x), y, matmul_cublas.transposed(w)),
    }[problem.direction]
    product = MatmulProblem(a=a, b=b, y=result, options=problem.options)
    # Without tensor cores cuDNN takes half as long again, even though it fuses the epilogue.
    exact = x.dtype.name == "float32" and not problem.options.allow_tf32
    rank = FIRST_CHOICE + 5 if exact and problem.direction is Direction.FORWARD else _ALTERNATIVE
    yield deferred(rank, partial(_library_entries, context, problem, product, rank))


def _library_entries(
    context: CudaContext, problem: ConvProblem, product: MatmulProblem, rank: int
) -> Iterator[Entry]:
    for place, entry in enumerate(matmul_cublas.bare_entries(context, product, most=2)):
        build = entry.build
        if problem.direction is Direction.FORWARD:
            build = partial(
                with_epilogue,
                context,
                entry.build,
                problem.y,
                bias=problem.bias,
                bias_axis=1,
                residual=problem.residual,
                activation=problem.activation,
            )
        yield replace(entry, rank=rank - place, build=build)


def _pixels(spec: TensorSpec) -> TensorSpec:
    channels = spec.shape[1]
    return replace(spec, shape=(1, spec.size // channels, channels), strides=(0, channels, 1))
