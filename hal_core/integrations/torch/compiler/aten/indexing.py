"""Reading and writing by integer tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

import hal_core as hal
from hal_core import Device, Tensor
from hal_core.integrations._sampling import grid_sample
from hal_core.integrations.torch.compiler.aten.maps import as_element
from hal_core.integrations.torch.compiler.aten.table import cast, row, widened, with_axis

_REDUCTIONS = {"sum": "add", "mean": "add", "amax": "max", "amin": "min"}


def _unwrapped(indices: Tensor, size: int) -> Tensor:
    """Put negative indices out of range, for operators in which torch refuses them."""
    return hal.where(indices < 0, size, indices)


@row("embedding")
def _embedding(table: Tensor, indices: Tensor) -> Tensor:
    return hal.take(table, _unwrapped(indices, len(table)), 0)


@row("index_select")
def _index_select(x: Tensor, axis: int, indices: Tensor, out_shape: Sequence[int]) -> Tensor:
    x = with_axis(x)
    return hal.take(x, _unwrapped(with_axis(indices), x.shape[axis]), axis).reshape(out_shape)


@row("gather")
def _gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    x, places = with_axis(x), with_axis(indices)
    x = x[*(slice(None if n == axis % x.ndim else size) for n, size in enumerate(places.shape))]
    return hal.take_along_axis(x, _unwrapped(places, x.shape[axis]), axis).reshape(indices.shape)


def _scattered(x: Tensor, axis: int, indices: Tensor, updates: Any, reduce: str | None) -> Tensor:
    if not indices.size:
        return x
    target, indices = with_axis(x), with_axis(indices)
    if not isinstance(updates, Tensor):
        number = x.device.full((), as_element(updates, x.dtype), x.dtype)
        updates = hal.broadcast_to(number, indices.shape)
    indices = _unwrapped(indices, target.shape[axis])
    result = hal.scatter(target, indices, with_axis(updates), axis=axis, reduce=reduce)
    return result.reshape(x.shape)


@row("scatter.src scatter.value")
def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Any) -> Tensor:
    return _scattered(x, axis, indices, updates, None)


@row("scatter_add")
def _scatter_add(x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    return _scattered(widened(x), axis, indices, widened(updates), "add")


@row("scatter_reduce.two", when=lambda arguments: arguments["reduce"] in _REDUCTIONS)
def _scatter_reduce(
    x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduce: str, include_self: bool
) -> Any:
    x, updates = widened(x), widened(updates)
    if not include_self:  # Any one of the updates is a fit start for the greatest or the least.
        x = _scatter(x, axis, indices, 0 if _REDUCTIONS[reduce] == "add" else updates)
    result = _scattered(x, axis, indices, updates, _REDUCTIONS[reduce])
    if reduce != "mean":
        return result
    counts = x.device.full(x.shape, int(include_self), x.dtype)
    counts = hal.maximum(_scattered(counts, axis, indices, 1, "add"), 1)
    return result // counts if x.dtype.kind in "iu" else result / counts


@row("grid_sampler_2d grid_sampler_3d")
def _grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return grid_sample(x, widened(grid), *names, aligned)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_no_mask(arguments: dict[str, Any]) -> bool:
    return not any(map(_is_mask, arguments["indices"]))


def _can_put(arguments: dict[str, Any]) -> bool:
    """How many elements a mask selects is unknown, so it can only be given one value."""
    given = [index for index in arguments["indices"] if index is not None]
    return _has_no_mask(arguments) or (len(given) == 1 and not arguments["values"].ndim)


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@row("index.Tensor _unsafe_index.Tensor", when=_has_no_mask)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_subscript(indices)]


@row("index_put _unsafe_index_put", when=_can_put)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, device: Device
) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given, values = [index for index in indices if index is not None], cast(values, x.dtype)
    if given[0].dtype.kind in "bu":
        mask = cast(given[0], "bool")[..., *[None] * (x.ndim - axes[0] - given[0].ndim)]
        return hal.where(mask, x + values if accumulate else values, x)
    if not accumulate:
        result = hal.copy(x)
        result[_subscript(indices)] = values
        return result
    # The indexed axes are taken as one, in front.
    order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
    moved = widened(x).transpose(order)
    indexed, rest = moved.shape[: len(axes)], moved.shape[len(axes) :]
    places = device.arange(math.prod(indexed)).reshape(indexed)[*given]
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    shape = (*rest[:before], *places.shape, *rest[before:])
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    end = before + places.ndim
    updates = hal.broadcast_to(widened(values), shape)
    updates = updates.transpose(*range(before, end), *range(before), *range(end, len(shape)))
    spread = hal.broadcast_to(places.reshape(places.size, *[1] * len(rest)), (places.size, *rest))
    flat = moved.reshape(math.prod(indexed), *rest)
    result = hal.scatter(flat, spread, updates.reshape(spread.shape), reduce="add")
    return result.reshape(moved.shape).transpose([order.index(axis) for axis in range(x.ndim)])
