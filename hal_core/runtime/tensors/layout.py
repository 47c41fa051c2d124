"""A tensor's form without its data, as one shared object that is cheap to hash."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hal_core.contract import MAX_ALIGNMENT, BoundedCache, TensorSpec, dense_strides
from hal_core.contract._arguments import check_size
from hal_core.contract._arrays import DType
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.pool import block_size


class Layout:
    """Compared by identity: two equal ones only cost a second plan. Make them with `layout_of`."""

    __slots__ = (
        "block_bytes",
        "device",
        "extent",
        "is_dense",
        "nbytes",
        "order",
        "signature",
        "spec",
    )

    def __init__(self, device: DeviceState, spec: TensorSpec) -> None:
        self.device = device
        self.spec = spec
        self.nbytes = spec.nbytes
        self.extent = spec.extent
        self.block_bytes = block_size(self.nbytes)
        self.order = spec.order
        self.is_dense = spec.is_dense(self.order)
        self.signature = device, spec.shape, spec.strides, spec.dtype, min(spec.alignment, 16)
        """`layout_of`'s arguments, less the alignment that NumPy's arrays have only by chance."""


_layouts: BoundedCache[tuple[Any, ...], Layout] = BoundedCache(8192)


def layout_of(
    device: DeviceState,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    alignment: int,
) -> Layout:
    """Return the layout with these strides, in elements."""
    key = (device, shape, strides, dtype, alignment)
    found = _layouts.get(key)
    if found is None:
        spec = TensorSpec(shape=shape, strides=strides, dtype=dtype, alignment=alignment)
        found = _layouts.put(key, Layout(device, spec))
    return found


def dense_layout(
    device: DeviceState, shape: tuple[int, ...], dtype: DType, order: Sequence[int] | None = None
) -> Layout:
    """Return the layout of a new tensor whose axes lie in `order`."""
    check_size(shape, dtype)
    alignment = min(device.context.alignment, MAX_ALIGNMENT)
    return layout_of(device, shape, dense_strides(shape, order), dtype, alignment)


def dense_like(layout: Layout, device: DeviceState | None = None) -> Layout:
    """Return the layout of a copy whose axes lie in the same order, here or on another device."""
    return dense_layout(device or layout.device, layout.spec.shape, layout.spec.dtype, layout.order)
