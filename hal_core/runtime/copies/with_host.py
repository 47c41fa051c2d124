"""Copies between the host's memory and a device's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract.specs import alignment_of
from hal_core.discovery.registry import registry
from hal_core.runtime.copies import blocking
from hal_core.runtime.copies.on_device import copy_step
from hal_core.runtime.engine import ordering
from hal_core.runtime.engine.device_state import DeviceState, NoPinnedMemoryError
from hal_core.runtime.engine.host import HostStream
from hal_core.runtime.engine.process import host_device
from hal_core.runtime.engine.queue import Queue, Step
from hal_core.runtime.streams.compute import compute_views
from hal_core.runtime.streams.recording import forbid_during_capture
from hal_core.runtime.streams.state import STREAMS, StreamState, Submitted
from hal_core.runtime.tensors.aliasing import host_array
from hal_core.runtime.tensors.foreign import adopt_array, is_addressable
from hal_core.runtime.tensors.layout import Layout, dense_like, layout_of
from hal_core.runtime.tensors.view import View, new_view

_LARGEST_STAGED_BYTES = 64 << 20  # Larger uploads do not go through pinned memory.
_LARGEST_LOCKED_BYTES = 64 << 10  # Copying more would keep other threads from submitting.
_SPARSEST_DOWNLOAD = 4  # A view with more gaps than this is gathered on the device first.


def pinned(device: DeviceState, layout: Layout) -> View:
    """Return new host memory, pinned for `device` if that has such a kind."""
    try:
        if layout.nbytes:
            allocation = device.pinned_pool.allocate(layout.block_bytes, None, layout.nbytes)
            block, host, spec = allocation.block, layout.device, layout.spec
            with host.active():
                buffer = host.context.wrap(block.buffer.address or 0, block.size)
            alignment = alignment_of(buffer.address or 0)
            layout = layout_of(host, spec.shape, spec.strides, spec.dtype, alignment)
            return View(layout, buffer, block, allocation)
    except NoPinnedMemoryError:
        pass
    return new_view(layout, None)


def download(view: View) -> NDArray[Any]:
    """Wait for a view's contents, and only for them, and return a copy."""
    forbid_during_capture("A copy to the host")
    layout, device = view.layout, view.layout.device
    device.check()
    if not layout.nbytes:
        return np.empty(layout.spec.shape, layout.spec.dtype)
    if device.context.host_accessible:
        if layout.is_dense and layout.nbytes <= _LARGEST_LOCKED_BYTES:
            with ordering.ORDER_LOCK:  # No write can be submitted meanwhile.
                if view.record.is_settled:
                    return host_array(view).copy("K")
        _, result = blocking.host_mirror(dense_like(layout).spec)
        use_on_host(view, lambda array: np.copyto(result, array), writes=False)
        return result
    ordering.wait_for_writers(view.record)
    stream = STREAMS[device].transfer
    low, high = layout.extent
    if high - low > _SPARSEST_DOWNLOAD * layout.nbytes:
        gathered = dense_like(layout)
        step = copy_step(layout, gathered)
        if step is not None:
            return download(compute_views(step, [gathered], (view, None), (), stream)[0])
    span, array = blocking.host_mirror(layout.spec)
    step = Step(
        "copy_to_host",
        "core:transfer",
        lambda native, buffers, _: native.copy_to_host(span.ctypes.data, buffers[0], span.size),
    )
    _check_result(device, stream.run_now(step, (view.buffer.at(low),), (view.record,), ()))
    return array if layout.is_dense else array.copy("K")


def lie_alike(a: Layout, b: Layout) -> bool:
    """Say whether a copy of the bytes of one is a copy of its elements to the other."""
    return a.spec.dtype == b.spec.dtype and a.is_dense and b.spec.is_dense(a.order)


def assign(target: NDArray[Any], array: NDArray[Any]) -> None:
    """Copy values, whose range the caller has checked."""
    np.copyto(target, array, casting="unsafe")


def use_on_host(view: View, use: Callable[[NDArray[Any]], None], *, writes: bool) -> None:
    """Read or overwrite host memory in this thread, as a submission in its own right."""
    device, records = view.layout.device, (view.record,)
    queue = Queue(device, HostStream)
    step = Step("copy", "core:host", lambda *_: use(host_array(view)))
    try:
        reads, written = ((), records) if writes else (records, ())
        _check_result(device, queue.submit(step, (), reads, written))
    finally:
        with ordering.ORDER_LOCK:
            device.queues.discard(queue)


def _check_result(device: DeviceState, submission: ordering.Submission) -> None:
    submission.wait()
    device.check()
    if submission.failure is not None:
        raise ordering.failed_result(submission.failure)


def upload(destination: View, array: NDArray[Any], stream: StreamState) -> Submitted:
    """Queue a copy of an array, which may be reused on return."""
    forbid_during_capture("A copy from the host")
    layout, device, queue = destination.layout, stream.device, stream.queue
    if not layout.nbytes:
        return []
    if device.context.host_accessible and queue.synchronous:
        step = _upload_step(lambda *_: assign(host_array(destination), array))
        return stream.submit(step, (), [], [destination])
    if not layout.is_dense:
        return _upload_with_gaps(destination, array, stream)
    on_host = dense_like(layout, host_device(registry()))
    if layout.nbytes > _LARGEST_STAGED_BYTES:
        return _upload_large(destination, array, on_host, stream)
    staged = pinned(device, on_host)
    use_on_host(staged, lambda target: assign(target, array), writes=True)
    return copy_across(destination, staged, stream)


def _upload_large(
    destination: View, array: NDArray[Any], on_host: Layout, stream: StreamState
) -> Submitted:
    source = adopt_array(array, "the array") if is_addressable(array) else None
    if source and lie_alike(on_host, source.layout) and stream.is_idle():
        submitted = copy_across(destination, source, stream)
        ordering.wait_for_all(submitted or ())
        return submitted
    _, snapshot = blocking.host_mirror(on_host.spec)
    assign(snapshot, array)
    return copy_across(destination, adopt_array(snapshot, "the array"), stream)


def _upload_with_gaps(destination: View, array: NDArray[Any], stream: StreamState) -> Submitted:
    dense, spec = dense_like(destination.layout), destination.layout.spec
    step = copy_step(dense, destination.layout)
    if step is not None:
        staged = new_view(dense, stream.direct)
        upload(staged, array, stream)
        return stream.submit(
            step, (staged.buffer, None, destination.buffer), [staged], [destination]
        )
    # The bytes round the view are fetched, changed and sent back. That is one submission, so that
    # nobody's write to the gaps falls between the two copies.
    step = _upload_step(lambda native, buffers, _: blocking.store(native, buffers[0], spec, array))
    return stream.submit(step, (destination.buffer,), [destination], [destination])


def copy_across(destination: View, source: View, stream: StreamState) -> Submitted:
    """Copy between the host and the stream's device, where the two lie alike."""
    nbytes = destination.layout.nbytes
    stream.device.backlog.admit(nbytes)  # The host's side is memory from elsewhere.
    if destination.layout.device is stream.device:
        step = _upload_step(lambda native, b, _: native.copy_to_device(b[1], b[0].address, nbytes))
    else:
        step = Step(
            "copy_to_host",
            "core:transfer",
            lambda native, b, _: native.copy_to_host(b[1].address, b[0], nbytes),
        )
    return stream.submit(step, (source.buffer, destination.buffer), [source], [destination])


def _upload_step(run: Callable[..., None]) -> Step:
    return Step("copy_to_device", "core:transfer", run)
