"""Depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import ConvProblem, Entry, ceil_div, pad_up
from hal_cuda.entries.elementwise import weight_packing
from hal_cuda.entries.geometry import window_settings
from hal_cuda.entries.kernel import (
    WIDEST_ACCESS,
    Kernel,
    allows_vectors,
    divisor,
    vector_width,
)

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_MOST_TAPS = 49
_WIDEST_WINDOW = 16
_THREADS_TO_FILL = 256  # for each multiprocessor
_TAPS_THEN_CHANNELS = (2, 3, 1, 0)
# Rows, columns and most channels that a thread takes, best first where there is work enough.
_TILES = ((7, 2, 4), (2, 2, 8), (2, 2, 4), (1, 2, 4))
_CHANNELS_FIRST_TILES = ((7, 1, 1), (4, 1, 1), (1, 1, 1))


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer several tiles. The default is the first that still fills the GPU."""
    if not _fits(problem):
        return
    packing = weight_packing(context, problem.w, _TAPS_THEN_CHANNELS, problem.flip)
    height = problem.y.shape[2]
    kernels = {}
    for tile in _TILES if problem.x.strides[1] == 1 else _CHANNELS_FIRST_TILES:
        rows, columns, _ = tile
        slow_to_compile = rows * columns > 8 and math.prod(problem.w.shape[2:]) > 9
        if slow_to_compile or (2 < rows < height and pad_up(height, rows) > 1.25 * height):
            continue
        kernel = depthwise_kernel(problem, *tile)
        kernels["depthwise_{ROWS}x{COLUMNS}x{VECTOR}".format(**kernel.settings)] = kernel
    enough = context.multiprocessors * _THREADS_TO_FILL // _THREADS
    best = next((name for name, k in kernels.items() if k.blocks >= enough), list(kernels)[-1])
    for name, kernel in kernels.items():
        rank = 70 if name == best else 30
        yield Entry(name=name, rank=rank, packing=packing, build=partial(kernel.build, context))


def depthwise_kernel(problem: ConvProblem, rows: int, columns: int, most: int) -> Kernel:
    """Describe a launch of conv_depthwise.cu."""
    x, y = problem.x, problem.y
    batch, channels, height, width = y.shape
    # All the weights stay in registers.
    most = min(most, WIDEST_ACCESS // x.dtype.itemsize)
    if math.prod(problem.w.shape[2:]) > 9:
        most = min(most, 1 if x.dtype.itemsize == 8 else 2)
    vector = vector_width((x, y, problem.residual), 1, most)
    while not allows_vectors(problem.bias, 0, vector):
        vector //= 2
    rows, columns = min(rows, height), min(columns, width)
    counts = (channels // vector, ceil_div(width, columns), ceil_div(height, rows))
    tiles = batch * math.prod(counts)
    return Kernel(
        file="conv_depthwise",
        settings={
            **window_settings(problem),
            "CHANNELS_LAST": x.strides[1] == 1,
            "ROWS": rows,
            "COLUMNS": columns,
            "VECTOR": vector,
        },
        sizes={
            "tiles": tiles,
            "counts": [divisor(count) for count in counts],
            "channels": channels,
            "x_shape": x.shape[2:],
            "y_shape": y.shape[2:],
            "before": [before for before, _ in problem.padding],
            "strides": [x.strides, (problem.residual or y).strides, y.strides],
        },
        operands=problem.operands,
        blocks=ceil_div(tiles, _THREADS),
        threads=_THREADS,
    )


def _fits(problem: ConvProblem) -> bool:
    taps = problem.w.shape[2:]
    reaches = [(size - 1) * gap + 1 for size, gap in zip(taps, problem.dilation, strict=True)]
    return (
        1 < problem.groups == problem.x.shape[1] == problem.y.shape[1]
        and math.prod(taps) <= _MOST_TAPS
        and max(reaches) <= _WIDEST_WINDOW
        and max(problem.stride) <= 2
    )
