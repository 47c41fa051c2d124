"""Convolution of channels-last images, in 8 to 32 bits, with any epilogue fused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hal_core.contract import Entry, Packing, Run, TensorSpec, ceil_div, channels_last_order, pad_up
from hal_cuda.entries.elementwise import weight_packing
from hal_cuda.entries.geometry import is_pointwise, pixel_step, result_steps
from hal_cuda.entries.kernel import (
    NARROW_LIMIT,
    WIDEST_ACCESS,
    Kernel,
    allows_vectors,
    divisors,
    vector_width,
)
from hal_cuda.entries.products import (
    Conv,
    channel_factors,
    has_zero_point,
    operand_settings,
    with_filter_sums,
)
from hal_cuda.entries.tilings import ROW_BYTES, Tiling, is_small, product_shape, slices_of, tilings
from hal_cuda.entries.vendor import ALTERNATIVE, FIRST_CHOICE, UNFUSED

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_STEP_BYTES = 32
_VECTOR = 8
_REGISTERS = 65536
_SCALES = 8
"""The registers that the epilogue of integers adds."""
_RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each block."""


def entries(context: CudaContext, problem: Conv) -> Iterator[Entry]:
    """Offer the tilings that suit this shape, best guess first."""
    if problem.groups > 1 and not _takes_any_channels(problem):
        return
    group = _one_group(problem)
    x, w, y = group.x, group.w, group.y
    itemsize = x.dtype.itemsize
    x_run, y_run = (2, 1) if _takes_any_channels(problem) else (WIDEST_ACCESS // itemsize, _VECTOR)
    if itemsize > 4 or not (suits_fragments(context, group, y_run) and is_vectorised(x, x_run)):
        return
    geometry = (*x.shape[2:], *problem.stride, *problem.dilation, *sum(problem.padding, ()))
    if max(geometry) * max(w.shape[2:]) >= NARROW_LIMIT // 2:  # coordinates are always 32-bit
        return
    packing = filter_packing(context, problem)
    # Each group adds as many blocks as another batch would.
    stacked = replace(group, y=replace(y, shape=(y.shape[0] * problem.groups, *y.shape[1:])))
    rank = _rank(context, problem) if problem.groups == 1 else _grouped_rank(context, stacked)
    for tiling in tilings(context, stacked):
        if sum(_shared_bytes(problem, tiling)) <= context.max_shared_bytes:
            build = partial(_build, context, problem, tiling)
            yield Entry(name=str(tiling), rank=rank, packing=packing, build=build)
            rank = ALTERNATIVE


def _one_group(problem: Conv) -> Conv:
    if problem.groups == 1:
        return problem

    def cut(spec: TensorSpec, axis: int) -> TensorSpec:
        shape = list(spec.shape)
        shape[axis] //= problem.groups
        return replace(spec, shape=tuple(shape))

    axes = {"x": 1, "w": 0, "bias": 0, "residual": 1, "y": 1}
    specs = {name: getattr(problem, name) for name in axes}
    cuts: dict[str, Any] = {name: spec and cut(spec, axes[name]) for name, spec in specs.items()}
    return replace(problem, groups=1, **cuts)


def filter_packing(context: CudaContext, problem: Conv) -> Packing | None:
    """Return what lays each filter out as one aligned row, unless they lie so already."""
    w = problem.w
    step, depth = _filter_step(problem), product_shape(problem)[2]
    is_ready = w.is_channels_last and w.alignment >= WIDEST_ACCESS and step == depth
    if is_ready and not problem.flip and not has_zero_point(problem, "x"):
        return None
    dense = weight_packing(context, w, channels_last_order(4), problem.flip, gap=step - depth)
    return with_filter_sums(context, problem, dense)


def _filter_step(problem: Conv) -> int:
    return pad_up(product_shape(problem)[2], WIDEST_ACCESS // problem.w.dtype.itemsize)


def _takes_any_channels(problem: Conv) -> bool:
    """Only in half precision are the libraries slow on groups, and on parts of vectors."""
    return problem.x.dtype.itemsize == 2


def _runs(problem: Conv) -> tuple[int, int]:
    """Return how many channels of x, and of y, one access can move."""
    y_run = vector_width((problem.y, problem.residual), 1, _VECTOR)
    return (
        vector_width([problem.x], 1, WIDEST_ACCESS // problem.x.dtype.itemsize),
        vector_width(channel_factors(problem), 0, y_run),
    )


def _build(context: CudaContext, problem: Conv, tiling: Tiling) -> Run:
    return tiled_kernel(context, problem, tiling).build(context)


def _shared_bytes(problem: Conv, tiling: Tiling) -> tuple[int, int, int]:
    """Return the sizes of the ring of buffers, the sums that other blocks send, and the scales."""
    stages = min(tiling.stages, ceil_div(slices_of(problem), tiling.split))
    return (
        stages * (tiling.rows + tiling.columns) * ROW_BYTES,
        tiling.rows * tiling.columns * 4 if tiling.split > 1 else 0,
        tiling.columns * 8 if problem.x.dtype.itemsize == 1 else 0,
    )


def is_bound_by_arithmetic(context: CudaContext, problem: Conv) -> bool:
    """There the libraries are ahead, since their blocks share what they load."""
    pixels, filters, depth = product_shape(problem)
    return (
        depth >= (768 if is_pointwise(problem) else 2048)
        and filters > 128
        and _runs(problem) == (WIDEST_ACCESS // problem.x.dtype.itemsize, _VECTOR)
        and pixels * filters >= 64 * 128 * context.multiprocessors
    )


def _rank(context: CudaContext, problem: Conv) -> int:
    small = is_small(context, problem)
    if problem.x.dtype.itemsize <= 2:
        ahead = not is_bound_by_arithmetic(context, problem)
    elif (problem.options.allow_tf32 and not small) or _favours_winograd(context, problem):
        return ALTERNATIVE
    else:
        ahead = True
    return FIRST_CHOICE + 10 if ahead and context.capability == (9, 0) else UNFUSED + 1


def _grouped_rank(context: CudaContext, group: Conv) -> int:
    """cuDNN packs groups of these widths into one tile, and is several times slower on most."""
    channels, filters = group.x.shape[1], group.y.shape[1]
    is_behind = channels == filters and channels in (2, 4, 8, 16) and not is_small(context, group)
    return ALTERNATIVE if is_behind or context.capability != (9, 0) else FIRST_CHOICE + 10


def _favours_winograd(context: CudaContext, problem: Conv) -> bool:
    """cuDNN's needs many channels, whole patches and much work to make up for its transforms."""
    w, y = problem.w, problem.y
    return (
        not problem.options.direct_only
        and (w.shape[2:], problem.stride, problem.dilation) == ((3, 3), (1, 1), (1, 1))
        and min(w.shape[:2]) >= 128
        and min(y.shape[2:]) >= 12
        and y.size >= 64 * 64 * 3 * context.multiprocessors
    )


def suits_fragments(context: CudaContext, problem: Conv, run: int = _VECTOR) -> bool:
    """Say whether fragments.cuh takes the output and the epilogue, `run` channels at a time."""
    return (
        context.capability >= (8, 0)
        and problem.groups == 1
        and is_vectorised(problem.y, run)
        and (problem.residual is None or is_vectorised(problem.residual, run))
        and all(allows_vectors(spec, 0, run) for spec in channel_factors(problem))
    )


def tiled_kernel(context: CudaContext, problem: Conv, tiling: Tiling) -> Kernel:
    """Describe a launch of conv_tiled.cu."""
    groups, operands, problem = problem.groups, problem.operands, _one_group(problem)
    x, w, y = problem.x, problem.w, problem.y
    pixels, filters, depth = product_shape(problem)
    slices = ceil_div(slices_of(problem), tiling.split)
    ring_bytes, inbox_bytes, scales_bytes = _shared_bytes(problem, tiling)
    column_tiles = ceil_div(filters, tiling.columns)
    warps = tiling.threads // 32
    narrow = tiling.warp_groups or tiling.columns % 64 or tiling.rows >= 32 * warps
    # Asking for as many resident blocks as the sums, the residual and the addresses leave room
    # for keeps the compiler from spending registers that would halve their number.
    sums = tiling.rows * tiling.columns // tiling.threads
    addresses = 32 if is_pointwise(problem) else 56
    x_run, y_run = _runs(problem)
    residuals = 0
    if problem.residual:
        residuals = sums // y_run * ceil_div(y_run * problem.residual.dtype.itemsize, 4)
    registers = sums + residuals + addresses + (_SCALES if x.dtype.itemsize == 1 else 0)
    across = 1 if narrow else 2
    if x.dtype.itemsize == 4:
        across = min(tiling.columns // 32, warps)
        registers += sums + 16  # for the operands
    shared_bytes = ring_bytes + inbox_bytes + scales_bytes
    resident = min(
        _REGISTERS // (registers * tiling.threads),
        (context.max_shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES),
    )
    return Kernel(
        file="conv_tiled",
        settings={
            **operand_settings(problem),
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "STAGES": tiling.stages,
            "SPLIT": tiling.split,
            "OVERLAP": tiling.overlaps,
            "WARP_GROUPS": tiling.warp_groups,
            "WARPS_ACROSS": across,
            "RESIDENT": max(1, resident if resident < 4 else resident // 2 * 2),
            "STEPS": min(ceil_div(depth * x.dtype.itemsize, _STEP_BYTES), ROW_BYTES // _STEP_BYTES),
            "POINTWISE": is_pointwise(problem),
            "GROUPED": groups > 1,
            "X_RUN": x_run,
            "RUN": y_run,
        },
        sizes={
            "product": (pixels, filters, depth),
            "slices": slices,
            "ring_bytes": ring_bytes,
            "factors_at": ring_bytes + inbox_bytes,
            "counts": divisors(
                (column_tiles, groups, y.shape[3], y.shape[2], x.shape[1], w.shape[3])
            ),
            "steps": [_filter_step(problem), pixel_step(x), *result_steps(problem)],
            "x_shape": x.shape[2:],
            "stride": problem.stride,
            "dilation": problem.dilation,
            "before": [before for before, _ in problem.padding],
            "is_urgent": False,
        },
        operands=operands,
        blocks=ceil_div(pixels, tiling.rows) * groups * column_tiles * tiling.split,
        threads=tiling.threads,
        shared_bytes=shared_bytes,
        cluster=tiling.split,
    )


def is_vectorised(spec: TensorSpec, width: int = _VECTOR) -> bool:
    """Say whether pixels are evenly spaced, and their channels can be moved `width` at a time."""
    return pixel_step(spec) is not None and allows_vectors(spec, 1, width)
