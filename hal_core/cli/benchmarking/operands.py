"""Seeded data for a case, and what the reference makes of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hal_core.cli.benchmarking.shapes import Case, Pass
from hal_core.contract import reference
from hal_core.contract._arrays import as_dtype
from hal_core.contract.reference import Array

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


def make_operands(case: Case, seed: int = 0) -> Operands:
    """Draw normal values, scaled so that results are near 1 and overflow no type."""
    generator, shape = np.random.default_rng(seed), case.shape

    def draw(sizes: Sequence[int], terms: int = 1) -> Array:
        count = math.prod(sizes)
        values = generator.standard_normal(min(count, _PERIOD)) / math.sqrt(terms)
        return np.resize(values.astype(as_dtype(case.dtype)), sizes)

    x, w, y = (in_layout(s, case.layout) for s in (shape.x_shape, shape.w_shape, shape.y_shape))
    terms = math.prod(shape.w_shape[1:])
    if case.direction.is_forward:
        bias = draw(shape.w_shape[:1]) if case.direction is Pass.FWD_B else None
        return Operands(draw(x), draw(w, terms), bias)
    if case.direction is Pass.BWD_D:
        return Operands(draw(y), draw(w, terms))
    return Operands(draw(x), draw(y, math.prod(y) // shape.y_shape[1]))


def expected_results(case: Case, operands: Operands) -> list[Array]:
    """Return the float64 reference's outputs, channels first."""
    shape, geometry = case.shape, case.shape.geometry
    first, second = (channels_first(a, case.layout) for a in (operands.first, operands.second))
    if case.direction.is_forward:
        bias = operands.bias
        return [reference.conv(first, second, bias, activation=case.activation, **geometry)]
    if case.direction is Pass.BWD_D:
        return [reference.conv_backward_data(first, second, shape.x_shape, **geometry)]
    results = [reference.conv_backward_weights(first, second, shape.w_shape, **geometry)]
    if case.direction is Pass.BWD_WB:
        results.append(second.astype(np.float64).sum((0, *range(2, second.ndim))))
    return results
