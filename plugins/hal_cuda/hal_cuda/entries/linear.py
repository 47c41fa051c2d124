"""Linear layers through cuBLASLt, or as 1x1 convolutions by our own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, LinearProblem, MatmulProblem, TensorSpec
from hal_cuda.entries import conv_dots, conv_streamed, conv_tiled, matmul_cublas
from hal_cuda.entries.elementwise import with_epilogue
from hal_cuda.entries.products import Conv, as_conv
from hal_cuda.entries.vendor import ALTERNATIVE, FIRST_CHOICE, deferred

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_MOST_ALGORITHMS = 4


def entries(context: CudaContext, problem: LinearProblem) -> Iterator[Entry]:
    """Offer our kernels, which fuse any epilogue, and the library's."""
    conv = as_conv(problem)
    yield from conv_dots.entries(context, conv)
    yield from conv_streamed.entries(context, conv)
    ahead = _is_ahead_of_library(context, problem, conv)
    for entry in conv_tiled.entries(context, conv):
        if entry.rank > ALTERNATIVE:
            entry = replace(entry, rank=FIRST_CHOICE + 10 if ahead else ALTERNATIVE + 1)
        yield entry
    yield deferred(FIRST_CHOICE, partial(_library_entries, context, problem))


def _is_ahead_of_library(context: CudaContext, problem: LinearProblem, conv: Conv) -> bool:
    x, w = problem.x, problem.w
    if context.capability != (9, 0) or x.dtype.itemsize != 2:
        return False
    if not (problem.constant_weights or w.is_contiguous):
        return False  # Ours would copy the weights in every call.
    only_reads_weights = x.shape[0] < 64 and w.size >= 1 << 22
    is_plain = matmul_cublas.fuses(problem.bias, problem.activation, problem.y)
    return not (
        only_reads_weights or (is_plain and conv_tiled.is_bound_by_arithmetic(context, conv))
    )


def _library_entries(context: CudaContext, problem: LinearProblem) -> Iterator[Entry]:
    """Offer algorithms with the whole epilogue, or else with one pass of ours after them."""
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
