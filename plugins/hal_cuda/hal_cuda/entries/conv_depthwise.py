"""Depthwise convolution."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, ceil_div, pad_up
from hal_cuda.entries.elementwise import weight_packing
from hal_cuda.entries.geometry import window_settings
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, allows_vectors, divisor, vector_width
from hal_cuda.entries.products import Conv, channel_factors

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_FEW_BLOCKS = 3  # for each multiprocessor
_MOST_TAPS, _MOST_HALF_TAPS = 49, 81
_MOST_BYTES = 4  # Each takes a whole register once its zero point is taken off.
_WIDEST_WINDOW = 16
_THREADS_TO_FILL = 256  # for each multiprocessor
_TAPS_THEN_CHANNELS = (2, 3, 1, 0)
# Rows, columns and most channels that a thread takes.
_TALL_TILE = (7, 2, 4)
_WIDE_TILES = [(2, 7, 2), (2, 4, 2)]
_SMALL_TILES = [(2, 2, 8), (2, 2, 4), (1, 2, 4)]
_CHANNELS_FIRST_TILES = [(7, 1, 1), (4, 1, 1), (1, 1, 1)]


def entries(context: CudaContext, problem: Conv) -> Iterator[Entry]:
    """Offer several tiles. The default is the first that still fills the GPU."""
    if not _fits(problem):
        return
    packing = weight_packing(context, problem.w, _TAPS_THEN_CHANNELS, problem.flip)
    kernels = {}
    for tile in _tiles(problem):
        kernel = depthwise_kernel(context, problem, *tile)
        kernels["depthwise_{ROWS}x{COLUMNS}x{VECTOR}".format(**kernel.settings)] = kernel
    enough = context.multiprocessors * _THREADS_TO_FILL // _THREADS
    smallest = max(kernels, key=lambda name: kernels[name].blocks)
    best = next((name for name, k in kernels.items() if k.blocks >= enough), smallest)
    for name, kernel in kernels.items():
        rank = 70 if name == best else 30
        yield Entry(name=name, rank=rank, packing=packing, build=partial(kernel.build, context))


def _tiles(problem: Conv) -> list[tuple[int, int, int]]:
    """Return those that waste little, best first where there is work enough."""
    x, (height, width) = problem.x, problem.y.shape[2:]
    if x.strides[1] != 1:
        tiles = _CHANNELS_FIRST_TILES
    elif math.prod(problem.w.shape[2:]) > 9:
        tiles = _WIDE_TILES * (x.dtype.itemsize == 2) + _SMALL_TILES
    elif max(problem.stride) > 1 or x.dtype.itemsize == 1:  # A tall tile needs too many registers.
        tiles = [*_SMALL_TILES, _TALL_TILE]
    else:
        tiles = [_TALL_TILE, *_SMALL_TILES]

    def wastes(size: int, tile: int) -> bool:
        return 2 < tile < size and pad_up(size, tile) > 1.25 * size

    return [tile for tile in tiles if not (wastes(height, tile[0]) or wastes(width, tile[1]))]


def depthwise_kernel(
    context: CudaContext, problem: Conv, rows: int, columns: int, most: int
) -> Kernel:
    """Describe a launch of conv_depthwise.cu."""
    x, y = problem.x, problem.y
    batch, channels, height, width = y.shape
    # All the weights stay in registers.
    most = min(most, _MOST_BYTES if x.dtype.itemsize == 1 else WIDEST_ACCESS // x.dtype.itemsize)
    if math.prod(problem.w.shape[2:]) > 9:
        most = min(most, 1 if x.dtype.itemsize == 8 else 2)
    multiplier = channels // x.shape[1]
    vector = vector_width((y, problem.residual), 1, most if x.strides[1] == 1 else 1)
    vector = vector_width(channel_factors(problem), 0, vector)
    while (vector % multiplier and multiplier % vector) or not allows_vectors(
        x, 1, ceil_div(vector, multiplier)
    ):
        vector //= 2
    rows, columns = min(rows, height), min(columns, width)
    counts = (channels // vector, ceil_div(width, columns), ceil_div(height, rows))
    tiles = batch * math.prod(counts)
    blocks = ceil_div(tiles, _THREADS)
    return Kernel(
        file="conv_depthwise",
        settings={
            **window_settings(problem),
            "CHANNELS_LAST": x.strides[1] == 1,
            "ROWS": rows,
            "COLUMNS": columns,
            "VECTOR": vector,
            "MULTIPLIER": multiplier,
            # With registers to spare, the compiler starts all of a thread's loads at once.
            "RESIDENT": _FEW_BLOCKS if blocks <= _FEW_BLOCKS * context.multiprocessors else 0,
        },
        sizes={
            "tiles": tiles,
            "counts": [divisor(count) for count in counts],
            "channels": channels,
            "x_shape": x.shape[2:],
            "y_shape": y.shape[2:],
            "before": [before for before, _ in problem.padding],
            "strides": [x.strides, (problem.residual or y).strides, y.strides],
            "is_urgent": False,
        },
        operands=problem.operands,
        blocks=blocks,
        threads=_THREADS,
    )


def _fits(problem: Conv) -> bool:
    taps = problem.w.shape[2:]
    reaches = [(size - 1) * gap + 1 for size, gap in zip(taps, problem.dilation, strict=True)]
    return (
        1 < problem.groups == problem.x.shape[1]
        and math.prod(taps) <= (_MOST_HALF_TAPS if problem.x.dtype.itemsize == 2 else _MOST_TAPS)
        and max(reaches) <= _WIDEST_WINDOW
        and max(problem.stride) <= 2
    )
