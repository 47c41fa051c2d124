"""The shapes and strides of views, by NumPy's rules. Strides and offsets are in elements."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from hal_core.contract import ArgumentError, TensorSpec
from hal_core.contract._arguments import as_integer, as_integers, as_shape

Sizes: TypeAlias = tuple[int, ...]


class OutOfRangeError(ArgumentError, IndexError):
    """An IndexError too, as in NumPy."""


def is_array(item: object) -> bool:
    """Say whether a part of an index lists places, so that it selects a copy and no view."""
    if hasattr(item, "__dlpack__"):  # Another library's array without axes counts as an integer.
        return not hasattr(item, "__index__") or getattr(item, "ndim", 1) > 0
    return isinstance(item, list | tuple | range)


def indexed(spec: TensorSpec, index: Any) -> tuple[Sizes, Sizes, int]:
    """Return the shape, strides and offset that integers, slices, None and `...` select."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [place for place, item in enumerate(items) if item is Ellipsis]
    spare = spec.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if len(gaps) > 1 or spare < 0:
        raise OutOfRangeError(f"{index!r} has too many parts for a tensor of shape {spec.shape}.")
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [slice(None)] * spare
    axes = zip(spec.shape, spec.strides, strict=True)
    shape, strides, offset = [], [], 0
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = next(axes)
        if isinstance(item, slice):
            try:
                chosen = range(*item.indices(size))
            except (TypeError, ValueError) as error:
                raise ArgumentError(f"{item!r} is no valid slice: {error}.") from None
            shape.append(len(chosen))
            strides.append(stride * chosen.step if len(chosen) > 1 else stride)
            offset += stride * chosen.start
        else:
            place = as_integer(item, "An index that is no slice, None or `...`")
            if not -size <= place < size:
                raise OutOfRangeError(f"Index {place} is outside an axis of size {size}.")
            offset += stride * (place % size)
    return as_shape(shape), tuple(strides), 0 if 0 in shape else offset


def transposed(spec: TensorSpec, axes: tuple[Any, ...]) -> tuple[Sizes, Sizes]:
    """Return the shape and strides with the axes in this order, or else reversed."""
    ndim = spec.ndim
    order = list(reversed(range(ndim)))
    if axes and axes[0] is not None:
        given = as_integers(axes[0] if len(axes) == 1 else axes, "transpose: the order")
        order = [axis + ndim if axis < 0 else axis for axis in given]
        if sorted(order) != list(range(ndim)):
            raise ArgumentError(f"transpose: {given} must name each of the {ndim} axes once.")
    return tuple(spec.shape[axis] for axis in order), tuple(spec.strides[axis] for axis in order)


def resolve_shape(spec: TensorSpec, sizes: tuple[Any, ...]) -> Sizes:
    """Return `reshape`'s argument with its -1 worked out."""
    given = as_integers(sizes[0] if len(sizes) == 1 else sizes, "reshape: the shape")
    shape = given
    known = math.prod(size for size in given if size != -1)
    if given.count(-1) == 1 and known > 0:
        shape = tuple(spec.size // known if size == -1 else size for size in given)
    if min(shape, default=0) < 0 or math.prod(shape) != spec.size:
        raise ArgumentError(
            f"reshape: {given} cannot hold the {spec.size} elements of {spec.shape}."
        )
    return as_shape(shape)
