"""A GPU's primary context, which PyTorch and CuPy use too, and its memory."""

from __future__ import annotations

import ctypes
import operator
import os
import threading
import uuid
from collections import deque
from typing import Any

from cupy.cuda import driver as cupy_driver, runtime

from hal_core.contract import (
    ArgumentError,
    BackendUnavailableError,
    BoundedCache,
    Buffer,
    DeviceBusyError,
    DeviceContext,
    DeviceInfo,
    DeviceLostError,
    DeviceNotFoundError,
    PriorityRange,
)
from hal_cuda.bindings import driver
from hal_cuda.bindings.driver import DeviceAttribute, PointerAttribute, Status
from hal_cuda.packages import install_advice
from hal_cuda.streams import CudaStream, call_runtime

_LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2
_LOADED_KERNELS = 1024
_current_context = cupy_driver.ctxGetCurrent


class CudaContext(DeviceContext):
    """An open GPU."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        _start_driver()
        self.ordinal = _find_ordinal(info)
        self.handle = _retain_primary_context(info, self.ordinal)
        self.capability = (
            self.attribute(DeviceAttribute.CAPABILITY_MAJOR),
            self.attribute(DeviceAttribute.CAPABILITY_MINOR),
        )
        self.multiprocessors = self.attribute(DeviceAttribute.MULTIPROCESSORS)
        self.max_shared_bytes = self.attribute(DeviceAttribute.MAX_BLOCK_SHARED_BYTES)
        self.has_clusters = bool(self.attribute(DeviceAttribute.CLUSTER_LAUNCH))
        cuda = driver.fetch("cuDriverGetVersion", ctypes.c_int)
        self.has_early_launch = self.capability >= (9, 0) and cuda >= 12030
        """A kernel may start before its predecessor ends, in graphs too."""
        self.idle_events: tuple[deque[int], deque[int]] = (deque(), deque())
        """Untimed and timed events that nobody refers to."""
        self.idle_cudnn_handles: deque[ctypes.c_void_p] = deque()
        self.kernels: BoundedCache[object, Any] = BoundedCache(_LOADED_KERNELS)
        self.planning = threading.RLock()

    def attribute(self, attribute: DeviceAttribute) -> int:
        """Ask the driver about this device."""
        return driver.fetch("cuDeviceGetAttribute", ctypes.c_int, attribute, self.ordinal)

    def activate(self) -> object:
        previous = _current_context()
        if previous == self.handle:
            return None
        self.restore(self.handle)
        # To other libraries, a thread without a context is on device 0 already.
        return previous if previous or self.ordinal else None

    def restore(self, token: int) -> None:
        driver.call("cuCtxSetCurrent", ctypes.c_void_p(token))

    def allocate(self, nbytes: int) -> Buffer:
        self.release_discarded()
        address = call_runtime("malloc", _possible(nbytes))
        return Buffer(handle=address, address=address)

    def free(self, buffer: Buffer) -> None:
        call_runtime("free", buffer.handle)
        self.release_discarded()

    def allocate_pinned(self, nbytes: int) -> Buffer:
        address = call_runtime("hostAlloc", _possible(nbytes), runtime.hostAllocPortable)
        return Buffer(handle=address, address=address)

    def free_pinned(self, buffer: Buffer) -> None:
        call_runtime("freeHost", buffer.handle)

    def wrap(self, address: int, nbytes: int) -> Buffer:
        checked, end = address, address + nbytes
        # Usually one turn, but PyTorch's expandable segments span several of the driver's ranges.
        while checked < end:
            reach = self._end_of_range(checked)
            if reach is None:
                problem = "are not in" if checked == address else "run past an allocation in"
                raise ArgumentError(
                    f"The {nbytes} bytes at {address:#x} {problem} the memory of {self.info}. "
                    "Check the pointer, the shape and the device, or copy with `dev.tensor`."
                )
            checked = reach
        return Buffer(handle=address, address=address)

    def synchronize(self) -> None:
        call_runtime("deviceSynchronize")
        self.release_discarded()

    def priority_range(self) -> PriorityRange:
        """Return the range of stream priorities."""
        least, greatest = ctypes.c_int(), ctypes.c_int()
        driver.call("cuCtxGetStreamPriorityRange", ctypes.byref(least), ctypes.byref(greatest))
        return PriorityRange(least=least.value, greatest=greatest.value)

    def create_stream(self, priority: int) -> CudaStream:
        """Create a stream that does not wait for the default one."""
        handle = call_runtime("streamCreateWithPriority", runtime.streamNonBlocking, priority)
        return CudaStream(self, handle, priority, owned=True)

    def default_stream(self) -> CudaStream:
        return CudaStream(self, 0, 0, owned=False)

    def stream_handle(self, stream: object) -> int:
        handle = _handle_of(stream)
        if handle in (0, _LEGACY_STREAM):
            return 0
        if handle == _PER_THREAD_STREAM:
            raise ArgumentError(
                "The per-thread default stream is another stream in each thread, so it cannot be "
                "borrowed. Create a stream, or use `dev.default_stream`."
            )
        owner = ctypes.c_void_p()
        ask = driver.library().cuStreamGetCtx
        if not _is_readable(handle) or ask(ctypes.c_void_p(handle), ctypes.byref(owner)):
            raise ArgumentError(f"{handle:#x} is not the handle of a CUDA stream.")
        if owner.value != self.handle:
            raise ArgumentError(f"Stream {handle:#x} does not belong to {self.info}.")
        return handle

    def borrow_stream(self, handle: int) -> CudaStream:
        priority = ctypes.c_int()
        driver.call("cuStreamGetPriority", ctypes.c_void_p(handle), ctypes.byref(priority))
        return CudaStream(self, handle, priority.value, owned=False)

    def dlpack_stream_handle(self, stream: int | None) -> int | None:
        if stream is None:
            return 0
        if stream == 0:
            raise ArgumentError("DLPack forbids stream=0 on CUDA: the default stream is 1 or None.")
        return None if stream == _PER_THREAD_STREAM else self.stream_handle(stream)

    def raise_if_lost(self, function: str) -> None:
        """Libraries report a dead context as a failure of their own, so ask the runtime."""
        if (status := runtime.streamQuery(0)) in driver.FATAL:
            raise driver.error(function, status)

    def _end_of_range(self, address: int) -> int | None:
        """Return the end of the allocation around `address`, if this GPU can use it."""
        if not 0 < address < 2**64:
            return None
        values = {attribute: ctypes.c_uint64() for attribute in PointerAttribute}
        keys = (ctypes.c_int * len(values))(*values)
        places = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values.values()))
        driver.call("cuPointerGetAttributes", len(values), keys, places, ctypes.c_uint64(address))
        found = {attribute: value.value for attribute, value in values.items()}
        if found[PointerAttribute.DEVICE_POINTER] != address:
            return None
        elsewhere = (
            found[PointerAttribute.MEMORY_TYPE] == driver.MEMORY_TYPE_DEVICE
            and not found[PointerAttribute.IS_MANAGED]
            and found[PointerAttribute.DEVICE_ORDINAL] != self.ordinal
        )
        if elsewhere:
            return None
        end = found[PointerAttribute.RANGE_START] + found[PointerAttribute.RANGE_SIZE]
        return end if end > address else 2**64  # some kinds of memory have no known range


def _start_driver() -> None:
    status = driver.library().cuInit(0)
    if status == Status.NOT_INITIALIZED:
        raise DeviceLostError(
            "CUDA cannot start in this process, most likely because it was forked from one that "
            'had used CUDA. Use the "spawn" start method.'
        )
    if status:
        raise driver.error("cuInit", status)
    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as cause:
        advice = install_advice()
        raise BackendUnavailableError(
            f"The installed CuPy does not suit the NVIDIA driver ({cause}). {advice}", fix=advice
        ) from cause


def _find_ordinal(info: DeviceInfo) -> int:
    for ordinal in range(driver.fetch("cuDeviceGetCount", ctypes.c_int)):
        identity = ctypes.create_string_buffer(16)
        driver.call("cuDeviceGetUuid_v2", identity, ordinal)
        # The index is also the device's number in DLPack, so it has to agree.
        if info.uuid.endswith(str(uuid.UUID(bytes=identity.raw))) and ordinal == info.index:
            return ordinal
    raise DeviceNotFoundError(
        f"CUDA's device {info.index} is not {info.uuid}. Most likely CUDA_VISIBLE_DEVICES or "
        "CUDA_DEVICE_ORDER changed after another library started CUDA: set them before that."
    )


def _retain_primary_context(info: DeviceInfo, ordinal: int) -> int:
    handle = ctypes.c_void_p()
    status = driver.library().cuDevicePrimaryCtxRetain(ctypes.byref(handle), ordinal)
    if status == Status.DEVICE_UNAVAILABLE:
        raise DeviceBusyError(
            f"{info} takes no further process in its compute mode. `hal devices` shows who uses it."
        )
    if status:
        raise driver.error("cuDevicePrimaryCtxRetain", status)
    return int(handle.value or 0)


def _possible(nbytes: int) -> int:
    if nbytes >= 2**62:
        raise driver.error("cudaMalloc", Status.OUT_OF_MEMORY)
    return nbytes


def _handle_of(stream: Any) -> int:
    """Read cuda.core's protocol, then PyTorch's and CuPy's older attributes, then a number."""
    protocol = getattr(stream, "__cuda_stream__", None)
    try:
        if protocol is not None:
            _version, handle = protocol() if callable(protocol) else protocol
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, bool) and 0 <= operator.index(handle) < 2**63:
            return operator.index(handle)
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        f"{stream!r} is not a CUDA stream. Pass a PyTorch, CuPy or cuda.core stream, or its handle."
    )


def _is_readable(address: int) -> bool:
    """The driver follows a handle unchecked. Writing from it to a pipe fails where that crashes."""
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * 64).from_address(address)) == 64
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
