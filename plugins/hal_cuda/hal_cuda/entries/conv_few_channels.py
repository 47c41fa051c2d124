"""Convolution of images with at most four channels, in half precision or 8-bit integers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, Packing, ceil_div, pad_up
from hal_cuda.entries.conv_tiled import suits_fragments
from hal_cuda.entries.elementwise import flipped
from hal_cuda.entries.geometry import result_steps, window_settings
from hal_cuda.entries.kernel import Kernel, divisors
from hal_cuda.entries.products import Conv, with_filter_sums

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_WARPS = _THREADS // 32
_TILE_COLUMNS = 16
_MOST_TAPS = 128
_MOST_PATCH_PIXELS = 4096
_STEP_BYTES = 1024  # the weights of one product for a group of 32 filters


def entries(context: CudaContext, problem: Conv) -> Iterator[Entry]:
    """Offer the heights of tile whose patch of x fits in shared memory."""
    taps = math.prod(problem.w.shape[2:])
    if problem.x.shape[1] > 4 or taps > _MOST_TAPS or problem.x.dtype.itemsize > 2:
        return
    if not suits_fragments(context, problem):
        return
    heights = [rows for rows in (2, 1) if _patch_pixels(problem, rows) <= _MOST_PATCH_PIXELS]
    kernels = {rows: few_channels_kernel(problem, rows) for rows in heights}
    for rows, kernel in kernels.items():
        packer = replace(kernel, function="pack", blocks=_groups(problem))
        packing = Packing(
            nbytes=_packed_bytes(problem),
            build=partial(packer.build, context, pointers=2),
            key=f"fragments, flip {problem.flip}",
        )
        yield Entry(
            name=f"few_channels_{rows}",
            rank=70 if rows == heights[0] else 30,
            build=partial(kernel.build, context),
            packing=with_filter_sums(context, problem, packing),
        )


def few_channels_kernel(problem: Conv, rows: int) -> Kernel:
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
            "steps": result_steps(problem),
            "x_shape": x.shape[2:],
            "y_shape": y.shape[2:],
            "before": [before for before, _ in problem.padding],
            "strides": [x.strides, w_strides],
            "weights": _packed_bytes(problem) // w.dtype.itemsize,
            "w_start": w_start,
        },
        operands=problem.operands,
        blocks=batch * math.prod(counts),
        threads=_THREADS,
    )


def _packed_bytes(problem: Conv) -> int:
    steps = ceil_div(math.prod(problem.w.shape[2:]) * problem.w.dtype.itemsize, 8)
    return _groups(problem) * steps * _STEP_BYTES


def _groups(problem: Conv) -> int:
    return pad_up(ceil_div(problem.y.shape[1], 32), _groups_a_block(problem))


def _groups_a_block(problem: Conv) -> int:
    return 2 if problem.y.shape[1] > 32 else 1


def _patch_pixels(problem: Conv, rows: int) -> int:
    axes = ((rows * _WARPS, _TILE_COLUMNS), problem.stride, problem.w.shape[2:], problem.dilation)
    return math.prod(
        (outputs - 1) * step + (taps - 1) * gap + 1
        for outputs, step, taps, gap in zip(*axes, strict=True)
    )
