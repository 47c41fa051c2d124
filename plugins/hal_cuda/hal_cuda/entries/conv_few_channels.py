"""Half-precision convolution of images with at most four channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import ConvProblem, Entry, Packing, ceil_div, pad_up
from hal_cuda.entries.conv_tiled import suits_fragments
from hal_cuda.entries.elementwise import flipped
from hal_cuda.entries.geometry import window_settings
from hal_cuda.entries.kernel import Kernel, divisors

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_WARPS = _THREADS // 32
_TILE_COLUMNS = 16
_MOST_TAPS = 128
_MOST_PATCH_PIXELS = 4096
_STEP_BYTES = 1024  # the weights of four taps for a group of 32 filters


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer the heights of tile whose patch of x fits in shared memory."""
    taps = math.prod(problem.w.shape[2:])
    if problem.x.shape[1] > 4 or taps > _MOST_TAPS or problem.x.dtype.itemsize != 2:
        return
    if not suits_fragments(context, problem):
        return
    heights = [rows for rows in (2, 1) if _patch_pixels(problem, rows) <= _MOST_PATCH_PIXELS]
    kernels = {rows: few_channels_kernel(problem, rows) for rows in heights}
    groups = pad_up(ceil_div(problem.y.shape[1], 32), _groups_a_block(problem))
    for rows, kernel in kernels.items():
        packer = replace(kernel, function="pack", blocks=groups)
        yield Entry(
            name=f"few_channels_{rows}",
            rank=70 if rows == heights[0] else 30,
            build=partial(kernel.build, context),
            packing=Packing(
                nbytes=groups * ceil_div(taps, 4) * _STEP_BYTES,
                build=partial(packer.build, context, pointers=2),
                key=f"fragments, flip {problem.flip}",
            ),
        )


def few_channels_kernel(problem: ConvProblem, rows: int) -> Kernel:
    """Describe a launch of conv_few_channels.cu in which a warp makes `rows` rows."""
    x, w, y = problem.x, problem.w, problem.y
    batch, filters, height, width = y.shape
    groups = _groups_a_block(problem)
    counts = (
        ceil_div(filters, 32 * groups),
        ceil_div(width, _TILE_COLUMNS),
        ceil_div(height, rows * _WARPS),
    )
    w_start, w_strides = flipped(w) if problem.flip else (0, w.strides)
    return Kernel(
        file="conv_few_channels",
        settings={
            **window_settings(problem),
            "CHANNELS": x.shape[1],
            "ROWS": rows,
            "GROUPS": groups,
        },
        sizes={
            "counts": divisors(counts),
            "channels": x.shape[1],
            "filters": filters,
            "x_shape": x.shape[2:],
            "y_shape": y.shape[2:],
            "before": [before for before, _ in problem.padding],
            "strides": [x.strides, w_strides],
            "w_start": w_start,
        },
        operands=problem.operands,
        blocks=batch * math.prod(counts),
        threads=_THREADS,
    )


def _groups_a_block(problem: ConvProblem) -> int:
    return 2 if problem.y.shape[1] > 32 else 1


def _patch_pixels(problem: ConvProblem, rows: int) -> int:
    axes = ((rows * _WARPS, _TILE_COLUMNS), problem.stride, problem.w.shape[2:], problem.dilation)
    return math.prod(
        (outputs - 1) * step + (taps - 1) * gap + 1
        for outputs, step, taps, gap in zip(*axes, strict=True)
    )
