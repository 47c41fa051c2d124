"""Convolution: cuDNN's engines, cuBLASLt for 1x1, and our own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal_core.contract import ConvProblem, Direction, Entry
from hal_cuda.entries import (
    conv_cudnn,
    conv_depthwise,
    conv_dots,
    conv_few_channels,
    conv_plain,
    conv_pointwise,
    conv_streamed,
    conv_tiled,
)
from hal_cuda.entries.geometry import widened_conv

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer every way that takes this problem as it is."""
    problem = widened_conv(problem, 2)
    yield conv_plain.entry(context, problem)
    if conv_plain.is_only_choice(problem):
        return
    if problem.direction is Direction.FORWARD and len(problem.stride) == 2:
        yield from conv_depthwise.entries(context, problem)
        yield from conv_dots.entries(context, problem)
        yield from conv_few_channels.entries(context, problem)
        yield from conv_streamed.entries(context, problem)
        yield from conv_tiled.entries(context, problem)
    yield from conv_cudnn.entries(context, problem)
    yield from conv_pointwise.entries(context, problem)
