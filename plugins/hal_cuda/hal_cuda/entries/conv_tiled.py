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

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_SLICE = 64
_ROW_BYTES = 128
_VECTOR = 8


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
    if max(*x.shape[2:], *problem.stride, *problem.dilation, *sum(problem.padding, ())) >= (
        NARROW_LIMIT // 4
    ):
        return
    ready = w.is_channels_last and w.alignment >= WIDEST_ACCESS and not problem.flip
    packing = None if ready else weight_packing(context, w, channels_last_order(4), problem.flip)
    for place, tiling in enumerate(_tilings(context, problem)):
        kernel = tiled_kernel(problem, tiling)
        if kernel.shared_bytes <= context.max_shared_bytes:
            build = partial(kernel.build, context)
            yield Entry(name=str(tiling), rank=30 - place, packing=packing, build=build)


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
    narrow = tiling.warp_groups or tiling.columns == 32 or tiling.rows >= 32 * warps
    sums_each = tiling.rows * tiling.columns // tiling.threads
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
            "RESIDENT": 2 if sums_each * tiling.threads <= 128 * 128 else 1,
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


def _tilings(context: CudaContext, problem: ConvProblem) -> list[Tiling]:
    groups = context.capability == (9, 0)
    found = [Tiling(128, 128, 256, 3, 1, groups), Tiling(128, 64, 128, 3, 1, groups)]
    found += [Tiling(64, 32, 128, 4, 1, False), Tiling(64, 64, 128, 4, 1, False)]
    if context.has_clusters:
        found += [Tiling(64, 64, 128, 4, 2, groups), Tiling(64, 32, 128, 4, 8, groups)]
    return found


def _product_shape(problem: ConvProblem) -> tuple[int, int, int]:
    filters = problem.y.shape[1]
    return problem.y.size // filters, filters, math.prod(problem.w.shape[1:])


def _is_vectorised(spec: TensorSpec) -> bool:
    return spec.is_channels_last and allows_vectors(spec, 1, _VECTOR)
