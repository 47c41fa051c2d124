"""Tensors to and from other libraries, with no copy and in the right order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, DeviceNotFoundError, HalError, UnsupportedError
from hal_core.discovery.registry import DLPACK_CPU, registry
from hal_core.runtime import capsules, foreign
from hal_core.runtime.aliasing import array_at
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.dtypes import as_dtype
from hal_core.runtime.lane import MARKER
from hal_core.runtime.layout import MOST_AXES, as_integer, as_integers
from hal_core.runtime.ordering import ORDER, Operation, hazards, raise_if_spoiled, wait_for_all
from hal_core.runtime.tensor import Tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device
    from hal_core.runtime.stream import Stream

_HOST_CODES = (DLPACK_CPU, 3, 11)  # The last two are pinned host memory.
_NO_SYNCHRONISATION = -1


def from_dlpack(obj: Any, *, stream: Stream | None = None) -> Tensor:
    """Use another library's array as a tensor, with no copy.

    Work that the library has queued is waited for, on every stream. What it does later is the
    caller's to order, which the default stream or a borrowed one does by itself.
    """
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, np.ndarray):
        return _import_array(obj, "from_dlpack: the array")
    tensor = _import(obj, "from_dlpack: the object", stream, for_any_stream=True)
    tensor.device._stream_or_current(stream)
    return tensor


def as_tensor(
    obj: Any, what: str, stream: object, *, written: bool = False, for_any_stream: bool = False
) -> Tensor:
    """Return an operand as a tensor, for one operation on `stream` or the current one.

    Only that stream waits for the operand's producer, unless `for_any_stream`.
    """
    if isinstance(obj, Tensor):
        return obj
    if isinstance(obj, np.generic) and not written:
        obj = np.asarray(obj)
    if not isinstance(obj, np.ndarray):
        return _import(obj, what, stream, for_any_stream=for_any_stream)
    if not written and not _is_addressable(obj):
        obj = np.array(obj, as_dtype(obj.dtype))
    tensor = _import_array(obj, what)
    _stream_for(tensor.device, stream)._poll()
    return tensor


def _stream_for(device: Device, stream: Any) -> Stream:
    """Return `stream` if it is this device's. The caller reports one that is not."""
    is_ours = getattr(stream, "_device", None) is device
    return device._stream_or_current(stream if is_ours else None)


def host_view(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor in host memory as an array that keeps it alive. Nothing is waited for."""
    if not tensor.nbytes:
        return np.empty(tensor.shape, tensor.dtype)
    address = tensor._buffer.address or 0
    return array_at(address, tensor._layout.spec, tensor, tensor._readonly).view(tensor.dtype)


def share_with_numpy(tensor: Tensor) -> NDArray[Any]:
    """Wait for a tensor in host memory, and return a view of it."""
    if not tensor.device._open().context.host_accessible:
        raise ArgumentError(
            f"numpy(copy=False) needs host memory, but the tensor is on {tensor.device}. "
            "Use `numpy()`, or copy it into a tensor from `device.pinned`."
        )
    _hand_over(tensor, None)
    return host_view(tensor)


def dlpack_device(device: Device) -> tuple[int, int]:
    """Return DLPack's name for a device."""
    code = device._plugin.info.dlpack_device_type
    if code is None:
        raise _NoExportError(f"DLPack has no code for {device}. Use `numpy()` or `to` instead.")
    return code, device.info.index


class _NoExportError(UnsupportedError, BufferError):
    """A BufferError too, as DLPack asks."""


def export(tensor: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """Implement `Tensor.__dlpack__`."""
    from hal_core.runtime import transfer

    forbid_during_capture("Exporting a tensor")
    device, copied = tensor.device, False
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        if pair is not None and len(as_integers(pair, f"__dlpack__: {name}")) != 2:
            raise ArgumentError(f"__dlpack__: {name} is {pair!r}, but must be two integers.")
    if dl_device is not None and tuple(dl_device) == (DLPACK_CPU, 0) and not device._is_host:
        if copy is False:
            raise _NoExportError(f"The tensor is on {device}, so only a copy can be on the CPU.")
        tensor, stream, copied = tensor.to(device._host), None, True
    place = dlpack_device(tensor.device)
    if dl_device is not None and tuple(dl_device) != place:
        raise _NoExportError(f"The tensor is on DLPack device {place}, not {tuple(dl_device)}.")
    if tensor._buffer.address is None:
        raise _NoExportError(f"The memory of {device} has no addresses. Use `numpy()` instead.")
    backwards = any(n > 1 and s < 0 for n, s in zip(tensor.shape, tensor.strides, strict=True))
    # PyTorch aborts the process on negative strides, so they are only shared on demand.
    if (copy or (copy is None and backwards)) and not copied:
        tensor, copied = transfer.duplicate(tensor, device._stream_or_current(None)), True
    if stream is not None:
        stream = as_integer(stream, "__dlpack__: the stream")
    if stream == _NO_SYNCHRONISATION:
        raise_if_spoiled(tensor._record)
        foreign.note_export(tensor)
    else:
        opened = tensor.device._open()
        with opened.active():
            handle = opened.context.dlpack_stream_handle(stream)
        _hand_over(tensor, handle)
    return capsules.make(
        tensor._buffer.address or 0,
        tensor._layout.spec,
        place,
        tensor,
        versioned=max_version is not None and max_version[0] >= 1,
        readonly=tensor.readonly,
        copied=copied,
    )


def cuda_array_interface(tensor: Tensor) -> dict[str, Any]:
    """Implement `Tensor.__cuda_array_interface__`, version 3."""
    device = tensor.device
    if not device._speaks_cuda_protocols or tensor.dtype.kind == "V":
        raise AttributeError(f"{tensor!r} has no CUDA array interface.")
    # Consumers may ignore the interface's stream, and PyTorch's does, so the host waits.
    _hand_over(tensor, None)
    return {
        "version": 3,
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        "data": (tensor._buffer.address if tensor.nbytes else 0, tensor.readonly),
        "strides": None if tensor._layout.spec.is_contiguous else tensor.strides,
        "stream": None,
    }


def _hand_over(tensor: Tensor, handle: int | None) -> None:
    """Make the native stream `handle`, or else the host, wait until it may use the tensor."""
    forbid_during_capture("Exporting a tensor")
    opened = tensor.device._open()
    opened.check()
    record = (tensor._record,)
    with ORDER:
        users: list[Operation] = hazards(None, record, () if tensor.readonly else record)
    users = [user for user in users if not user.query()]
    if handle is not None and users:
        with opened.active():
            consumer = opened.context.borrow_stream(handle)
            for user in users:
                event = user.event
                if event is None or user.lane.opened is not opened:
                    user.wait()
                elif user.lane.native.handle != handle:
                    consumer.wait(event)
            consumer.close()
    else:
        wait_for_all(users)
    raise_if_spoiled(tensor._record)
    foreign.note_export(tensor)


def _is_addressable(array: NDArray[Any]) -> bool:
    itemsize = array.itemsize
    return (
        array.dtype.isnative
        and array.flags.aligned
        and (array.flags.forc or not any(stride % itemsize for stride in array.strides))
    )


def _import_array(array: NDArray[Any], what: str) -> Tensor:
    from hal_core.runtime.device import host_device

    dtype = as_dtype(array.dtype)
    if not _is_addressable(array) or array.ndim > MOST_AXES:
        raise ArgumentError(
            f"{what} cannot be used in place: it must be aligned, in the machine's byte order, "
            f"with at most {MOST_AXES} axes and strides of whole elements. Pass a plain array."
        )
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    address, readonly = array.ctypes.data, not array.flags.writeable
    return foreign.adopt(
        host_device(registry()), address, array.shape, strides, dtype, array, readonly
    )


def _device_of(place: tuple[int, int], what: str) -> Device:
    from hal_core.runtime.device import device_for, host_device

    code, index = place
    plugins = registry()
    if code in _HOST_CODES:
        return host_device(plugins)
    found = plugins.dlpack_devices(code)
    if not 0 <= index < len(found):
        raise DeviceNotFoundError(
            f"{what} is on DLPack device ({int(code)}, {index}), which no installed plugin "
            "provides. `hal doctor` shows the plugins."
        )
    return device_for(found[index])


def _import(obj: Any, what: str, given: object, *, for_any_stream: bool) -> Tensor:
    if not (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
        raise ArgumentError(
            f"{what} is of type {type(obj).__name__}, but must be a tensor, a NumPy array or "
            "another DLPack object. `device.tensor` copies anything that NumPy can read."
        )
    try:
        device = _device_of(obj.__dlpack_device__(), what)
        stream = _stream_for(device, given)
        lane = stream._lane
        consumer = {} if device._is_host else {"stream": lane.native.dlpack_stream}
        try:
            capsule = obj.__dlpack__(**consumer, max_version=capsules.VERSION)
        except TypeError:
            capsule = obj.__dlpack__(**consumer)
        found = capsules.read(capsule)
        if _device_of(found.device, what) is not device:
            raise ArgumentError("its capsule and its __dlpack_device__ name different devices")
    except Exception as error:
        if isinstance(error, HalError) and not isinstance(error, ArgumentError):
            raise
        raise ArgumentError(f"{what} cannot be imported: {str(error).rstrip('.')}.") from error
    tensor = foreign.adopt(
        device, found.address, found.shape, found.strides, found.dtype, capsule, found.readonly
    )
    stream._poll()
    if not device._is_host and (for_any_stream or stream._direct is None):
        # Only this lane waits for the producer, so the others must wait for this lane.
        record = tensor._record
        previous = record.writer
        arrival = lane.submit(MARKER, (tensor._buffer,), (record,), ())
        with ORDER:
            # It stands as the writer, but leaves the readers be: it must not wait for them.
            if record.writer is None or record.writer is previous:
                record.writer = arrival
    return tensor
