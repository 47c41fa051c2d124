"""Linear layers through cuBLASLt. Without it, they are decomposed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, LinearProblem, MatmulProblem, TensorSpec
from hal_cuda.entries import matmul_cublas
from hal_cuda.entries.elementwise import with_epilogue
from hal_cuda.entries.vendor import if_installed

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_MOST_ALGORITHMS = 4


def entries(context: CudaContext, problem: LinearProblem) -> Iterator[Entry]:
    """Offer algorithms with the whole epilogue, or else with one pass of ours after them."""
    return if_installed(_library_entries(context, problem))


def _library_entries(context: CudaContext, problem: LinearProblem) -> Iterator[Entry]:
    bias, residual, y, activation = problem.bias, problem.residual, problem.y, problem.activation
    product = MatmulProblem(
        a=_batched(problem.x),
        b=matmul_cublas.transposed(_batched(problem.w)),
        bias=bias,
        y=_batched(y),
        activation=activation,
        options=problem.options,
    )
    addend = residual and _batched(residual)
    fused = list(matmul_cublas.fused_entries(context, product, addend, most=_MOST_ALGORITHMS))
    yield from fused
    if fused:
        return
    finish = partial(
        with_epilogue,
        context,
        y=y,
        bias=bias,
        bias_axis=1,
        residual=residual,
        activation=activation,
    )
    for entry in matmul_cublas.bare_entries(context, product, most=_MOST_ALGORITHMS):
        name = entry.name + "_then_epilogue" * bool(bias or residual or activation)
        yield replace(entry, name=name, build=partial(finish, entry.build))


def _batched(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(1, *spec.shape), strides=(0, *spec.strides))
