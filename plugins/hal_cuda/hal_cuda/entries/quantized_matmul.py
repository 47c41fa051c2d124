"""Matrix products of 8-bit integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from hal_core.contract import Entry, QuantizedMatmulProblem, TensorSpec
from hal_cuda.entries import conv_dots, conv_tiled
from hal_cuda.entries.products import as_conv

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext


def entries(context: CudaContext, problem: QuantizedMatmulProblem) -> Iterator[Entry]:
    """Offer a single product as a linear layer. A batch of different right sides is decomposed."""
    if problem.y.shape[0] == 1:
        x, w, y = map(_matrix, (problem.x, problem.w.permuted((0, 2, 1)), problem.y))
        residual = problem.residual and _matrix(problem.residual)
        conv = as_conv(replace(problem, x=x, w=w, residual=residual, y=y))
        yield from conv_tiled.entries(context, conv)
        yield from conv_dots.entries(context, conv)


def _matrix(spec: TensorSpec) -> TensorSpec:
    return spec.reshaped(spec.shape[1:])
