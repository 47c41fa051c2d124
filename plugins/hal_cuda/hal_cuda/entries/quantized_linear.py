"""Linear layers of 8-bit integers, as 1x1 convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal_core.contract import Entry, QuantizedLinearProblem
from hal_cuda.entries import conv_dots, conv_tiled
from hal_cuda.entries.products import as_conv

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext


def entries(context: CudaContext, problem: QuantizedLinearProblem) -> Iterator[Entry]:
    """Offer our kernels, which fuse the whole epilogue."""
    conv = as_conv(problem)
    yield from conv_tiled.entries(context, conv)
    yield from conv_dots.entries(context, conv)
