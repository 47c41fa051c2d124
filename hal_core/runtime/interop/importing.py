"""Other libraries' arrays as views."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, DeviceNotFoundError, HalError
from hal_core.contract._arguments import native_copy, read_array
from hal_core.discovery.registry import DLPACK_CPU, registry
from hal_core.runtime.copies.with_host import download
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK, raise_if_failed, wait_for_writers
from hal_core.runtime.engine.process import host_device, open_device
from hal_core.runtime.engine.queue import MARKER
from hal_core.runtime.interop import capsules
from hal_core.runtime.streams.state import StreamState, stream_for
from hal_core.runtime.tensors import foreign
from hal_core.runtime.tensors.aliasing import host_array
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

_HOST_CODES = (DLPACK_CPU, 3, 11)  # The last two are pinned host memory.
_OWNING_CODES = {13: 2}  # CUDA's managed memory is its device's.


def as_view(
    obj: Any,
    what: str,
    stream: StreamState | None,
    *,
    written: bool = False,
    for_any_stream: bool = False,
) -> View:
    """Return an operand as a view, for one operation on `stream` or the current one.

    Only that stream waits for the operand's producer, unless `for_any_stream`.
    """
    if isinstance(obj, Tensor):
        return view_of(obj)
    if isinstance(obj, np.generic) and not written:
        obj = np.asarray(obj)
    if not isinstance(obj, np.ndarray):
        return _import(obj, what, stream, for_any_stream=for_any_stream)
    if not written and not foreign.is_addressable(obj):
        obj = native_copy(obj, what)
    view = foreign.adopt_array(obj, what)
    _stream_if_ours(view.layout.device, stream).poll()
    return view


def as_array(source: Any, what: str) -> NDArray[Any]:
    """Return the values once queued writes to them have ended, with no copy where possible."""
    if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
        view = as_view(source, what, None, for_any_stream=True)
        return _settled(view, host_array(view)) if view.layout.device.is_host else download(view)
    array = read_array(source, what)
    return _settled(as_view(array, what, None), array)


def as_source(source: Any, what: str, stream: StreamState | None) -> View | NDArray[Any]:
    """Return what to copy from: an array if its owner may reuse it at once, else a view."""
    if not hasattr(source, "__dlpack__") or isinstance(source, np.ndarray):
        return as_array(source, what)
    view = as_view(source, what, stream, for_any_stream=True)
    is_array = view.layout.device.is_host and not isinstance(source, Tensor)
    return _settled(view, host_array(view)) if is_array else view


def _settled(view: View, array: NDArray[Any]) -> NDArray[Any]:
    wait_for_writers(view.record)
    raise_if_failed(view.record)
    return array


def _stream_if_ours(device: DeviceState, stream: StreamState | None) -> StreamState:
    """The caller reports a stream of another device."""
    return stream if stream and stream.device is device else stream_for(device)


def _device_of(place: tuple[int, int], what: str) -> DeviceState:
    code, index = place
    plugins = registry()
    if code in _HOST_CODES:
        return host_device(plugins)
    found = plugins.dlpack_devices(_OWNING_CODES.get(code, code))
    if not 0 <= index < len(found):
        raise DeviceNotFoundError(
            f"{what} is on DLPack device ({int(code)}, {index}), which no installed plugin "
            "provides. `hal doctor` shows the plugins."
        )
    return open_device(plugins.owner(found[index]), found[index])


def _import(obj: Any, what: str, given: StreamState | None, *, for_any_stream: bool) -> View:
    if not (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
        raise ArgumentError(
            f"{what} is of type {type(obj).__name__}, but must be a tensor, a NumPy array or "
            "another DLPack object. `device.tensor` copies anything that NumPy can read."
        )
    try:
        device = _device_of(obj.__dlpack_device__(), what)
        stream = _stream_if_ours(device, given)
        queue = stream.queue
        consumer = {} if device.is_host else {"stream": queue.native.dlpack_stream}
        with device.active():  # PyTorch exports from the current device only.
            try:
                capsule = obj.__dlpack__(**consumer, max_version=capsules.VERSION)
            except TypeError:
                capsule = obj.__dlpack__(**consumer)
        found = capsules.read(capsule)
        if _device_of(found.device, what) is not device:
            raise ArgumentError("its capsule and its __dlpack_device__ name different devices")
    except Exception as error:
        if isinstance(error, HalError | MemoryError) and not isinstance(error, ArgumentError):
            raise
        raise ArgumentError(f"{what} cannot be imported: {str(error).rstrip('.')}.") from error
    view = foreign.adopt(
        device, found.address, found.shape, found.strides, found.dtype, capsule, found.readonly
    )
    stream.poll()
    if not device.is_host and (for_any_stream or stream.direct is None or stream.recording):
        # Only this queue waits for the producer, so the others must wait for this queue.
        record = view.record
        previous = record.writer
        arrival = queue.submit(MARKER, (view.buffer,), (record,), ())
        with ORDER_LOCK:
            # It stands as the writer, but leaves the readers be: it must not wait for them.
            if record.writer is None or record.writer is previous:
                record.writer = arrival
    return view
