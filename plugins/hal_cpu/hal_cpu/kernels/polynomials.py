"""The transforms of Winograd's F(4, taps) along one axis, as Toom and Cook's method gives them.

Polynomials are evaluated at 0, at pairs of opposite numbers, and at infinity. A pair's two rows of
each matrix differ only in the signs of the odd powers, so they share their sums.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hal_cpu.jit.values import Value

Matrix = Sequence[Sequence[float]]

PAIRS = {3: (1, 2), 5: (1, 2, 0.5), 7: (0.375, 0.75, 1.25, 2.5)}
"""By taps. Of the points that were tried, these gave the least rounding errors in float32."""


def outputs_of(taps: int) -> int:
    """Return a patch's outputs along an axis. One of a single tap is not transformed."""
    return 4 if taps > 1 else 1


def points_of(taps: int) -> int:
    """Return a patch's inputs along an axis, and so its products."""
    return outputs_of(taps) + taps - 1


class Transforms(NamedTuple):
    """Each has a row for each point: `y = outputs.T @ ((weights @ w) * (inputs @ x))`."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@functools.cache
def transforms_of(taps: int) -> Transforms:
    """Return an axis's matrices."""
    if taps == 1:
        return Transforms([[1]], [[1]], [[1]])
    points = [0, *(sign * x for x in PAIRS[taps] for sign in (1, -1))]
    others = [[y for y in points if y != x] for x in points]
    gaps = [math.prod(x - y for y in rest) for x, rest in zip(points, others, strict=True)]

    def powers(count: int, divisors: Sequence[float]) -> Matrix:
        rows = [[x**n / d for n in range(count)] for x, d in zip(points, divisors, strict=True)]
        return [*rows, [0] * (count - 1) + [1]]

    inputs = [*([*_with_roots(rest), 0] for rest in others), _with_roots(points)]
    return Transforms(inputs, powers(taps, gaps), powers(outputs_of(taps), [1] * len(points)))


def _with_roots(roots: Sequence[float]) -> list[float]:
    terms = [1.0]
    for root in roots:
        terms = [a - root * b for a, b in zip([0, *terms], [*terms, 0], strict=True)]
    return terms


def to_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Emit `matrix @ values`."""
    if len(matrix) == 1:
        return list(values)
    results = [_dot(matrix[0], values)]
    for row in matrix[1:-1:2]:
        scale = 1 if 1 in row[1::2] else [factor for factor in row[1::2] if factor][-1]
        even = _dot(row[::2], values[::2])
        odd = _dot([factor / scale for factor in row[1::2]], values[1::2])
        results += odd.fma(scale, even), odd.fma(-scale, even)
    return [*results, _dot(matrix[-1], values)]


def from_points(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Emit `matrix.T @ values`."""
    if len(matrix) == 1:
        return list(values)
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    merged = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _dot(column, [values[0], *merged[power % 2], values[-1]])
        for power, column in enumerate(zip(matrix[0], *matrix[1::2], strict=True))
    ]


def _dot(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = [term for term in zip(factors, values, strict=True) if term[0]]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total *= factor  # LLVM drops a factor of 1.
    for factor, value in rest:
        total = value.fma(factor, total)
    return total
