"""Copies between the host's memory and a device's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.runtime import staging
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.compute import compute
from hal_core.runtime.copying import copy_step
from hal_core.runtime.event import Event
from hal_core.runtime.host import HostStream
from hal_core.runtime.interchange import as_tensor, host_view
from hal_core.runtime.lane import Lane, Step
from hal_core.runtime.layout import (
    Layout,
    alignment_of,
    dense_layout,
    layout_of,
)
from hal_core.runtime.opened import NoPinnedMemoryError
from hal_core.runtime.ordering import (
    ORDER,
    Operation,
    spoiled,
    wait_for_all,
    wait_for_writers,
)
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor, new_tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_LARGEST_STAGED_BYTES = 64 << 20  # Larger uploads do not go through pinned memory.
_SPARSEST_DOWNLOAD = 4  # A view with more gaps than this is gathered on the device first.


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
        use_on_host(tensor, lambda view: np.copyto(result, view), writes=False)
        return result
    wait_for_writers(tensor._record)
    stream = device._transfer_stream()
    low, high = layout.extent
    if high - low > _SPARSEST_DOWNLOAD * layout.nbytes:
        gathered = dense_layout(device, tensor.shape, tensor.dtype, layout.order)
        step = copy_step(layout, gathered)
        if step is not None:
            return download(compute(step, gathered, (tensor, None), None, stream))
    span, view = staging.host_mirror(layout.spec)
    step = Step(
        "copy_to_host",
        "core:transfer",
        lambda native, buffers, _: native.copy_to_host(span.ctypes.data, buffers[0], span.size),
    )
    _check_result(stream._queue(step, (tensor._buffer.at(low),), (tensor._record,), ()))
    return view if layout.is_dense else view.copy("K")


def lie_alike(a: Layout, b: Layout) -> bool:
    """Say whether a copy of the bytes of one is a copy of its elements to the other."""
    return a.spec.dtype == b.spec.dtype and a.is_dense and b.spec.is_dense(a.order)


def assign(view: NDArray[Any], array: NDArray[Any]) -> None:
    """Copy values, whose range the caller has checked."""
    np.copyto(view, array, casting="unsafe")


def use_on_host(tensor: Tensor, use: Callable[[NDArray[Any]], None], *, writes: bool) -> None:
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


def upload(destination: Tensor, array: NDArray[Any], stream: Stream) -> Event:
    """Queue a copy of an array, which may be reused on return."""
    forbid_during_capture("A copy from the host", stream._recording)
    layout, device = destination._layout, destination.device
    lane = stream._lane
    if not layout.nbytes:
        return Event(device, [])
    if lane.opened.context.host_accessible and lane.synchronous:
        step = Step(
            "copy_to_device", "core:transfer", lambda *_: assign(host_view(destination), array)
        )
        return stream._submit(step, (), [], [destination])
    if not layout.is_dense:
        return _upload_with_gaps(destination, array, stream)
    on_host = dense_layout(device._host, destination.shape, destination.dtype, layout.order)
    if layout.nbytes <= _LARGEST_STAGED_BYTES:
        staged = pinned(device, on_host)
        use_on_host(staged, lambda view: assign(view, array), writes=True)
        return copy_across(destination, staged, stream)
    return _upload_large(destination, array, on_host, stream)


def _upload_large(
    destination: Tensor, array: NDArray[Any], on_host: Layout, stream: Stream
) -> Event:
    opened = stream._lane.opened
    wait_for_all(opened.large_upload)  # One snapshot at a time bounds the memory that they hold.
    source = as_tensor(array, "the array", None)
    if lie_alike(on_host, source._layout) and stream.query():
        event = copy_across(destination, source, stream)
        wait_for_all(event._operations)
        return event
    _, snapshot = staging.host_mirror(on_host.spec)
    assign(snapshot, array)
    event = copy_across(destination, as_tensor(snapshot, "the array", None), stream)
    opened.large_upload = event._operations
    return event


def _upload_with_gaps(destination: Tensor, array: NDArray[Any], stream: Stream) -> Event:
    layout = destination._layout
    dense = dense_layout(destination.device, destination.shape, destination.dtype, layout.order)
    step = copy_step(dense, layout)
    if step is not None:
        staged = new_tensor(dense, stream._direct)
        upload(staged, array, stream)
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


def copy_across(destination: Tensor, source: Tensor, stream: Stream) -> Event:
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
