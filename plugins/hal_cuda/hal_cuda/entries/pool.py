"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, PoolKind, PoolProblem, ceil_div
from hal_cuda.entries.geometry import pixel_walk, spatial, widened
from hal_cuda.entries.kernel import Kernel, divisors, power_of_two

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_MOST_UNROLLED_TAPS = 9
_TAPS_A_TURN = 8  # BATCH in pool.cu
_THREADS_TO_FILL = 1024  # for each multiprocessor


def entries(context: CudaContext, problem: PoolProblem) -> Iterator[Entry]:
    """Offer the one kernel, which takes any strides."""
    yield Entry(name="pool", rank=50, build=partial(pool_kernel(context, problem).build, context))


def pool_kernel(context: CudaContext, problem: PoolProblem) -> Kernel:
    """Describe a launch of pool.cu."""
    x, y = widened(problem.x, 3), widened(problem.y, 3)
    window = spatial(problem.window, 3, 1)
    padding = spatial(problem.padding, 3, (0, 0))
    taps = math.prod(window)
    overlaps = taps > math.prod(problem.stride) and math.prod(y.shape[2:]) > 1
    vector, pixels = pixel_walk(x, y, shares_inputs=overlaps)
    outputs = y.size // vector
    unrolled = taps <= _MOST_UNROLLED_TAPS
    # Lanes share a large window to fill the GPU, or so that neighbours read neighbours.
    wanted = context.multiprocessors * _THREADS_TO_FILL // outputs
    if x.strides[1] != 1 and (problem.stride[-1] >= _TAPS_A_TURN or y.shape[-1] == 1):
        wanted = 32
    lanes = 1 if unrolled else power_of_two(min(wanted, ceil_div(taps, _TAPS_A_TURN), 32))
    return Kernel(
        file="pool",
        settings={
            "T": x.dtype.name,
            "AVERAGE": problem.kind is PoolKind.AVERAGE,
            "COUNT_PADDING": problem.count_padding,
            "AXES": max(len(problem.window), 2),
            "VECTOR": vector,
            "LANES": lanes,
            "UNROLLED": unrolled,
            **{f"WINDOW_{axis}": size if unrolled else 1 for axis, size in enumerate(window)},
        },
        sizes={
            "outputs": outputs,
            "pixels": pixels,
            "x_shape": x.shape[2:],
            "x": x.strides,
            "y": y.strides,
            "window": divisors(window),
            "stride": spatial(problem.stride, 3, 1),
            "dilation": spatial(problem.dilation, 3, 1),
            "before": [before for before, _ in padding],
            "after": [after for _, after in padding],
        },
        operands=problem.operands,
        blocks=ceil_div(outputs * lanes, _THREADS),
        threads=_THREADS,
    )
