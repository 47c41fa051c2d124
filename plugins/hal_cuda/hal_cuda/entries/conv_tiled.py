"""Half-precision convolution of channels-last images on tensor cores, with any epilogue fused."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hal_core.contract import ConvProblem, Entry, TensorSpec, ceil_div, channels_last_order
from hal_cuda.entries.elementwise import weight_packing
from hal_cuda.entries.geometry import is_pointwise
from hal_cuda.entries.kernel import (
    NARROW_LIMIT,
    WIDEST_ACCESS,
    Kernel,
    allows_vectors,
    divisors,
    epilogue_settings,
)
from hal_cuda.entries.vendor import FIRST_CHOICE, UNFUSED

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_SLICE = 64
_ROW_BYTES = 128
_VECTOR = 8
_ALTERNATIVE = 25
_REGISTERS = 65536
_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    """How a block is shaped; see conv_tiled.cu."""

    rows: int
    columns: int
    threads: int
    stages: int
    split: int = 1
    warp_groups: bool = False

    def __str__(self) -> str:
        split = f"_split{self.split}" if self.split > 1 else ""
        return f"tiled_{self.rows}x{self.columns}x{self.stages}{split}"


def entries(context: CudaContext, problem: ConvProblem) -> Iterator[Entry]:
    """Offer the tilings that suit this shape, best guess first."""
    x, w = problem.x, problem.w
    if not (suits_tensor_cores(context, problem) and _is_vectorised(x)):
        return
    geometry = (*x.shape[2:], *problem.stride, *problem.dilation, *sum(problem.padding, ()))
    if max(geometry) * max(w.shape[2:]) >= NARROW_LIMIT // 2:  # coordinates are always 32-bit
        return
    ready = w.is_channels_last and w.alignment >= WIDEST_ACCESS and not problem.flip
    packing = None if ready else weight_packing(context, w, channels_last_order(4), problem.flip)
    pixels, filters, depth = _product_shape(problem)
    small = ceil_div(pixels, 64) * ceil_div(filters, 32) <= 2 * context.multiprocessors
    tilings = (_small_tilings if small else _large_tilings)(context, problem)
    # cuDNN's fused kernels are ahead where the arithmetic, and not memory or latency, is the limit.
    ahead = context.capability == (9, 0) and (small or depth < 768)
    rank = FIRST_CHOICE + 10 if ahead else UNFUSED + 1
    for tiling in dict.fromkeys(tilings):
        kernel = tiled_kernel(problem, tiling._replace(warp_groups=context.capability == (9, 0)))
        if kernel.shared_bytes <= context.max_shared_bytes:
            build = partial(kernel.build, context)
            yield Entry(name=str(tiling), rank=rank, packing=packing, build=build)
            rank = _ALTERNATIVE


def suits_tensor_cores(context: CudaContext, problem: ConvProblem) -> bool:
    """Say whether the types, the output and the epilogue are what fragments.cuh takes."""
    return (
        context.capability >= (8, 0)
        and problem.y.dtype.itemsize == 2
        and problem.groups == 1
        and _is_vectorised(problem.y)
        and (problem.residual is None or _is_vectorised(problem.residual))
        and allows_vectors(problem.bias, 0, _VECTOR)
    )


def tiled_kernel(problem: ConvProblem, tiling: Tiling) -> Kernel:
    """Describe a launch of conv_tiled.cu."""
    x, w, y = problem.x, problem.w, problem.y
    pixels, filters, depth = _product_shape(problem)
    slices = ceil_div(ceil_div(depth, _SLICE), tiling.split)
    ring_bytes = min(tiling.stages, slices) * (tiling.rows + tiling.columns) * _ROW_BYTES
    inbox_bytes = tiling.rows * tiling.columns * 4 if tiling.split > 1 else 0
    column_tiles = ceil_div(filters, tiling.columns)
    warps = tiling.threads // 32
    narrow = tiling.warp_groups or tiling.columns % 64 or tiling.rows >= 32 * warps
    # Asking for as many resident blocks as the sums, the residual and the addresses leave room
    # for keeps the compiler from spending registers that would halve their number.
    sums = tiling.rows * tiling.columns // tiling.threads
    addresses = 32 if is_pointwise(problem) else 56
    registers = sums + (sums // 2 if problem.residual else 0) + addresses
    resident = min(
        _REGISTERS // (registers * tiling.threads), _SHARED_BYTES // (ring_bytes + inbox_bytes)
    )
    return Kernel(
        file="conv_tiled",
        settings={
            **epilogue_settings(y, problem.bias, problem.residual is not None, problem.activation),
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "STAGES": tiling.stages,
            "SPLIT": tiling.split,
            "WARP_GROUPS": tiling.warp_groups,
            "WARPS_ACROSS": 1 if narrow else 2,
            "RESIDENT": max(1, resident if resident < 4 else resident // 2 * 2),
            "STEPS": min(ceil_div(depth, 16), 4),
            "POINTWISE": is_pointwise(problem),
        },
        sizes={
            "product": (pixels, filters, depth),
            "slices": slices,
            "ring_bytes": ring_bytes,
            "counts": divisors((column_tiles, y.shape[3], y.shape[2], x.shape[1], w.shape[3])),
            "x_shape": x.shape[2:],
            "stride": problem.stride,
            "dilation": problem.dilation,
            "before": [before for before, _ in problem.padding],
        },
        operands=problem.operands,
        blocks=ceil_div(pixels, tiling.rows) * column_tiles * tiling.split,
        threads=tiling.threads,
        shared_bytes=ring_bytes + inbox_bytes,
        cluster=tiling.split,
    )


def _small_tilings(context: CudaContext, problem: ConvProblem) -> list[Tiling]:
    """With too few outputs to fill the GPU, a long depth is split."""
    pixels, filters, depth = _product_shape(problem)
    units, slices = context.multiprocessors, ceil_div(depth, _SLICE)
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


def _large_tilings(context: CudaContext, problem: ConvProblem) -> list[Tiling]:
    """Prefer the widest tile that wastes few columns, as long as there are enough blocks."""
    pixels, filters, depth = _product_shape(problem)
    units = context.multiprocessors
    by_width = {
        128: [Tiling(64, 128, 128, 3), Tiling(128, 128, 256, 3)],
        96: [Tiling(128, 96, 256, 3), Tiling(64, 96, 128, 3)],
        64: [Tiling(128, 64, 128, 3), Tiling(64, 64, 128, 4)],
        32: [Tiling(128, 32, 128, 3), Tiling(256, 32, 256, 3)],
    }
    # Taller tiles read less, so they come first once there are enough of them.
    if pixels * filters >= 128 * 128 * 2.5 * units and depth >= 256 and problem.residual is None:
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


def _product_shape(problem: ConvProblem) -> tuple[int, int, int]:
    filters = problem.y.shape[1]
    return problem.y.size // filters, filters, math.prod(problem.w.shape[1:])


def _is_vectorised(spec: TensorSpec) -> bool:
    return spec.is_channels_last and allows_vectors(spec, 1, _VECTOR)
