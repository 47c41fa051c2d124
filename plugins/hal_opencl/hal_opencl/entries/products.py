"""Forward convolution and matrix products, in tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hal_core.contract import (
    Buffer,
    ConvProblem,
    Direction,
    Entry,
    MatmulProblem,
    Run,
    TensorSpec,
    ceil_div,
)
from hal_core.contract.toolkit.portable import activation_code, type_code
from hal_opencl import kernels
from hal_opencl.context import OpenCLContext

_TILE_ROWS, _TILE_FILTERS = 64, 64
# With fewer rows or filters than this, nearly all of a tile would be padding.
_NARROWEST_TILED = 4
_ONE, _NONE = (1, 1, 1), (0, 0, 0)


def conv_entries(context: OpenCLContext, problem: ConvProblem) -> list[Entry]:
    """Offer the kernel for any forward convolution."""
    if problem.direction is not Direction.FORWARD:
        return []
    x, w, y = problem.x, problem.w, problem.y
    filters, channels, *taps = w.shape
    filters //= problem.groups
    rows = y.size // y.shape[1]
    tap_strides, w_start = w.strides[2:], 0
    if problem.flip:
        w_start = sum((size - 1) * step for size, step in zip(taps, tap_strides, strict=True))
        tap_strides = tuple(-step for step in tap_strides)
    fields = [
        *(problem.groups, rows, filters, channels, channels * math.prod(taps)),
        *(*_in_3d(x.shape[2:], 1), *_in_3d(y.shape[2:], 1), *_in_3d(taps, 1)),
        *_in_3d(problem.stride, 1),
        *_in_3d([before for before, _ in problem.padding], 0),
        *_in_3d(problem.dilation, 1),
        *_image_strides(x, channels),
        *(filters * w.strides[0], *w.strides[:2], *_in_3d(tap_strides, 0)),
        *_image_strides(problem.residual, filters),
        *_image_strides(y, filters),
        w_start,
        *(type_code(y), type_code(problem.bias), filters),
        activation_code(problem.activation),
    ]
    return _entries(context, y, fields)


def matmul_entries(context: OpenCLContext, problem: MatmulProblem) -> list[Entry]:
    """Offer the kernel for any product: a convolution of one tap, with a group a matrix."""
    a, b, y = problem.a, problem.b, problem.y
    depth = a.shape[2]
    fields = [
        *(*y.shape, depth, depth),
        *(*_ONE, *_ONE, *_ONE, *_ONE, *_NONE, *_ONE),
        *(*a.strides, *_NONE),
        *(b.strides[0], b.strides[2], b.strides[1], *_NONE),
        *_image_strides(None, 0),
        *(*y.strides, *_NONE),
        0,
        *(type_code(y), type_code(problem.bias), 0),
        activation_code(problem.activation),
    ]
    return _entries(context, y, fields)


def _image_strides(spec: TensorSpec | None, group_channels: int) -> tuple[int, ...]:
    if spec is None:
        return (*_NONE, *_NONE)
    return (group_channels * spec.strides[1], *spec.strides[:2], *_in_3d(spec.strides[2:], 0))


def _entries(context: OpenCLContext, y: TensorSpec, fields: list[int]) -> list[Entry]:
    """Return the entry for the fields of a `Product` (see product.cl)."""
    groups, rows, filters = fields[:3]

    def build() -> Run:
        kernel = kernels.load(context, "tiled", y, TILE_ROWS=_TILE_ROWS, TILE_FILTERS=_TILE_FILTERS)
        tiles = groups * ceil_div(rows, _TILE_ROWS) * ceil_div(filters, _TILE_FILTERS)
        launch = kernel.bind(tiles, fields)

        def run(stream: object, buffers: Sequence[Buffer | None], workspace: object) -> None:
            if len(buffers) == 4:  # A matrix product has no residual.
                buffers = (*buffers[:3], None, buffers[3])
            launch(stream, buffers, workspace)

        return run

    fills_tiles = min(rows, filters) >= _NARROWEST_TILED
    return [Entry(name="tiled", rank=20 if fills_tiles else -1, build=build)]


def _in_3d(values: Sequence[int], filler: int) -> tuple[int, ...]:
    return (*[filler] * (3 - len(values)), *values)
