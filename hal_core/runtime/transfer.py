"""Filling a tensor: with zeros, from an array, or from a tensor on any device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError
from hal_core.runtime.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.compute import compute
from hal_core.runtime.copying import copy_step
from hal_core.runtime.dtypes import DType, as_dtype, is_float
from hal_core.runtime.event import Event
from hal_core.runtime.host_copies import (
    assign,
    copy_across,
    download,
    lie_alike,
    upload,
    use_on_host,
)
from hal_core.runtime.interchange import as_tensor, host_view
from hal_core.runtime.lane import Step
from hal_core.runtime.layout import (
    Layout,
    as_shape,
    dense_layout,
    memory_order,
)
from hal_core.runtime.ordering import (
    raise_if_spoiled,
    wait_for_writers,
)
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor, new_tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device


def zeros(layout: Layout, stream: Stream) -> Tensor:
    """Return a new tensor of zeros."""
    nbytes = layout.nbytes
    if not nbytes:
        return new_tensor(layout, stream._lane)
    step = Step("zeros", "core:fill", lambda native, buffers, _: native.fill(buffers[0], 0, nbytes))
    return compute(step, layout, (), None, stream)


def tensor_from(device: Device, source: Any, dtype: Any, stream: Stream) -> Tensor:
    """Implement `Device.tensor`."""
    forbid_during_capture("A copy from the host", stream._recording)
    array = _as_array(source, "tensor: the array")
    dtype = as_dtype(array.dtype if dtype is None else dtype)
    if not _holds(dtype, array):
        raise ArgumentError(f"tensor: the values lie outside the range of {dtype.name}.")
    order = memory_order(array.shape, array.strides)
    layout = dense_layout(device, as_shape(array.shape), dtype, order)
    lane = stream._lane
    if lane.opened.context.host_accessible:
        # Written at once, so that no other stream ever has to wait for it.
        tensor = new_tensor(layout, None)
        use_on_host(tensor, lambda view: assign(view, array), writes=True)
    else:
        tensor = new_tensor(layout, stream._direct)
        upload(tensor, array, stream)
    return tensor


def move(tensor: Tensor, spec: Any, stream: Stream | None) -> Tensor:
    """Implement `Tensor.to`."""
    from hal_core.runtime.device import device

    target = device(spec)
    if target is tensor.device:
        return tensor
    moved = new_tensor(dense_layout(target, tensor.shape, tensor.dtype, tensor._layout.order), None)
    copy_into(moved, tensor, stream)
    return moved


def duplicate(tensor: Tensor, stream: Stream, order: tuple[int, ...] | None = None) -> Tensor:
    """Return a dense copy on the same device, through the host if no entry can make it."""
    layout = dense_layout(tensor.device, tensor.shape, tensor.dtype, order)
    if not layout.nbytes:
        return new_tensor(layout, None)
    step = copy_step(tensor._layout, layout)
    if step is not None:
        return compute(step, layout, (tensor, None), None, stream)
    copy = new_tensor(layout, stream._direct)
    upload(copy, download(tensor), stream)
    return copy


def copy_into(destination: Tensor, source: Any, stream: Stream | None) -> Event:
    """Implement `Tensor.copy_from`."""
    check_writable(destination, "copy_from: the destination")
    what = "copy_from: the source"
    if not isinstance(source, Tensor):
        if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
            source = as_tensor(source, what, stream, for_any_stream=True)
        if not isinstance(source, Tensor) or source.device._is_host:
            array = _as_array(source, what)
            _check_fit(destination, array.shape, as_dtype(array.dtype), array)
            return upload(destination, array, destination.device._stream_or_current(stream))
    _check_fit(destination, source.shape, source.dtype)
    # The accelerator's stream does the copy; the user's may be of either device.
    worker = source.device if destination.device._is_host else destination.device
    if isinstance(stream, Stream) and stream.device in (source.device, destination.device):
        chosen = stream
    else:
        chosen = worker._stream_or_current(stream)
    if not destination.nbytes:
        return Event(chosen.device, [])
    if source.device is destination.device:
        return _copy_within(destination, source, chosen)
    forbid_during_capture("A copy between devices", chosen._recording)
    on_host = source.device._is_host or destination.device._is_host
    if on_host and chosen.device is worker and lie_alike(destination._layout, source._layout):
        return copy_across(destination, source, chosen)
    if chosen.device is not destination.device:
        chosen = destination.device._stream_or_current(None)
    return upload(destination, download(source), chosen)


def _as_array(source: Any, what: str) -> NDArray[Any]:
    """Return the values once queued writes to them have ended, with no copy where possible."""
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
        tensor = as_tensor(source, what, None, for_any_stream=True)
        if not tensor.device._is_host:
            return download(tensor)
        array = host_view(tensor)
    else:
        try:
            array = np.asarray(source)
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentError(f"{what} cannot be read as numbers: {error}") from error
        tensor = as_tensor(array, what, None)
    wait_for_writers(tensor._record)
    raise_if_spoiled(tensor._record)
    return array


def _holds(dtype: DType, array: NDArray[Any]) -> bool:
    """Say whether an integer type has room for these values."""
    if dtype.kind not in "iu" or not array.size or np.can_cast(array.dtype, dtype):
        return True
    limits = np.iinfo(dtype)
    return bool(limits.min - 1 < array.min().item() and array.max().item() < limits.max + 1)


def _check_fit(
    destination: Tensor, shape: tuple[int, ...], dtype: DType, values: NDArray[Any] | None = None
) -> None:
    if shape != destination.shape:
        raise ArgumentError(
            f"copy_from: the source has shape {shape}, but the destination {destination.shape}."
        )
    wanted = destination.dtype
    if is_float(wanted) or np.can_cast(dtype, wanted):
        return
    if values is None or not {dtype.kind, wanted.kind} <= {"i", "u"} or not _holds(wanted, values):
        raise ArgumentError(
            f"copy_from: {wanted.name} cannot hold the source's {dtype.name} values. Convert "
            "them first, with `astype` or `hal.copy`."
        )


def _copy_within(destination: Tensor, source: Tensor, stream: Stream) -> Event:
    if overlap(destination, source) and not is_same_view(destination, source):
        source = duplicate(source, stream, destination._layout.order)
    step = copy_step(source._layout, destination._layout)
    if step is None:
        return upload(destination, download(source), stream)
    buffers = (source._buffer, None, destination._buffer)
    return stream._submit(step, buffers, [source], [destination])
