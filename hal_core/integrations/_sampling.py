"""Sampling images at given points, which ONNX's GridSample and torch's grid_sample do alike."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import hal_core as hal
from hal_core import Tensor

_STEPS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}


def tap_weight(xp: Any, mode: str, distance: Any, a: Any) -> Any:
    """Return the weight of an element at a distance, by NumPy or hal. `a` is the cubic's slope."""
    if mode == "linear":
        return xp.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    """Return x (N, C, ...) at the points of grid (N, ..., axes), which run from -1 to 1."""
    (batch, channels, *sizes), rank = x.shape, x.ndim - 2
    points = grid.reshape(batch, math.prod(grid.shape[1:-1]), 1, rank)
    taps = [
        _taps(points[..., -1 - n], size, mode, padding, aligned) for n, size in enumerate(sizes)
    ]
    # With the channels last, each index fetches a whole row.
    rows = x.transpose(0, *range(2, x.ndim), 1).reshape(batch, math.prod(sizes), channels)
    terms = []
    for corner in itertools.product(*taps):
        index, weight = corner[0]
        for size, (place, factor) in zip(sizes[1:], corner[1:], strict=True):
            index, weight = index * size + place, weight * factor
        terms.append(hal.take_along_axis(rows, index, 1) * weight)
    y: Tensor = functools.reduce(hal.add, terms)
    return y.reshape(*grid.shape[:-1], channels).transpose(0, -1, *range(1, rank + 1))


def _taps(points: Any, size: int, mode: str, padding: str, aligned: bool) -> list[tuple[Any, Any]]:
    low, span = (0, size - 1) if aligned else (-0.5, size)

    def brought_inside(places: Any) -> Any:
        if padding == "reflection" and span:
            places = low + span - hal.abs((places - low) % (2 * span) - span)
        return hal.clip(places, 0, size - 1)

    points = (points + 1) * (span / 2) + low
    if mode != "cubic" and padding != "zeros":
        points = brought_inside(points)
    base = hal.round(points) if mode == "nearest" else hal.floor(points)
    taps = []
    for step in _STEPS[mode]:
        places = base + step
        inside = brought_inside(places)
        weight = 1 if mode == "nearest" else tap_weight(hal, mode, hal.abs(places - points), -0.75)
        if padding == "zeros":
            weight = hal.where(inside == places, weight, 0)
        taps.append((hal.astype(hal.where(hal.isnan(inside), 0, inside), "int64"), weight))
    return taps
