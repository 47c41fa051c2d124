"""Seeded data for a case, and what the reference makes of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal_core.cli.benchmarking.shapes import BYTE_TYPES, Case, Pass
from hal_core.contract import reference
from hal_core.contract._arrays import as_dtype
from hal_core.contract.reference import Array
from hal_core.ops.quantization import Quantization

# Larger arrays repeat their values, since drawing them all would take longer than the convolution.
# The period is prime, so that it lines up with no axis.
_PERIOD = 1_000_003


def in_layout(shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Return a channels-first shape in the layout's order of axes."""
    return (shape[0], *shape[2:], shape[1]) if layout == "channels_last" else tuple(shape)


def channels_first(array: Array, layout: str) -> Array:
    """Return a channels-first view of an array whose axes are in the layout's order."""
    return np.moveaxis(array, -1, 1) if layout == "channels_last" and array.ndim > 1 else array


@dataclass(frozen=True)
class Operands:
    """The two tensors that a case reads, in its layout, and its bias if it has one."""

    first: Array
    """x, or dy in the backward data direction."""
    second: Array
    """w, or dy in the backward weights direction."""
    bias: Array | None = None
    quantization: Quantization | None = None


def make_operands(case: Case, seed: int = 0) -> Operands:
    """Draw normal values, scaled so that results are near 1 and overflow no type."""
    generator, shape = np.random.default_rng(seed), case.shape

    def draw(sizes: Sequence[int], terms: int = 1) -> Array:
        count = math.prod(sizes)
        values = generator.standard_normal(min(count, _PERIOD)) / math.sqrt(terms)
        return np.resize(values.astype(as_dtype(case.dtype)), sizes)

    x, w, y = (in_layout(s, case.layout) for s in (shape.x_shape, shape.w_shape, shape.y_shape))
    terms = math.prod(shape.w_shape[1:])
    if case.is_quantized:
        return _integer_operands(case, generator, x, w)
    if case.direction.is_forward:
        bias = draw(shape.w_shape[:1]) if case.direction is Pass.FWD_B else None
        return Operands(draw(x), draw(w, terms), bias)
    if case.direction is Pass.BWD_D:
        return Operands(draw(y), draw(w, terms))
    return Operands(draw(x), draw(y, math.prod(y) // shape.y_shape[1]))


def _integer_operands(
    case: Case, generator: np.random.Generator, *shapes: Sequence[int]
) -> Operands:
    """Draw from the types' whole range, with a scale for each filter. Few results saturate."""
    x, w = (
        np.resize(generator.integers(0, 256, min(math.prod(s), _PERIOD), np.uint8), s).view(dtype)
        for s, dtype in zip(shapes, case.types, strict=False)
    )
    x_zero, w_zero, y_zero = (128 * (dtype == "uint8") for dtype in case.types)
    settings: dict[str, Any] = {"x_zero": x_zero, "w_zero": w_zero}
    if case.types[2] != "int32":
        w_scale = generator.uniform(1, 2, len(w)) / 128 / math.sqrt(w[0].size)
        settings |= {"x_scale": 1 / 64, "w_scale": w_scale.astype(np.float32)}
    if case.types[2] in BYTE_TYPES.values():
        settings |= {"y_scale": 1 / 32, "y_zero": y_zero, "y_dtype": case.types[2]}
    bias = generator.integers(-9999, 9999, len(w), np.int32)
    return Operands(x, w, bias if case.direction is Pass.FWD_B else None, Quantization(**settings))


def _integer_result(case: Case, x: Array, w: Array, bias: Array | None, scales: Any) -> Array:
    x, w = x.astype(np.int16) - scales.x_zero, w.astype(np.int16) - scales.w_zero
    y = reference.conv(x, w, bias, **case.shape.geometry)
    if scales.x_scale:
        factors = np.reshape(scales.w_scale, (-1, *[1] * (y.ndim - 2))) * scales.x_scale
        y = reference.activate(y * factors, case.activation)
    if scales.y_scale:
        limits = np.iinfo(scales.y_dtype)
        y = np.clip(np.round(y / scales.y_scale) + scales.y_zero, limits.min, limits.max)
    return y


def error_of(result: Array, expected: Array) -> float:
    """Return the relative error, or of integers the greatest difference."""
    if result.dtype.kind in "iu":
        return float(np.abs(result - expected).max())
    return reference.relative_error(result, expected)


def tolerance_of(case: Case) -> float:
    """Return the greatest error that is allowed."""
    return {**reference.TOLERANCE, "int32": 0, "int8": 1, "uint8": 1}[case.types[2]]


def expected_results(case: Case, operands: Operands) -> list[Array]:
    """Return the float64 reference's outputs, channels first."""
    shape, geometry = case.shape, case.shape.geometry
    first, second = (channels_first(a, case.layout) for a in (operands.first, operands.second))
    if operands.quantization:
        return [_integer_result(case, first, second, operands.bias, operands.quantization)]
    if case.direction.is_forward:
        bias = operands.bias
        return [reference.conv(first, second, bias, activation=case.activation, **geometry)]
    if case.direction is Pass.BWD_D:
        return [reference.conv_backward_data(first, second, shape.x_shape, **geometry)]
    results = [reference.conv_backward_weights(first, second, shape.w_shape, **geometry)]
    if case.direction is Pass.BWD_WB:
        results.append(second.astype(np.float64).sum((0, *range(2, second.ndim))))
    return results
