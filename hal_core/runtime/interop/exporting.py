"""Views for other libraries."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from hal_core.contract import ArgumentError, UnsupportedError
from hal_core.contract._arguments import as_integer, as_integers
from hal_core.contract._recovery import recovering
from hal_core.discovery.registry import DLPACK_CPU, registry
from hal_core.runtime.copies import assigning
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK, hazards, raise_if_failed, wait_for_all
from hal_core.runtime.engine.process import host_device
from hal_core.runtime.interop import capsules
from hal_core.runtime.streams.recording import forbid_during_capture
from hal_core.runtime.streams.state import stream_for
from hal_core.runtime.tensors.aliasing import host_array
from hal_core.runtime.tensors.foreign import note_export
from hal_core.runtime.tensors.view import View

_NO_SYNCHRONISATION = -1


class _NoExportError(UnsupportedError, BufferError):
    """A BufferError too, as DLPack asks."""


def share_with_numpy(view: View) -> NDArray[Any]:
    """Wait for a view of host memory, and return it as an array."""
    if not view.layout.device.context.host_accessible:
        raise ArgumentError(
            f"numpy(copy=False) needs host memory, but the tensor is on {view.layout.device}. "
            "Use `numpy()`, or copy it into a tensor from `device.pinned`."
        )
    _hand_over(view, None)
    return host_array(view)


def dlpack_device(device: DeviceState) -> tuple[int, int]:
    """Return DLPack's name for a device."""
    code = device.plugin.info.dlpack_device_type
    if code is None:
        raise _NoExportError(f"DLPack has no code for {device}. Use `numpy()` or `to` instead.")
    return code, device.info.index


@recovering
def dlpack(view: View, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """Implement `Tensor.__dlpack__`."""
    forbid_during_capture("Exporting a tensor")
    device, copied = view.layout.device, False
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        if pair is not None and len(as_integers(pair, f"__dlpack__: {name}")) != 2:
            raise ArgumentError(f"__dlpack__: {name} is {pair!r}, but must be two integers.")
    if dl_device is not None and tuple(dl_device) == (DLPACK_CPU, 0) and not device.is_host:
        if copy is False:
            raise _NoExportError(f"The tensor is on {device}, so only a copy can be on the CPU.")
        device, stream, copied = host_device(registry()), None, True
        view = assigning.move(view, device, None)
    place, spec = dlpack_device(device), view.layout.spec
    if dl_device is not None and tuple(dl_device) != place:
        raise _NoExportError(f"The tensor is on DLPack device {place}, not {tuple(dl_device)}.")
    if view.buffer.address is None:
        raise _NoExportError(f"The memory of {device} has no addresses. Use `numpy()` instead.")
    # PyTorch aborts the process on negative strides, so they are only shared on demand.
    if (copy or (copy is None and spec.forwards() is not spec)) and not copied:
        view, copied = assigning.duplicate(view, stream_for(device)), True
    if stream is not None:
        stream = as_integer(stream, "__dlpack__: the stream")
    if stream == _NO_SYNCHRONISATION:
        raise_if_failed(view.record)
        note_export(view)
    else:
        with device.active():
            handle = device.context.dlpack_stream_handle(stream)
        _hand_over(view, handle)
    return capsules.make(
        view.buffer.address or 0,
        view.layout.spec,
        place,
        view,
        versioned=max_version is not None and max_version[0] >= 1,
        readonly=view.readonly,
        copied=copied,
    )


@recovering
def cuda_array_interface(view: View) -> dict[str, Any]:
    """Implement `Tensor.__cuda_array_interface__`, version 3."""
    device, spec = view.layout.device, view.layout.spec
    if not device.speaks_cuda_protocols or spec.dtype.kind == "V":
        raise AttributeError(f"A {spec.dtype.name} tensor on {device} has no CUDA array interface.")
    # Consumers may ignore the interface's stream, and PyTorch's does, so the host waits.
    _hand_over(view, None)
    return {
        "version": 3,
        "shape": spec.shape,
        "typestr": spec.dtype.str,
        "data": (view.buffer.address if spec.size else 0, view.readonly),
        "strides": None if spec.is_contiguous else spec.byte_strides,
        "stream": None,
    }


def _hand_over(view: View, handle: int | None) -> None:
    """Make the native stream `handle`, or else the host, wait until it may use the memory."""
    forbid_during_capture("Exporting a tensor")
    device, record = view.layout.device, (view.record,)
    device.check()
    with ORDER_LOCK:
        users = hazards(None, record, () if view.readonly else record)
    users = [user for user in users if not user.query()]
    if handle is not None and users:
        with device.active():
            consumer = device.context.borrow_stream(handle)
            for user in users:
                event = user.event
                if event is None or user.queue.device is not device:
                    user.wait()
                elif user.queue.native.handle != handle:
                    consumer.wait(event)
            consumer.close()
    else:
        wait_for_all(users)
    raise_if_failed(view.record)
    note_export(view)
