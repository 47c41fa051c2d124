"""Copies between the host and devices, and between devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError
from hal_core.runtime import staging
from hal_core.runtime.aliasing import check_writable, is_same_view, overlap
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.copying import copy_step
from hal_core.runtime.dtypes import DType, as_dtype, is_float
from hal_core.runtime.event import Event
from hal_core.runtime.host import HostStream
from hal_core.runtime.interchange import as_tensor, host_view
from hal_core.runtime.lane import Lane, Step
from hal_core.runtime.layout import (
    Layout,
    alignment_of,
    as_shape,
    dense_layout,
    layout_of,
    memory_order,
)
from hal_core.runtime.opened import NoPinnedMemoryError
from hal_core.runtime.ordering import (
    ORDER,
    Operation,
    hazards,
    raise_if_spoiled,
    spoiled,
    wait_for_all,
)
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor, new_tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_LARGEST_STAGED_BYTES = 64 << 20  # Larger uploads do not go through pinned memory.
_SPARSEST_DOWNLOAD = 4  # A view with more gaps than this is gathered on the device first.


def zeros(layout: Layout, stream: Stream) -> Tensor:
    """Return a new tensor of zeros."""
    nbytes = layout.nbytes
    if not nbytes:
        return new_tensor(layout, stream._lane)
    step = Step("zeros", "core:fill", lambda native, buffers, _: native.fill(buffers[0], 0, nbytes))
    return stream._compute(step, (), None, layout)


def pinned(device: Device, layout: Layout) -> Tensor:
    """Return a new host tensor, pinned for `device` if that has such memory."""
    try:
        if layout.nbytes:
            allocation = device._open().pinned_pool.allocate(layout.block_bytes, None)
            block, host = allocation.block, layout.device._open()
            with host.active():
                buffer = host.context.wrap(block.buffer.address or 0, block.size)
            spec = layout.spec
            alignment = alignment_of(buffer.address or 0)
            layout = layout_of(layout.device, spec.shape, spec.strides, spec.dtype, alignment)
            return Tensor(layout, buffer, block, allocation)
    except NoPinnedMemoryError:
        pass
    return new_tensor(layout, None)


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
        _on_host(tensor, lambda view: _assign(view, array), writes=True)
    else:
        tensor = new_tensor(layout, stream._direct)
        _upload(tensor, array, stream)
    return tensor


def download(tensor: Tensor) -> NDArray[Any]:
    """Wait for a tensor's contents, and only for them, and return a copy."""
    forbid_during_capture("A copy to the host")
    layout, device = tensor._layout, tensor.device
    opened = device._open()
    opened.check()
    if not layout.nbytes:
        return np.empty(tensor.shape, tensor.dtype)
    if opened.context.host_accessible:
        _, result = staging.host_mirror(
            dense_layout(device, tensor.shape, tensor.dtype, layout.order).spec
        )
        _on_host(tensor, lambda view: np.copyto(result, view), writes=False)
        return result
    with ORDER:
        writers = hazards(None, (tensor._record,), ())
    wait_for_all(writers)
    stream = device._transfer_stream()
    low, high = layout.extent
    if high - low > _SPARSEST_DOWNLOAD * layout.nbytes:
        gathered = dense_layout(device, tensor.shape, tensor.dtype, layout.order)
        step = copy_step(layout, gathered)
        if step is not None:
            return download(stream._compute(step, (tensor, None), None, gathered))
    span, view = staging.host_mirror(layout.spec)
    step = Step(
        "copy_to_host",
        "core:transfer",
        lambda native, buffers, _: native.copy_to_host(span.ctypes.data, buffers[0], span.size),
    )
    _check_result(stream._queue(step, (tensor._buffer.at(low),), (tensor._record,), ()))
    return view if layout.is_dense else view.copy("K")


def move(tensor: Tensor, spec: Any, stream: Stream | None) -> Tensor:
    """Implement `Tensor.to`."""
    from hal_core.runtime.device import device

    target = device(spec)
    if target is tensor.device:
        return tensor
    moved = new_tensor(dense_layout(target, tensor.shape, tensor.dtype, tensor._layout.order), None)
    copy_into(moved, tensor, stream)
    return moved


def duplicate(
    tensor: Tensor, stream: Stream, order: tuple[int, ...] | None = None, dtype: DType | None = None
) -> Tensor:
    """Return a dense copy on the same device, through the host if no entry can make it."""
    dtype = tensor.dtype if dtype is None else dtype
    layout = dense_layout(tensor.device, tensor.shape, dtype, order)
    if not layout.nbytes:
        return new_tensor(layout, None)
    step = copy_step(tensor._layout, layout)
    if step is not None:
        return stream._compute(step, (tensor, None), None, layout)
    copy = new_tensor(layout, stream._direct)
    _upload(copy, download(tensor), stream)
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
            return _upload(destination, array, destination.device._stream_or_current(stream))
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
    if on_host and chosen.device is worker and _lie_alike(destination._layout, source._layout):
        return _copy_across(destination, source, chosen)
    if chosen.device is not destination.device:
        chosen = destination.device._stream_or_current(None)
    return _upload(destination, download(source), chosen)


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
    with ORDER:
        writers = hazards(None, (tensor._record,), ())
    wait_for_all(writers)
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


def _lie_alike(a: Layout, b: Layout) -> bool:
    return a.spec.dtype == b.spec.dtype and a.is_dense and b.spec.is_dense(a.order)


def _assign(view: NDArray[Any], array: NDArray[Any]) -> None:
    np.copyto(view, array, casting="unsafe")


def _on_host(tensor: Tensor, use: Callable[[NDArray[Any]], None], *, writes: bool) -> None:
    """Read or overwrite host memory in this thread, as an operation in its own right."""
    opened = tensor.device._open()
    lane = Lane(opened, HostStream)
    records = (tensor._record,)
    step = Step("copy", "core:host", lambda *_: use(host_view(tensor)))
    try:
        reads, written = ((), records) if writes else (records, ())
        _check_result(lane.submit(step, (), reads, written))
    finally:
        with ORDER:
            opened.lanes.discard(lane)


def _check_result(operation: Operation) -> None:
    operation.wait()
    operation.lane.opened.check()
    if operation.failure is not None:
        operation.lane.take_failures(operation.number)
        raise spoiled(operation.failure)


def _upload(destination: Tensor, array: NDArray[Any], stream: Stream) -> Event:
    forbid_during_capture("A copy from the host", stream._recording)
    layout, device = destination._layout, destination.device
    lane = stream._lane
    if not layout.nbytes:
        return Event(device, [])
    if lane.opened.context.host_accessible and lane.synchronous:
        step = Step(
            "copy_to_device", "core:transfer", lambda *_: _assign(host_view(destination), array)
        )
        return stream._submit(step, (), [], [destination])
    if not layout.is_dense:
        return _upload_with_gaps(destination, array, stream)
    on_host = dense_layout(device._host, destination.shape, destination.dtype, layout.order)
    if layout.nbytes <= _LARGEST_STAGED_BYTES:
        staged = pinned(device, on_host)
        _on_host(staged, lambda view: _assign(view, array), writes=True)
        return _copy_across(destination, staged, stream)
    return _upload_large(destination, array, on_host, stream)


def _upload_large(
    destination: Tensor, array: NDArray[Any], on_host: Layout, stream: Stream
) -> Event:
    opened = stream._lane.opened
    wait_for_all(opened.large_upload)  # One snapshot at a time bounds the memory that they hold.
    source = as_tensor(array, "the array", None)
    if _lie_alike(on_host, source._layout) and stream.query():
        event = _copy_across(destination, source, stream)
        wait_for_all(event._operations)
        return event
    _, snapshot = staging.host_mirror(on_host.spec)
    _assign(snapshot, array)
    event = _copy_across(destination, as_tensor(snapshot, "the array", None), stream)
    opened.large_upload = event._operations
    return event


def _upload_with_gaps(destination: Tensor, array: NDArray[Any], stream: Stream) -> Event:
    layout = destination._layout
    dense = dense_layout(destination.device, destination.shape, destination.dtype, layout.order)
    step = copy_step(dense, layout)
    if step is not None:
        staged = new_tensor(dense, stream._direct)
        _upload(staged, array, stream)
        buffers = (staged._buffer, None, destination._buffer)
        return stream._submit(step, buffers, [staged], [destination])
    return _rewrite_span(destination, array, stream)


def _rewrite_span(destination: Tensor, array: NDArray[Any], stream: Stream) -> Event:
    """Fetch the bytes around a view, change them on the host and send them back.

    It is one operation, so that nobody's write to the gaps falls between the two copies.
    """
    spec = destination._layout.spec
    step = Step(
        "copy_to_device",
        "core:transfer",
        lambda native, buffers, _: staging.store(native, buffers[0], spec, array),
    )
    return stream._submit(step, (destination._buffer,), [destination], [destination])


def _copy_across(destination: Tensor, source: Tensor, stream: Stream) -> Event:
    """Copy between the host and the stream's device, where the two lie alike."""
    nbytes = destination.nbytes
    if destination.device is stream.device:
        name = "copy_to_device"

        def run(native: Any, buffers: Any, workspace: object) -> None:
            native.copy_to_device(buffers[1], buffers[0].address, nbytes)
    else:
        name = "copy_to_host"

        def run(native: Any, buffers: Any, workspace: object) -> None:
            native.copy_to_host(buffers[1].address, buffers[0], nbytes)

    buffers = (source._buffer, destination._buffer)
    return stream._submit(Step(name, "core:transfer", run), buffers, [source], [destination])


def _copy_within(destination: Tensor, source: Tensor, stream: Stream) -> Event:
    if overlap(destination, source) and not is_same_view(destination, source):
        source = duplicate(source, stream, destination._layout.order)
    step = copy_step(source._layout, destination._layout)
    if step is None:
        return _upload(destination, download(source), stream)
    buffers = (source._buffer, None, destination._buffer)
    return stream._submit(step, buffers, [source], [destination])
