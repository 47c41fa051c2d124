"""Filling a view from an array or from a view on any device, by whichever route there is."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, TensorSpec
from hal_core.contract._arguments import as_shape
from hal_core.contract._arrays import DType, as_dtype, is_float
from hal_core.contract.specs import memory_order
from hal_core.runtime.copies import with_host
from hal_core.runtime.copies.on_device import copy_step
from hal_core.runtime.copies.with_host import download, upload
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.streams.compute import compute_views
from hal_core.runtime.streams.recording import forbid_during_capture
from hal_core.runtime.streams.state import StreamState, Submitted, stream_for
from hal_core.runtime.tensors.aliasing import is_same_view, overlap
from hal_core.runtime.tensors.layout import dense_layout, dense_like
from hal_core.runtime.tensors.view import View, new_view


def from_array(array: NDArray[Any], dtype: Any, stream: StreamState) -> View:
    """Return a copy of an array on the stream's device."""
    dtype = as_dtype(array.dtype if dtype is None else dtype)
    order = memory_order(array.shape, array.strides)
    layout = dense_layout(stream.device, as_shape(array.shape), dtype, order)
    on_host = stream.queue.context.host_accessible
    # Before the values are scanned, since a view of little memory may have any number of them.
    view = new_view(layout, None if on_host else stream.direct)
    if not holds(dtype, array):
        raise ArgumentError(f"tensor: the values lie outside the range of {dtype.name}.")
    if on_host:
        # Written at once, so that no other stream ever has to wait for it.
        with_host.use_on_host(view, lambda target: with_host.assign(target, array), writes=True)
    else:
        upload(view, array, stream)
    return view


def move(view: View, target: DeviceState, stream: StreamState | None) -> View:
    """Return a copy on another device, or the view itself if it is already there."""
    if target is view.layout.device:
        return view
    moved = new_view(dense_like(view.layout, target), None)
    copy_into(moved, view, stream)
    return moved


def duplicate(view: View, stream: StreamState, order: tuple[int, ...] | None = None) -> View:
    """Return a dense copy on the same device, through the host if no entry can make it."""
    layout = dense_layout(stream.device, view.layout.spec.shape, view.layout.spec.dtype, order)
    if not layout.nbytes:
        return new_view(layout, None)
    step = copy_step(view.layout, layout)
    if step is not None:
        return compute_views(step, [layout], (view, None), (), stream)[0]
    copy = new_view(layout, stream.direct)
    upload(copy, download(view), stream)
    return copy


def copy_into(
    destination: View, source: View | NDArray[Any], given: StreamState | None
) -> tuple[DeviceState, Submitted]:
    """Queue a copy, and return the device that does it with what to wait for."""
    target = destination.layout.device
    if not isinstance(source, View):
        check_fit(destination.layout.spec, source.shape, as_dtype(source.dtype), source)
        return target, upload(destination, source, stream_for(target, given))
    origin, spec = source.layout.device, source.layout.spec
    check_fit(destination.layout.spec, spec.shape, spec.dtype)
    # The accelerator's stream does the copy; the user's may be of either device.
    worker = origin if target.is_host else target
    stream = given if given and given.device in (origin, target) else stream_for(worker, given)
    if not spec.size:
        return stream.device, []
    if origin is target:
        return target, _copy_within(destination, source, stream)
    forbid_during_capture("A copy between devices")
    direct = (origin.is_host or target.is_host) and stream.device is worker
    if direct and with_host.lie_alike(destination.layout, source.layout):
        return worker, with_host.copy_across(destination, source, stream)
    stream = stream if stream.device is target else stream_for(target)
    return target, upload(destination, download(source), stream)


def holds(dtype: DType, array: NDArray[Any]) -> bool:
    """Say whether an array's values lie in the range of a type."""
    """Say whether an integer type has room for these values."""
    if dtype.kind not in "iu" or not array.size or np.can_cast(array.dtype, dtype):
        return True
    limits = np.iinfo(dtype)
    return bool(limits.min - 1 < array.min().item() and array.max().item() < limits.max + 1)


def check_fit(
    destination: TensorSpec,
    shape: tuple[int, ...],
    dtype: DType,
    values: NDArray[Any] | None = None,
) -> None:
    """Raise unless `copy_from` may take this source."""
    if shape != destination.shape:
        raise ArgumentError(
            f"copy_from: the source has shape {shape}, but the destination {destination.shape}."
        )
    wanted = destination.dtype
    if is_float(wanted) or np.can_cast(dtype, wanted):
        return
    if values is None or not {dtype.kind, wanted.kind} <= {"i", "u"} or not holds(wanted, values):
        raise ArgumentError(
            f"copy_from: {wanted.name} cannot hold the source's {dtype.name} values. Convert "
            "them first, with `astype` or `hal.copy`."
        )


def _copy_within(destination: View, source: View, stream: StreamState) -> Submitted:
    if overlap(destination, source) and not is_same_view(destination, source):
        source = duplicate(source, stream, destination.layout.order)
    step = copy_step(source.layout, destination.layout)
    if step is None:
        return upload(destination, download(source), stream)
    return stream.submit(step, (source.buffer, None, destination.buffer), [source], [destination])
