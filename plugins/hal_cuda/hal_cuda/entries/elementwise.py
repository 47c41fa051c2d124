"""Elementwise work and copies; also the epilogue and the weight packing of other entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import (
    MAX_ALIGNMENT,
    Activation,
    ElementwiseKind,
    ElementwiseProblem,
    Entry,
    Packing,
    Run,
    TensorSpec,
    ceil_div,
    dense_strides,
)
from hal_core.contract.toolkit import merge_axes
from hal_cuda.entries.kernel import (
    WIDEST_ACCESS,
    Kernel,
    divisor,
    divisors,
    padded_axes,
    vector_width,
    walk,
)

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_SHORTEST_TILED_AXIS = 8


def entries(context: CudaContext, problem: ElementwiseProblem) -> Iterator[Entry]:
    """Offer the strided kernel, and for a copy that changes the layout the tiled one."""
    a, b, y = problem.a, problem.b, problem.y
    if problem.kind is ElementwiseKind.COPY and (tiled := transposing_kernel(a, y)):
        yield Entry(name="transpose", rank=60, build=lambda: _copier(context, tiled))
    kind = str(problem.kind) + ("" if problem.scalar is None else "_scalar")

    def build() -> Run:
        kernel = strided_kernel(kind, a, b, None, y, problem.activation, problem.scalar)
        launch = kernel.build(context)
        return lambda stream, buffers, _: launch(
            stream, (buffers[0], buffers[1], None, buffers[2]), None
        )

    yield Entry(name="elementwise", rank=50, build=build)


def with_epilogue(
    context: CudaContext,
    build: Callable[[], Run],
    y: TensorSpec,
    *,
    bias: TensorSpec | None,
    bias_axis: int,
    residual: TensorSpec | None,
    activation: Activation | None,
) -> Run:
    """Follow a `run` of (a, b, y) with a pass over y, giving one of (a, b, bias, residual, y)."""
    product = build()
    if bias is None and residual is None and activation is None:
        return lambda stream, buffers, workspace: product(
            stream, (buffers[0], buffers[1], buffers[4]), workspace
        )
    if bias is not None:
        strides = tuple(int(axis == bias_axis) for axis in range(y.ndim))
        bias = replace(bias, shape=y.shape, strides=strides)
    finish = strided_kernel("epilogue", y, residual, bias, y, activation).build(context)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        a, b, biases, residuals, result = buffers
        product(stream, (a, b, result), workspace)
        finish(stream, (result, residuals, biases, result), None)

    return run


def weight_packing(
    context: CudaContext, w: TensorSpec, order: Sequence[int], flip: bool, gap: int = 0
) -> Packing:
    """Return the packing that lays weights out in `order`, flipping them if asked.

    Where the filters are outermost, `gap` elements after each may be left unwritten.
    """
    start, strides = flipped(w) if flip else (0, w.strides)
    start *= w.dtype.itemsize
    source = replace(w, strides=strides, alignment=math.gcd(w.alignment, start))
    step, *within = dense_strides(w.shape, order)
    packed = replace(w, strides=(step + gap, *within), alignment=MAX_ALIGNMENT)

    def build() -> Run:
        kernel = transposing_kernel(source, packed)
        copy = _copier(context, kernel or strided_kernel("copy", source, None, None, packed))
        return lambda stream, buffers, _: copy(
            stream, (buffers[0].at(start), None, buffers[1]), None
        )

    nbytes = w.nbytes + w.shape[0] * gap * w.dtype.itemsize
    return Packing(nbytes=nbytes, build=build, key=f"order {tuple(order)}, flip {flip}, gap {gap}")


def flipped(w: TensorSpec) -> tuple[int, tuple[int, ...]]:
    """Return the first element and the strides of weights reversed on each spatial axis."""
    start = sum((size - 1) * step for size, step in zip(w.shape[2:], w.strides[2:], strict=True))
    return start, (*w.strides[:2], *(-step for step in w.strides[2:]))


def strided_kernel(
    kind: str,
    a: TensorSpec,
    b: TensorSpec | None,
    c: TensorSpec | None,
    y: TensorSpec,
    activation: Activation | None = None,
    scalar: float | None = None,
) -> Kernel:
    """Describe a launch of elementwise.cu, whose buffers are (a, b, c, y)."""
    if kind == "copy":
        a, y = _as_bits(a, y)
    absent = replace(a, strides=(0,) * y.ndim)
    a, second, third, y = specs = merge_axes([a, b or absent, c or absent, y])
    stepping = [spec for spec in specs if spec.strides[-1] or spec is y]
    vector = vector_width(stepping, -1, WIDEST_ACCESS // max(a.dtype.itemsize, y.dtype.itemsize))
    vectors = y.size // vector
    unroll = 2 if vector * y.dtype.itemsize == WIDEST_ACCESS else 4
    shape = [*y.shape[:-1], y.shape[-1] // vector]
    strides = [[*spec.strides[:-1], spec.strides[-1] * vector] for spec in specs]
    return Kernel(
        file="elementwise",
        settings={
            "KIND": kind,
            "ACTIVATION": activation or "none",
            "A": a.dtype.name,
            "C": third.dtype.name,
            "Y": y.dtype.name,
            "HAS_B": b is not None,
            "HAS_C": c is not None,
            "A_STEP": a.strides[-1] != 0,
            "B_STEP": second.strides[-1] != 0,
            "C_STEP": third.strides[-1] != 0,
            "AXES": padded_axes(y.ndim),
            "VECTOR": vector,
            "UNROLL": unroll,
        },
        sizes={
            "vectors": vectors,
            "shape and strides": walk(shape, strides),
            "scalar": float(0 if scalar is None else scalar),
        },
        operands=specs,
        blocks=ceil_div(vectors, _THREADS * unroll),
        threads=_THREADS,
    )


def transposing_kernel(a: TensorSpec, y: TensorSpec) -> Kernel | None:
    """Describe a launch of transpose.cu, if a and y are dense along different, long axes."""
    a, y = merge_axes(_as_bits(a, y))
    if y.strides[-1] != 1 or a.strides[-1] in (-1, 0, 1) or 1 not in a.strides:
        return None
    down = a.strides.index(1)
    rows, columns = y.shape[down], y.shape[-1]
    if min(rows, columns) < _SHORTEST_TILED_AXIS:
        return None
    tile = 64 if y.dtype.itemsize < 4 and min(rows, columns) > 32 else 32
    others = [axis for axis in range(y.ndim - 1) if axis != down]
    spare = [0] * (-len(others) % 2 if others else 2)
    shape = [1] * len(spare) + [y.shape[axis] for axis in others]
    tiles = (ceil_div(rows, tile), ceil_div(columns, tile))
    return Kernel(
        file="transpose",
        settings={"A": a.dtype.name, "Y": y.dtype.name, "TILE": tile, "AXES": len(shape)},
        sizes={
            "rows": rows,
            "columns": columns,
            "a_column": a.strides[-1],
            "y_row": y.strides[down],
            "row_tiles": divisor(tiles[0]),
            "column_tiles": divisor(tiles[1]),
            "shape": divisors(shape),
            "a": spare + [a.strides[axis] for axis in others],
            "y": spare + [y.strides[axis] for axis in others],
        },
        operands=(a, y),
        blocks=math.prod(shape) * math.prod(tiles),
        threads=_THREADS,
    )


def _copier(context: CudaContext, kernel: Kernel) -> Run:
    """Return a `run` of (a, None, y), from either kernel."""
    launch = kernel.build(context)
    gap = (None,) * (len(kernel.operands) - 2)
    return lambda stream, buffers, _: launch(stream, (buffers[0], *gap, buffers[2]), None)


def _as_bits(a: TensorSpec, y: TensorSpec) -> list[TensorSpec]:
    """A copy within one type keeps every bit, and one kernel serves all types of a size."""
    if a.dtype != y.dtype:
        return [a, y]
    return [replace(spec, dtype=np.dtype(f"u{a.dtype.itemsize}")) for spec in (a, y)]
