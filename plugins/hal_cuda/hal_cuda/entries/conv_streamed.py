"""Large 1x1 convolutions in half precision on capability 9.0, with any epilogue fused."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hal_core.contract import Activation, Entry, Run, ceil_div
from hal_cuda.bindings.tensor_maps import TensorMap
from hal_cuda.entries.conv_tiled import filter_packing, is_vectorised, suits_fragments
from hal_cuda.entries.geometry import is_pointwise, pixel_step, result_steps
from hal_cuda.entries.kernel import NARROW_LIMIT, Kernel, divisor
from hal_cuda.entries.products import Conv, operand_settings
from hal_cuda.entries.tilings import ROW_BYTES, product_shape, slices_of
from hal_cuda.entries.vendor import ALTERNATIVE, FIRST_CHOICE

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 384
_GROUP = 32
"""The filters that are dealt to the columns together."""
_BARRIER_BYTES = 16
_MOST_STAGES = 8
_FEW_TURNS = 5
_LOAD_COST = 48
"""Of a tile's row or column, in products. Fitted to the times of real models' layers on an H200."""


class Shape(NamedTuple):
    """A tile. Sharing its rows among a cluster of blocks was measured, and gained nothing."""

    rows: int
    columns: int

    def __str__(self) -> str:
        return f"streamed_{self.rows}x{self.columns}"


_LARGEST = Shape(128, 192)
_SHAPES = Shape(128, 128), Shape(64, 192), Shape(64, 128), _LARGEST


def entries(context: CudaContext, problem: Conv) -> Iterator[Entry]:
    """Offer the shapes that suit this problem, best guess first."""
    x = problem.x
    pixels, filters, depth = product_shape(problem)
    if not (
        context.capability == (9, 0)
        and x.dtype.itemsize == 2
        and is_pointwise(problem)
        and suits_fragments(context, problem)
        and is_vectorised(x)
        and filters % _GROUP == 0
        and depth <= (pixel_step(x) or 0)
        and 64 * 64 * context.multiprocessors <= pixels * filters
        and max(pixels, filters, pixel_step(x) or 0) < NARROW_LIMIT
    ):
        return
    packing = filter_packing(context, problem)
    is_first = (packing is None or problem.constant_weights) and _is_ahead(problem)
    rank = FIRST_CHOICE + 11 if is_first else ALTERNATIVE
    for shape in sorted(_SHAPES, key=partial(_cost, context, problem)):
        build = partial(_build, context, problem, shape)
        yield Entry(name=str(shape), rank=rank, packing=packing, build=build)
        rank = ALTERNATIVE


def _is_ahead(problem: Conv) -> bool:
    """Shallow products wait for memory, and the libraries split or reorder the very large ones."""
    pixels, filters, depth = product_shape(problem)
    is_busy = depth > 256 or problem.activation in (Activation.GELU, Activation.GELU_TANH)
    is_moderate = depth <= 4096 and filters * depth <= 1 << 24
    return is_busy and is_moderate and pixels >= 1024 and filters >= 128


def _cost(context: CudaContext, problem: Conv, shape: Shape) -> float:
    (pixels, filters, _), (rows, columns) = product_shape(problem), shape
    turns = ceil_div(ceil_div(pixels, rows) * ceil_div(filters, columns), context.multiprocessors)
    if shape == _LARGEST and turns <= _FEW_TURNS:
        return math.inf  # Its last epilogue, which nothing hides, is too long.
    return turns * (rows * columns + _LOAD_COST * (rows + columns))


def _build(context: CudaContext, problem: Conv, shape: Shape) -> Run:
    return streamed_kernel(context, problem, shape).build(context)


def streamed_kernel(context: CudaContext, problem: Conv, shape: Shape) -> Kernel:
    """Describe a launch of conv_streamed.cu."""
    (pixels, filters, depth), (rows, columns) = product_shape(problem), shape
    column_tiles = ceil_div(filters, columns)
    tiles = ceil_div(pixels, rows) * column_tiles
    stage_bytes = (rows + columns) * ROW_BYTES + _BARRIER_BYTES
    stages = min(context.max_shared_bytes // stage_bytes, _MOST_STAGES)
    width = ROW_BYTES // 2
    return Kernel(
        file="conv_streamed",
        settings={
            **operand_settings(problem),
            "ROWS": rows,
            "COLUMNS": columns,
            "STAGES": stages,
        },
        sizes={
            "product": (pixels, filters, slices_of(problem), tiles),
            "steps": result_steps(problem),
            "column_tiles": divisor(column_tiles),
        },
        operands=problem.operands,
        maps=(
            TensorMap((depth, pixels), (pixel_step(problem.x) or 0,), (width, rows)),
            # The digits of `filter_of_column`, each as an axis.
            TensorMap(
                (depth, 2, 4, 4, filters // _GROUP),
                (depth, 8 * depth, 2 * depth, _GROUP * depth),
                (width, 2, 4, 4, columns // _GROUP),
            ),
        ),
        blocks=min(tiles, context.multiprocessors),
        threads=_THREADS,
        shared_bytes=stages * stage_bytes,
    )
