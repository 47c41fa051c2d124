"""Views, copies and new tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

import hal_core as hal
from hal_core import Device, Tensor
from hal_core.integrations.torch.compiler.aten.maps import as_element, converted
from hal_core.integrations.torch.compiler.aten.table import along, cast, row

Sizes = Sequence[int]


@row("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims", is_view=True)
def _reshape(x: Tensor, out_shape: Sizes) -> Tensor:
    return x.reshape(out_shape)


@row("alias detach", is_view=True)
@row("clone lift_fresh_copy")
def _same(x: Tensor) -> Tensor:
    return x  # No value is ever written, and one that leaves a part is copied.


@row("permute", is_view=True)
def _permute(x: Tensor, axes: Sizes) -> Tensor:
    return x.transpose(axes)


@row("t", is_view=True)
def _reverse_axes(x: Tensor) -> Tensor:
    return x.T


@row("expand", is_view=True)
def _expand(x: Tensor, out_shape: Sizes) -> Tensor:
    return x if x.shape == out_shape else hal.broadcast_to(x, out_shape)


@row("prims:broadcast_in_dim", is_view=True)
def _broadcast_in_dim(x: Tensor, shape: Sizes, axes: Sizes) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return hal.broadcast_to(x.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)


@row("slice.Tensor", is_view=True)
def _slice(x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[along(x, axis, slice(start, end, step))]


@row("select.int", is_view=True)
def _select(x: Tensor, axis: int, index: int) -> Tensor:
    return x[along(x, axis, index)]


@row("diagonal", is_view=True)
def _diagonal(x: Tensor, offset: int, first: int, second: int, out_shape: Sizes) -> Tensor:
    axes = first % x.ndim, second % x.ndim
    x = x.transpose(*(n for n in range(x.ndim) if n not in axes), *axes)
    rows, columns = x.shape[-2:]
    flat = x.reshape(*x.shape[:-2], rows * columns)
    return flat[..., max(offset, -offset * columns) :: columns + 1][..., : out_shape[-1]]


@row("unfold", is_view=True)
def _unfold(x: Tensor, axis: int, size: int, step: int, out_shape: Sizes, device: Device) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    axis %= x.ndim
    places = device.arange(out_shape[axis])[:, None] * step + device.arange(size)
    others = (n for n in range(x.ndim + 1) if n != axis + 1)
    return hal.take(x, places, axis).transpose(*others, axis + 1)


def _is_whole_storage(arguments: dict[str, Any]) -> bool:
    x = arguments["self"]
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    fills = statically_known_true(x.untyped_storage().nbytes() == x.numel() * x.element_size())
    return bool(fills and statically_known_true(last + 1 == x.numel()))


@row("as_strided", is_view=True, when=_is_whole_storage)
def _as_strided(
    x: Tensor, shape: Sizes, strides: Sizes, offset: int | None, x_strides: Sizes, device: Device
) -> Tensor:
    flat = x.transpose(_memory_order(x_strides)).reshape(-1)[offset:]
    order = _memory_order(strides)
    sizes = [shape[axis] for axis in order]
    if all(shape[a] == 1 or strides[a] == math.prod(sizes[n + 1 :]) for n, a in enumerate(order)):
        dense = flat[: math.prod(shape)].reshape(sizes)
        return dense.transpose([order.index(axis) for axis in range(len(order))])
    places = device.zeros((), "int64")
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + device.arange(size) * stride
    return hal.take(flat, places, 0)


def _memory_order(strides: Sizes) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@row("flip")
def _flip(x: Tensor, axes: Sizes) -> Tensor:
    flipped = {axis % max(x.ndim, 1) for axis in axes}
    return hal.copy(x[*(slice(None, None, -1 if n in flipped else 1) for n in range(x.ndim))])


@row("repeat")
def _repeat(x: Tensor, counts: Sizes, out_shape: Sizes) -> Tensor:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    spread = x.reshape([n for size in shape for n in (1, size)])
    tiled = hal.broadcast_to(spread, [n for pair in zip(counts, shape, strict=True) for n in pair])
    return tiled.reshape(out_shape)


@row("cat")
def _cat(tensors: Sequence[Tensor], axis: int, out_dtype: Any) -> Tensor:
    # Torch lets a tensor of shape (0,) join any other.
    parts = [cast(x, out_dtype) for x in tensors if x.size or x.ndim > 1]
    return hal.concat(parts or tensors, axis)


@row("constant_pad_nd")
def _pad(x: Tensor, widths: Sizes, value: float, out_shape: Sizes, device: Device) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2)
    pairs += reversed(list(zip(widths[::2], widths[1::2], strict=True)))
    x = x[*(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, pairs, strict=True))]
    if not x.size:
        return device.full(out_shape, as_element(value, x.dtype), x.dtype)
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return hal.pad(x, pairs, value=as_element(value, x.dtype)) if x.ndim else x


@row("copy")
def _copy(x: Tensor, source: Tensor) -> Tensor:
    source = source.reshape(source.shape[max(source.ndim - x.ndim, 0) :])
    return _expand(converted(source, x.dtype), x.shape)


@row("copy_")
def _copy_into(x: Tensor, source: Tensor) -> Tensor:
    return hal.copy(_copy(x, source), out=x)


@row("slice_scatter")
def _slice_scatter(
    x: Tensor, source: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    result = hal.copy(x)
    result[along(x, axis, slice(start, end, step))] = source
    return result


@row("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, axis: int, index: int) -> Tensor:
    result = hal.copy(x)
    result[along(x, axis, index)] = source
    return result


@row("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = first % x.ndim, second % x.ndim
    order = [*(n for n in range(x.ndim) if n not in axes), *axes]
    result = hal.copy(x.transpose(order), order="C")
    _diagonal(result, offset, -2, -1, source.shape)[...] = source
    return result.transpose([order.index(axis) for axis in range(x.ndim)])


@row("empty.memory_format empty_strided empty_permuted")
def blank(out_shape: Sizes, out_dtype: Any, device: Device) -> Tensor:
    """Return a tensor whose contents do not matter."""
    return device.zeros(out_shape, out_dtype)


@row("scalar_tensor")
def _filled(value: float, out_shape: Sizes, out_dtype: Any, device: Device) -> Tensor:
    return device.full(out_shape, as_element(value, out_dtype), out_dtype)


@row("full")
def _full(shape: Sizes, value: float, out_dtype: Any, device: Device) -> Tensor:
    return _filled(value, shape, out_dtype, device)


@row("full_like")
def _full_like(x: Tensor, value: float, out_dtype: Any, device: Device) -> Tensor:
    return _filled(value, x.shape, out_dtype, device)


@row("arange.start_step")
def _arange(
    start: float, end: float, step: float, out_shape: Sizes, out_dtype: Any, device: Device
) -> Any:
    if out_dtype.kind in "iu" or (isinstance(start, int) and isinstance(step, int)):
        return _iota(out_shape[0], int(start), int(step), device)
    wide = out_dtype if out_dtype.itemsize > 2 else "float32"
    return device.arange(out_shape[0], dtype=wide) * step + start


@row("prims:iota")
def _iota(length: int, start: int, step: int, device: Device) -> Tensor:
    return device.arange(start, start + length * step, step)
