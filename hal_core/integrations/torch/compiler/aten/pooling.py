"""Pooling and its gradients."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core import Tensor
from hal_core.integrations.torch.compiler.aten.table import is_floating, row, widened

Sizes = Sequence[int]
Window = tuple[int, int, int]
"""Along one axis: the start, the end, and what the sum is divided by."""


def each(sizes: int | Sizes, rank: int) -> tuple[int, ...]:
    """Return one size for each spatial axis."""
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    return sizes * (rank // len(sizes))


def _max_pool(
    rank: int, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool
) -> Any:
    size, stride, padding, dilation = (
        each(sizes, rank) for sizes in (size, stride or size, padding, dilation)
    )
    images = x if x.ndim == rank + 2 else x[None]
    y = hal.max_pool(
        images, size, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil
    )
    y = y if images is x else y[0]

    def places() -> Tensor:
        extent, counts = x.shape[-rank:], y.shape[-rank:]
        spans = [(count - 1) * step + 1 for count, step in zip(counts, stride, strict=True)]
        widths = [
            (before, max(span + (taps - 1) * gap - before - length, 0))
            for before, span, taps, gap, length in zip(
                padding, spans, size, dilation, extent, strict=True
            )
        ]
        padded = hal.pad(x, [(0, 0)] * (x.ndim - rank) + widths)
        numbers = np.arange(math.prod(extent), dtype="int32").reshape(extent)
        numbered = x.device.tensor(np.pad(numbers, widths, constant_values=-1))
        found: Any = -1
        # Backwards, so that the first of equal values wins.
        for tap in itertools.product(*(reversed(range(taps)) for taps in size)):
            cut = [
                slice(at * gap, at * gap + span, step)
                for at, gap, span, step in zip(tap, dilation, spans, stride, strict=True)
            ]
            value, number = padded[..., *cut], numbered[*cut]
            found = hal.where(((value == y) | hal.isnan(value)) & (number >= 0), number, found)
        return found  # type: ignore[no-any-return]

    return y, places


def _max_pool_backward(rank: int, dy: Tensor, x: Tensor, places: Tensor) -> Tensor:
    # With the channels last, as jit keeps images.
    def flat(images: Tensor) -> Tensor:
        return images.reshape(*images.shape[:-rank], math.prod(images.shape[-rank:])).mT

    dy = flat(widened(dy))
    zeros = x.device.zeros((*dy.shape[:-2], math.prod(x.shape[-rank:]), dy.shape[-1]), dy.dtype)
    return hal.scatter(zeros, flat(places), dy, axis=-2, reduce="add").mT.reshape(x.shape)


def _windows(
    lengths: Sizes, counts: Sizes, size: Sizes, stride: Sizes, padding: Sizes, with_padding: bool
) -> list[list[Window]]:
    axes = []
    geometry = (each(sizes, len(lengths)) for sizes in (size, stride or size, padding))
    for length, count, taps, step, before in zip(lengths, counts, *geometry, strict=True):
        starts = range(-before, count * step - before, step)
        padded = [(start, min(start + taps, length + before)) for start in starts]
        inner = [(max(start, 0), min(end, length), end - start) for start, end in padded]
        axes.append(inner if with_padding else [(a, b, b - a) for a, b, _ in inner])
    return axes


def _adaptive_windows(lengths: Sizes, counts: Sizes) -> list[list[Window]]:
    bounds = (
        [(n * length // count, hal.ceil_div((n + 1) * length, count)) for n in range(count)]
        for length, count in zip(lengths, counts, strict=True)
    )
    return [[(start, end, end - start) for start, end in axis] for axis in bounds]


def _weighted_sums(x: Tensor, axis: int, terms: list[list[tuple[int, int]]]) -> Tensor:
    """Give each place along an axis the sum of its own terms: x at an index, over a divisor."""
    most = max(1, *map(len, terms))
    table = np.array([own + [(0, 0)] * (most - len(own)) for own in terms])
    divisors = table[..., 1].reshape(len(terms), most, *[1] * (-1 - axis))
    taken = hal.take(x, x.device.tensor(table[..., 0]), axis)
    shares = taken / x.device.tensor(np.maximum(divisors, 1), x.dtype)
    return hal.sum(hal.where(x.device.tensor(divisors > 0), shares, 0), axis)


def _means(x: Tensor, axes: list[list[Window]]) -> Tensor:
    for axis, windows in enumerate(axes, -len(axes)):
        terms = [[(n, divisor) for n in range(start, end)] for start, end, divisor in windows]
        x = _weighted_sums(widened(x), axis, terms)
    return x


def _spread(dy: Tensor, lengths: Sizes, axes: list[list[Window]]) -> Tensor:
    for axis, windows in enumerate(axes, -len(axes)):
        terms: list[list[tuple[int, int]]] = [[] for _ in range(lengths[axis])]
        for number, (start, end, divisor) in enumerate(windows):
            for place in range(start, end):
                terms[place].append((number, divisor))
        dy = _weighted_sums(widened(dy), axis, terms)
    return dy


def _undivided(axes: list[list[Window]]) -> list[list[Window]]:
    return [[(start, end, 1) for start, end, _ in windows] for windows in axes]


def _avg_pool(
    rank: int,
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    with_padding: bool,
    divisor: int | None,
    out_shape: Sizes,
) -> Any:
    if divisor:
        axes = _windows(x.shape[-rank:], out_shape[-rank:], size, stride, padding, False)
        return _means(x, _undivided(axes)) / divisor
    return hal.avg_pool(
        x if x.ndim == rank + 2 else x[None],
        each(size, rank),
        stride=each(stride or size, rank),
        padding=each(padding, rank),
        ceil_mode=ceil,
        count_padding=with_padding,
    ).reshape(out_shape)


def _avg_pool_backward(
    rank: int,
    dy: Tensor,
    x: Tensor,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    with_padding: bool,
    divisor: int | None,
) -> Any:
    axes = _windows(x.shape[-rank:], dy.shape[-rank:], size, stride, padding, with_padding)
    if divisor:
        return _spread(dy, x.shape, _undivided(axes)) / divisor
    return _spread(dy, x.shape, axes)


def _adaptive_avg_pool(rank: int, x: Tensor, out_shape: Sizes) -> Any:
    lengths, counts = x.shape[-rank:], out_shape[-rank:]
    if any(length % count for length, count in zip(lengths, counts, strict=True)):
        return _means(x, _adaptive_windows(lengths, counts))
    size = [length // count for length, count in zip(lengths, counts, strict=True)]
    return _avg_pool(rank, x, size, size, [0], False, False, None, out_shape)


def _adaptive_avg_pool_backward(rank: int, dy: Tensor, x: Tensor) -> Tensor:
    return _spread(dy, x.shape, _adaptive_windows(x.shape[-rank:], dy.shape[-rank:]))


def _max_pool_gradient(rank: int) -> Any:
    return lambda dy, x, size, stride, padding, dilation, ceil, places: _max_pool_backward(
        rank, dy, x, places
    )


_BY_RANK: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _rank in (2, 3):
    for _name, _function in _BY_RANK.items():
        row(_name.format(_rank), when=is_floating)(functools.partial(_function, _rank))
    row(f"max_pool{_rank}d_with_indices_backward")(_max_pool_gradient(_rank))
