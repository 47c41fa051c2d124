"""The geometry of convolution and pooling, in the forms that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from hal_core.contract import ConvProblem, QuantizedConvProblem, TensorSpec
from hal_cuda.entries.kernel import WIDEST_ACCESS, Divisor, divisors, vector_width
from hal_cuda.entries.products import Conv, operand_settings

_LINE_BYTES = 128
_Item = TypeVar("_Item")
_Conv = TypeVar("_Conv", ConvProblem, QuantizedConvProblem)


def spatial(values: Sequence[_Item], axes: int, neutral: _Item) -> tuple[_Item, ...]:
    """Return one value for each of `axes` spatial axes, with `neutral` for the added ones."""
    return (*[neutral] * (axes - len(values)), *values)


def widened(spec: TensorSpec, axes: int) -> TensorSpec:
    """Return an (N, C, ...) operand with `axes` spatial axes, and stride 0 wherever size is 1."""
    shape = (*spec.shape[:2], *spatial(spec.shape[2:], axes, 1))
    strides = (*spec.strides[:2], *spatial(spec.strides[2:], axes, 0))
    strides = tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
    return replace(spec, shape=shape, strides=strides)


def widened_conv(problem: _Conv, axes: int) -> _Conv:
    """Return the same convolution with at least `axes` spatial axes."""
    axes = max(axes, len(problem.stride))
    return replace(
        problem,
        x=widened(problem.x, axes),
        w=widened(problem.w, axes),
        y=widened(problem.y, axes),
        residual=problem.residual and widened(problem.residual, axes),
        stride=spatial(problem.stride, axes, 1),
        padding=spatial(problem.padding, axes, (0, 0)),
        dilation=spatial(problem.dilation, axes, 1),
    )


def is_pointwise(problem: Conv) -> bool:
    """Say whether each output pixel is a product of the same input pixel alone."""
    return (
        set(problem.w.shape[2:]) == {1}
        and problem.x.shape[2:] == problem.y.shape[2:]
        and set(problem.stride) == {1}
        and not any(before for before, _ in problem.padding)
    )


def pixel_step(spec: TensorSpec) -> int | None:
    """Return the stride between pixels, if they are evenly spaced and their channels adjacent.

    Beside channels-last images, that is true of a range of their channels.
    """
    if spec.shape[1] > 1 and spec.strides[1] != 1:
        return None
    step, count = spec.shape[1], 1
    for axis in (*range(spec.ndim - 1, 1, -1), 0):
        if spec.shape[axis] > 1:
            step = spec.strides[axis] if count == 1 else step
            if spec.strides[axis] != step * count:
                return None
            count *= spec.shape[axis]
    return step


def pixel_walk(x: TensorSpec, y: TensorSpec, *, shares_inputs: bool) -> tuple[int, list[Divisor]]:
    """Return the VECTOR and the `Pixels` of pixels.cuh, for operands with three spatial axes.

    Where neighbouring pixels share inputs, a block takes few channels of many, to find them cached.
    """
    vector = run = 1
    if x.strides[1] == 1:
        vector = vector_width((x, y), 1, WIDEST_ACCESS // x.dtype.itemsize)
        run = y.shape[1] // vector
        part = math.gcd(run, _LINE_BYTES // (vector * x.dtype.itemsize))
        if shares_inputs and part * vector * x.dtype.itemsize >= _LINE_BYTES // 2:
            run = part
    return vector, divisors((run, *y.shape[2:], y.shape[1] // vector // run))


def result_steps(problem: Conv) -> list[int | None]:
    """Return the `pixel_step` of the residual, and that of y."""
    return [pixel_step(spec) for spec in (problem.residual or problem.y, problem.y)]


def window_settings(problem: Conv) -> dict[str, object]:
    """Return the settings of a kernel that has its window and its epilogue compiled in."""
    named = {"TAPS": problem.w.shape[2:], "STRIDE": problem.stride, "DILATION": problem.dilation}
    settings = operand_settings(problem)
    for name, (down, along) in named.items():
        settings |= {f"{name}_H": down, f"{name}_W": along}
    return settings
