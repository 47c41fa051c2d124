"""The shapes of conv_tiled.cu's blocks that suit a problem, best guess first."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hal_core.contract import Activation, ceil_div
from hal_cuda import libraries
from hal_cuda.entries.products import Conv, has_zero_point

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

ROW_BYTES = 128
"""Of one slice of the depth."""
_MOST_FLOAT32_TILINGS = 6
_MIXED_SIGNS_SINCE = (12, 4)


class Tiling(NamedTuple):
    """How a block is shaped; see conv_tiled.cu."""

    rows: int
    columns: int
    threads: int
    stages: int
    split: int = 1
    warp_groups: bool = False
    overlaps: bool = False

    def __str__(self) -> str:
        split = f"_split{self.split}" if self.split > 1 else ""
        return f"tiled_{self.rows}x{self.columns}x{self.stages}{split}"


# The microseconds that one multiprocessor of an H200 takes for a slice. Only the ratios matter.
_FLOAT32_SLICE_TIMES = {
    Tiling(64, 64, 128, 3): 1.0,
    Tiling(64, 32, 128, 4): 0.74,
    Tiling(128, 32, 128, 3): 1.02,
    Tiling(128, 64, 128, 3): 1.97,
}
_SLICES_TO_JOIN = {1: 0.0, 2: 0.7, 4: 1.5, 8: 1.5}
"""What a split costs each block."""
_OVERLAPPING = {
    Tiling(64, 64, 128, 6): 2,
    Tiling(128, 128, 256, 5): 1,
    Tiling(128, 256, 256, 4): math.inf,  # It reads so little that it may win in any number.
}
"""With the most blocks for each multiprocessor."""


def tilings(context: CudaContext, problem: Conv) -> list[Tiling]:
    """Return those that are worth timing."""
    if problem.x.dtype.itemsize == 4:
        return _float32_tilings(context, problem)
    found = (_small_tilings if is_small(context, problem) else _large_tilings)(context, problem)
    warp_groups = _has_warp_groups(context, problem)
    pixels, filters, _ = product_shape(problem)
    has_few_blocks = pixels * filters <= 2 * 128 * 128 * context.multiprocessors
    if warp_groups and has_few_blocks and slices_of(problem) > 2:
        found = _overlapping_tilings(context, problem) + found
        found.sort(key=partial(_time, context, pixels, filters, slices_of(problem)))
    elif warp_groups:
        found += _overlapping_tilings(context, problem)
    return [tiling._replace(warp_groups=warp_groups) for tiling in dict.fromkeys(found)]


def _time(context: CudaContext, pixels: int, filters: int, slices: int, tiling: Tiling) -> float:
    """Guess the microseconds of an H100, where blocks are so few that each one counts."""
    rows, columns, split = tiling.rows, tiling.columns, tiling.split
    blocks = ceil_div(pixels, rows) * ceil_div(filters, columns) * split
    turns, slices = ceil_div(blocks, context.multiprocessors), ceil_div(slices, split)
    loading, storing = turns * slices * (rows + columns) / 750, turns * rows * columns / 13000
    joining = 0.85 + storing if split > 1 else 0
    return 0.09 * slices + loading + storing + joining


def _overlapping_tilings(context: CudaContext, problem: Conv) -> list[Tiling]:
    """A deep ring leaves room for few blocks, so it suits long sums, all running at once."""
    pixels, filters, _ = product_shape(problem)
    found = []
    for tiling, most in _OVERLAPPING.items():
        tiles = ceil_div(pixels, tiling.rows) * ceil_div(filters, tiling.columns)
        fits = 0.3 < tiles / context.multiprocessors <= most and tiling.columns < filters + 64
        if fits and slices_of(problem) > tiling.stages:
            found.append(tiling._replace(overlaps=True))
    return found


def _has_warp_groups(context: CudaContext, problem: Conv) -> bool:
    """Only single warps add up the windows, which w's zero point calls for."""
    if context.capability != (9, 0) or has_zero_point(problem, "w"):
        return False
    return problem.x.dtype == problem.w.dtype or _nvrtc_release() >= _MIXED_SIGNS_SINCE


def _nvrtc_release() -> tuple[int, ...]:
    return tuple(map(int, libraries.nvrtc_version().split(".")))


def is_small(context: CudaContext, problem: Conv) -> bool:
    """Say whether it has too few outputs to fill the GPU."""
    pixels, filters, _ = product_shape(problem)
    return ceil_div(pixels, 64) * ceil_div(filters, 32) <= 2 * context.multiprocessors


def _float32_tilings(context: CudaContext, problem: Conv) -> list[Tiling]:
    """Arithmetic is the limit, so the time follows from the busiest multiprocessor's share."""
    pixels, filters, _ = product_shape(problem)
    slices, times = slices_of(problem), {}
    for tiling, slice_time in _FLOAT32_SLICE_TIMES.items():
        tiles = ceil_div(pixels, tiling.rows) * ceil_div(filters, tiling.columns)
        for split, joining in _SLICES_TO_JOIN.items():
            if split == 1 or (context.has_clusters and split <= slices):
                turns = max(tiles * split / context.multiprocessors + 0.5, 1.25)
                each = (ceil_div(slices, split) + joining) * slice_time
                times[tiling._replace(split=split)] = turns * each
    return sorted(times, key=times.__getitem__)[:_MOST_FLOAT32_TILINGS]


def _small_tilings(context: CudaContext, problem: Conv) -> list[Tiling]:
    """With too few outputs to fill the GPU, a long depth is split."""
    pixels, filters, _ = product_shape(problem)
    units, slices = context.multiprocessors, slices_of(problem)
    widths = [32, 64] if filters > 32 else [32]
    tiles = {width: ceil_div(pixels, 64) * ceil_div(filters, width) for width in widths}
    # Wide tiles read less, so they come first once there are enough of them.
    whole = [Tiling(64, width, 128, 4) for width in sorted(widths, reverse=tiles[32] > units)]
    split = []
    if context.has_clusters and slices >= 6:
        for width in sorted(widths, reverse=tiles[32] > units * 0.6 and slices >= 32):
            counts = [count for count in (8, 4, 2) if tiles[width] * count <= 2 * units]
            split += [Tiling(64, width, 128, 6, count) for count in counts[:2]]
    return split + whole if slices >= 16 or tiles[32] <= units // 4 else whole + split


def _large_tilings(context: CudaContext, problem: Conv) -> list[Tiling]:
    """Prefer the widest tile that wastes few columns, as long as there are enough blocks."""
    pixels, filters, depth = product_shape(problem)
    units = context.multiprocessors
    by_width = {
        128: [Tiling(64, 128, 128, 3), Tiling(128, 128, 256, 3)],
        96: [Tiling(128, 96, 256, 3), Tiling(64, 96, 128, 3)],
        64: [Tiling(128, 64, 128, 3), Tiling(64, 64, 128, 4)],
        32: [Tiling(128, 32, 128, 3), Tiling(256, 32, 256, 3)],
    }
    # Taller tiles read less, so they come first once there are enough of them.
    is_busy = depth > 128 or problem.activation not in (None, Activation.RELU, Activation.RELU6)
    if pixels * filters >= 128 * 128 * 2.5 * units and is_busy:
        by_width[128].reverse()
    if ceil_div(pixels, 128) * ceil_div(filters, 96) < 2 * units:
        by_width[96].reverse()
    if pixels >= 256 * 16 * units:
        by_width[32].reverse()
    # Each further column tile reads x again, which costs about as much as 32 wasted columns.
    widths = sorted(by_width, key=lambda width: ceil_div(filters, width) * (width + 32))
    found = [tiling for width in widths[:3] if width < filters + 64 for tiling in by_width[width]]
    if filters > 32 and ceil_div(pixels, 64) * ceil_div(filters, 64) <= 2.5 * units:
        found.insert(0, Tiling(64, 64, 128, 4))
    return found


def product_shape(problem: Conv) -> tuple[int, int, int]:
    """Return the rows, columns and depth of the convolution as a matrix product."""
    filters = problem.y.shape[1]
    return problem.y.size // filters, filters, math.prod(problem.w.shape[1:])


def slices_of(problem: Conv) -> int:
    """Return the number of buffers that the depth fills."""
    return ceil_div(product_shape(problem)[2] * problem.x.dtype.itemsize, ROW_BYTES)
