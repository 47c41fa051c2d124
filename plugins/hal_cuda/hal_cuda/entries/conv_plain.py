"""The convolution of last resort."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal_core.contract import LAST_RESORT, ConvProblem, Direction, Entry, ceil_div
from hal_cuda.entries.elementwise import flipped
from hal_cuda.entries.geometry import widened_conv
from hal_cuda.entries.kernel import Kernel, divisors, epilogue_settings

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256


def entry(context: CudaContext, problem: ConvProblem) -> Entry:
    """Offer plain loops, which take any problem and need no workspace."""
    return Entry(name="plain", rank=LAST_RESORT, build=lambda: plain_kernel(problem).build(context))


def plain_kernel(problem: ConvProblem) -> Kernel:
    """Describe a launch of conv_plain.cu."""
    problem = widened_conv(problem, 3)
    x, w, y, residual = problem.x, problem.w, problem.y, problem.residual
    outputs, threads_each = {
        Direction.FORWARD: (y.size, 1),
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
        blocks=ceil_div(outputs * threads_each, _THREADS),
        threads=_THREADS,
    )
