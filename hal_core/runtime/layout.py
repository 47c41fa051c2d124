"""A tensor's form without its data, as one shared object that is cheap to hash."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import MAX_ALIGNMENT, ArgumentError, BoundedCache, TensorSpec, dense_strides
from hal_core.runtime.dtypes import DType
from hal_core.runtime.pool import block_size

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

MOST_AXES = 32
MOST_BYTES = 1 << 62


class Layout:
    """Compared by identity: two equal ones only cost a second plan. Make them with `layout_of`."""

    __slots__ = (
        "block_bytes",
        "device",
        "extent",
        "is_dense",
        "nbytes",
        "order",
        "spec",
        "strides",
    )

    def __init__(self, device: Device, spec: TensorSpec) -> None:
        self.device = device
        self.spec = spec
        self.strides = tuple(stride * spec.dtype.itemsize for stride in spec.strides)
        self.nbytes = spec.nbytes
        self.extent = spec.extent
        self.block_bytes = block_size(self.nbytes)
        self.order = memory_order(spec.shape, spec.strides)
        self.is_dense = spec.is_dense(self.order)


_layouts: BoundedCache[tuple[Any, ...], Layout] = BoundedCache(8192)


def layout_of(
    device: Device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, alignment: int
) -> Layout:
    """Return the layout with these strides, in elements."""
    key = (device, shape, strides, dtype, alignment)
    found = _layouts.get(key)
    if found is None:
        spec = TensorSpec(shape=shape, strides=strides, dtype=dtype, alignment=alignment)
        found = _layouts.put(key, Layout(device, spec))
    return found


def dense_layout(
    device: Device, shape: tuple[int, ...], dtype: DType, order: Sequence[int] | None = None
) -> Layout:
    """Return the layout of a new tensor whose axes lie in `order`."""
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MOST_BYTES:
        raise ArgumentError(f"The shape {shape} has more elements than any memory can address.")
    alignment = min(device._open().context.alignment, MAX_ALIGNMENT)
    return layout_of(device, shape, dense_strides(shape, order), dtype, alignment)


def alignment_of(place: int) -> int:
    """Return the greatest power of two, up to the most that matters, that divides `place`."""
    place |= MAX_ALIGNMENT
    return place & -place


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the axes from outermost to innermost; those with no say keep their places."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


def as_flag(value: object, what: str) -> bool:
    """Return a true bool, or raise: the text "false" would otherwise count as true."""
    if isinstance(value, bool | np.bool_) or (type(value) is int and value in (0, 1)):
        return bool(value)
    raise ArgumentError(f"{what} is {value!r}, but must be True or False.")


def as_integer(value: Any, what: str) -> int:
    """Return a true integer, or raise."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentError(f"{what} is {value!r}, but must be an integer.")


def as_integers(value: Any, what: str) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple."""
    listed = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    try:
        return tuple(as_integer(item, what) for item in (value if listed else (value,)))
    except ArgumentError:
        raise ArgumentError(
            f"{what} is {value!r}, but must be an integer or a sequence of integers."
        ) from None


def as_shape(value: Any, what: str = "The shape") -> tuple[int, ...]:
    """Return a valid shape, or raise."""
    shape = as_integers(value, what)
    if len(shape) > MOST_AXES or any(not 0 <= size < MOST_BYTES for size in shape):
        raise ArgumentError(
            f"{what} is {shape}, but must have at most {MOST_AXES} sizes, each from 0 to 2**62."
        )
    return shape
