"""The same view of memory that lies otherwise. Layout, fusion and placement all rest on it."""

from __future__ import annotations

import functools
from typing import TypeAlias

from hal_core.contract import dense_strides

Sizes: TypeAlias = tuple[int, ...]
Window: TypeAlias = tuple[Sizes, Sizes, int]
"""A view's shape, strides and offset, in elements."""


@functools.lru_cache(maxsize=4096)
def plain(shape: Sizes, strides: Sizes) -> Sizes:
    """Return strides with 0 on the axes of size 1, so that equal views are equal."""
    return tuple(stride if size != 1 else 0 for size, stride in zip(shape, strides, strict=True))


@functools.lru_cache(maxsize=4096)
def laid_out(shape: Sizes, order: Sizes | None) -> Sizes:
    """Return the plain strides of axes that lie without gaps in this order."""
    return plain(shape, dense_strides(shape, order))


@functools.lru_cache(maxsize=4096)
def stretched(shape: Sizes, strides: Sizes, target: Sizes) -> Sizes:
    """Return the strides of a view that is broadcast to `target`."""
    return (0,) * (len(target) - len(shape)) + plain(shape, strides)


@functools.lru_cache(maxsize=4096)
def dense_size(shape: Sizes, strides: Sizes) -> int:
    """Return the number of elements if they lie forwards, without gaps or repeats, and else 0."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != reach:
            return 0
        reach *= size
    return reach


@functools.lru_cache(maxsize=8192)
def restrided(window: Window, shape: Sizes, old: Sizes, new: Sizes) -> tuple[Sizes, int] | None:
    """Return a view's strides and offset, once its dense base has the strides `new` for `old`.

    None if the view steps across axes of the base that `new` does not keep together.
    """
    runs: list[list[int]] = []  # The base's axes, innermost first and merged where `new` allows.
    for old_step, size, new_step in sorted(zip(old, shape, new, strict=True)):
        if size > 1 and runs and runs[-1][0] * runs[-1][2] == new_step:
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, old_step, new_step])

    def digits(distance: int) -> list[int]:
        return [abs(distance) // old_step % size for size, old_step, _ in runs]

    def moved(places: list[int]) -> int:
        return sum(place * run[2] for place, run in zip(places, runs, strict=True))

    sizes, steps, offset = window
    lowest, highest, strides = digits(offset), digits(offset), []
    for size, step in zip(sizes, steps, strict=True):
        sign, places = (-1 if step < 0 else 1), digits(step if size > 1 else 0)
        ends = lowest if step < 0 else highest
        for run, place in enumerate(places):
            ends[run] += sign * (size - 1) * place
        strides.append(sign * moved(places))
    if any(a < 0 or b >= run[0] for a, b, run in zip(lowest, highest, runs, strict=True)):
        return None
    return tuple(strides), moved(digits(offset))
