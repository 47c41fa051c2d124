"""`t[index]` with integer tensors or arrays, and `t[index] = value`, by NumPy's rules."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hal_core.contract import ArgumentError
from hal_core.contract._arguments import read_array
from hal_core.contract._arrays import as_dtype
from hal_core.contract.specs import reshaped_strides
from hal_core.ops import functions, indexing
from hal_core.ops.elementwise import copy
from hal_core.ops.mapping import mapper, same
from hal_core.ops.operands import as_tensor, is_number, number_operand
from hal_core.ops.shapes import broadcast_to
from hal_core.runtime.tensors.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.tensors.indexing import OutOfRangeError, is_array
from hal_core.runtime.tensors.tensor import Tensor, view_of


class _Selection(NamedTuple):
    """A view whose first axes are those that arrays index, with one index into them all."""

    view: Tensor
    axes: int
    indices: Tensor
    place: int
    """Where the indices' axes belong among the others in the result."""


def select(x: Tensor, items: tuple[Any, ...]) -> Tensor:
    """Return `x[items]`, where some item is an array."""
    view, axes, indices, place = _selection(x, items)
    flat = view.reshape(math.prod(view.shape[:axes]), *view.shape[axes:])
    if place:  # So that the result is contiguous.
        flat = flat.transpose(*range(1, place + 1), 0, *range(place + 1, flat.ndim))
    return indexing.take(flat, indices, place)


def assign(x: Tensor, items: tuple[Any, ...], value: Any) -> None:
    """Do `x[items] = value`."""
    check_writable(view_of(x), "The tensor that is assigned to")
    if len(items) == 1 and isinstance(mask := items[0], Tensor) and mask.dtype.kind == "b":
        if mask.shape != x.shape[: mask.ndim] or not is_number(value):
            raise ArgumentError(
                f"A bool tensor as an index must have the first axes of {x.shape}, and be assigned "
                "a number. Otherwise use `hal.where`."
            )
        mask = mask[..., *[None] * (x.ndim - mask.ndim)]
        number = number_operand(value, x.dtype, "The value")
        functions.where(
            copy(mask) if overlap(view_of(mask), view_of(x)) else mask, number, x, out=x
        )
    elif not any(map(is_array, items)):
        _fill(x[items], value)
    else:
        _scatter(_selection(x, items), value)


def _fill(target: Tensor, value: Any) -> None:
    if is_number(value):
        number = number_operand(value, target.dtype, "The value")
        mapper(1, "fill").run((number,), (same, None), target, None)
        return
    source = _on_device_of(target, value)
    if overlap(view_of(source), view_of(target)):
        if is_same_view(view_of(source), view_of(target)) and source.dtype == target.dtype:
            return  # The end of `t[i] += v`.
        source = copy(source)
    functions.astype(_stretched(source, target.shape), target.dtype, out=target)


def _scatter(selection: _Selection, value: Any) -> None:
    view, axes, indices, place = selection
    rest, count = view.shape[axes:], indices.ndim
    updates = view.device.empty((*indices.shape, *rest), view.dtype)
    order = (*range(count, count + place), *range(count), *range(count + place, updates.ndim))
    _fill(updates.transpose(order), value)
    shape = (math.prod(view.shape[:axes]), *rest)
    flat = view.reshape(shape)
    spread = broadcast_to(
        copy(indices).reshape(indices.size, *[1] * len(rest)), (indices.size, *rest)
    )
    indexing.scatter(flat, spread, updates.reshape(spread.shape), out=flat)
    if reshaped_strides(view_of(view).layout.spec, shape) is None:
        copy(flat.reshape(view.shape), out=view)


def _selection(x: Tensor, items: tuple[Any, ...]) -> _Selection:
    parts: list[Any] = []
    masks = {}
    for item in items:
        if is_array(item) and isinstance(item, list | tuple | range | np.ndarray):
            array: Any = read_array(item, "An index")
            if array.dtype == bool and array.ndim:
                masks[len(parts)] = array.shape
                parts += array.nonzero()
            else:
                parts.append(array if array.size else array.astype("int64"))
        else:
            parts.append(as_tensor(item, "An index", None) if is_array(item) else item)
    view = x[tuple(slice(None) if is_array(part) else part for part in parts)]
    # An integer adds no axis, `...` all that are left over, and any other part one.
    plain = [part is None or isinstance(part, slice) for part in parts]
    adds = [is_plain or is_array(part) for part, is_plain in zip(parts, plain, strict=True)]
    widths = [
        view.ndim - sum(adds) if part is Ellipsis else int(added)
        for part, added in zip(parts, adds, strict=True)
    ]
    arrays = {sum(widths[:n]): part for n, part in enumerate(parts) if is_array(part)}
    for n, shape in masks.items():
        if view.shape[sum(widths[:n]) :][: len(shape)] != shape:
            raise OutOfRangeError(f"A bool index of shape {shape} does not fit shape {x.shape}.")
    advanced = [n for n, part in enumerate(parts) if not plain[n] and part is not Ellipsis]
    together = advanced[-1] - advanced[0] < len(advanced)
    index, length = None, 1
    for axis, array in arrays.items():
        size, array = view.shape[axis], _checked(array, view.shape[axis], x)
        if index is not None:
            sizes = (number_operand(n, as_dtype("int64"), "A size") for n in (length, size))
            array = mapper(4, "index").run((index, array, *sizes), (_combined, None), None, None)
        index, length = array, length * size
    assert index is not None
    others = (axis for axis in range(view.ndim) if axis not in arrays)
    return _Selection(view.transpose(*arrays, *others), len(arrays), index, min(arrays) * together)


def _checked(indices: Any, size: int, x: Tensor) -> Tensor:
    if indices.dtype.kind not in "iu":
        advice = " Use `hal.where`, or a NumPy array." if indices.dtype.kind == "b" else ""
        raise ArgumentError(f"An index is {indices.dtype}, but must hold integers.{advice}")
    if isinstance(indices, Tensor):
        return indices
    for place in (indices.min(), indices.max()) if indices.size else ():
        if not -size <= int(place) < size:
            raise OutOfRangeError(f"Index {place} is outside an axis of size {size}.")
    return x.device.tensor(indices, "int64")


def _combined(outer: Any, inner: Any, outer_size: Any, inner_size: Any) -> Any:
    """Return the index into two axes taken as one, which is out of range if either is."""
    valid = [(i >= -n) & (i < n) for i, n in ((outer, outer_size), (inner, inner_size))]
    flat = outer % outer_size * inner_size + inner % inner_size
    return (valid[0] & valid[1]).where(flat, outer_size * inner_size)


def _on_device_of(target: Tensor, value: Any) -> Tensor:
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return as_tensor(value, "The value", None)
    array = read_array(value, "The value")
    return target.device.tensor(array, target.dtype)


def _stretched(source: Tensor, shape: tuple[int, ...]) -> Tensor:
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = source[0]
    return broadcast_to(source, shape)
