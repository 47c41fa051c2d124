"""The convolution of last resort, which is also the best for a vast window."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hal_core.contract import LAST_RESORT, ConvProblem, Direction, Entry, ceil_div
from hal_cuda.entries.elementwise import flipped
from hal_cuda.entries.geometry import widened_conv
from hal_cuda.entries.kernel import Kernel, divisors, epilogue_settings
from hal_cuda.entries.vendor import FIRST_CHOICE

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_BLOCK_FOR_ONE_SUM = 1024
_LONGEST_FLOAT32_SUM = 1 << 22


def has_vast_window(problem: ConvProblem) -> bool:
    """Say whether a few outputs each sum very many terms, which leaves tiled kernels idle."""
    taps, places = (math.prod(spec.shape[2:]) for spec in (problem.w, problem.y))
    return taps >= 4096 and taps >= 64 * places and problem.y.size <= 1024


def is_only_choice(problem: ConvProblem) -> bool:
    """Say whether other kernels would run for hours, or round too much of a sum away."""
    return has_vast_window(problem) and math.prod(problem.w.shape[1:]) > _LONGEST_FLOAT32_SUM


def entry(context: CudaContext, problem: ConvProblem) -> Entry:
    """Offer plain loops, which take any problem and need no workspace."""
    rank = FIRST_CHOICE + 40 if has_vast_window(problem) else LAST_RESORT
    return Entry(name="plain", rank=rank, build=lambda: plain_kernel(problem).build(context))


def plain_kernel(problem: ConvProblem) -> Kernel:
    """Describe a launch of conv_plain.cu."""
    problem = widened_conv(problem, 3)
    x, w, y, residual = problem.x, problem.w, problem.y, problem.residual
    vast = has_vast_window(problem)
    shared = vast and problem.direction is Direction.FORWARD
    threads = _BLOCK_FOR_ONE_SUM if shared else _THREADS
    outputs, threads_each = {
        Direction.FORWARD: (y.size, threads if shared else 1),
        Direction.BACKWARD_DATA: (x.size, 1),
        Direction.BACKWARD_WEIGHTS: (w.size, 32),
    }[problem.direction]
    w_start, w_strides = flipped(w) if problem.flip else (0, w.strides)
    return Kernel(
        file="conv_plain",
        function=str(problem.direction),
        settings={
            **epilogue_settings(y, problem.bias, residual is not None, problem.activation),
            "DIRECTION": problem.direction.name,
            "VAST": vast,
        },
        sizes={
            "outputs": outputs,
            "places": y.size // y.shape[1],
            "counts": divisors((x.shape[1], y.shape[1], w.shape[1], y.shape[1] // problem.groups)),
            "shapes": [divisors(spec.shape[2:]) for spec in (x, w, y)],
            "strides": [x.strides, w_strides, y.strides, (residual or y).strides],
            "w_start": w_start,
            "stride": divisors(problem.stride),
            "dilation": problem.dilation,
            "before": [before for before, _ in problem.padding],
        },
        operands=problem.operands,
        blocks=ceil_div(outputs * threads_each, threads),
        threads=threads,
    )
