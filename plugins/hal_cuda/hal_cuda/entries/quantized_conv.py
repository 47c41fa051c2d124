"""Convolution of 8-bit integers. What these kernels decline is decomposed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal_core.contract import Entry, QuantizedConvProblem
from hal_cuda.entries import conv_depthwise, conv_dots, conv_few_channels, conv_tiled
from hal_cuda.entries.geometry import widened_conv

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext


def entries(context: CudaContext, problem: QuantizedConvProblem) -> Iterator[Entry]:
    """Offer our kernels, which fuse the whole epilogue."""
    if len(problem.stride) <= 2:
        for kernels in (conv_depthwise, conv_few_channels, conv_tiled, conv_dots):
            yield from kernels.entries(context, widened_conv(problem, 2))
