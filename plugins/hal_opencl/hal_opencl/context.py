"""An open device, and its memory."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from hal_core.contract import (
    Buffer,
    DeviceContext,
    DeviceInfo,
    DeviceLostError,
    DeviceNotFoundError,
    OutOfMemoryError,
    pad_up,
)
from hal_core.contract.sizes import format_size
from hal_opencl import drivers, probe
from hal_opencl.errors import translated

if TYPE_CHECKING:
    from hal_core.contract.toolkit.portable import PortableKernels
    from hal_opencl.kernels import Kernel

_PAGE = 4096
_building = threading.Lock()  # The filters of warnings are the whole process's.


class OpenCLContext(DeviceContext):
    """A context of one device. A buffer's handle is a `pyopencl.Buffer`, with no address."""

    @translated
    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self.loader, self.device = _find(info)
        self.native = cl.Context([self.device])
        self.view_alignment = self.device.mem_base_addr_align // 8
        """A sub-buffer starts at a multiple of this many bytes."""
        self.alignment = max(self.view_alignment, 64)
        self.has_float64 = bool(info.extra["float64"])
        self.kernels: dict[tuple[str, str], Kernel] = {}
        self.portable: PortableKernels | None = None
        self._housekeeping = cl.CommandQueue(self.native)
        self._allocated = 0
        self._lock = threading.Lock()

    def build(self, source: str, options: list[str]) -> cl.Program:
        """Compile a program, or raise PyOpenCL's error."""
        # NVIDIA's compiler logs a remark on every kernel, even with -w, and PyOpenCL warns of it.
        with _building, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program: cl.Program = cl.Program(self.native, source).build(["-w", *options])
        return program

    @translated
    def allocate(self, nbytes: int) -> Buffer:
        self._check_size(nbytes)
        with self._lock:
            # Drivers overcommit, and would fail later, where the core cannot free its cache.
            total = self.device.global_mem_size
            if self._allocated + nbytes > total:
                raise OutOfMemoryError(
                    f"{self.info} has no room for {format_size(nbytes)}: this process holds "
                    f"{format_size(self._allocated)} of its {format_size(total)}."
                )
            memory = cl.Buffer(self.native, cl.mem_flags.READ_WRITE, nbytes)
            if self.info.is_accelerator:
                # A buffer takes no room on the card until it is moved there.
                flags = cl.mem_migration_flags.CONTENT_UNDEFINED
                cl.enqueue_migrate_mem_objects(self._housekeeping, [memory], flags).wait()
            self._allocated += nbytes
        return Buffer(handle=memory)

    @translated
    def free(self, buffer: Buffer) -> None:
        with self._lock:
            self._allocated -= buffer.handle.size
        buffer.handle.release()

    @translated
    def allocate_pinned(self, nbytes: int) -> Buffer:
        self._check_size(nbytes)
        if not self.info.is_accelerator:
            # It copies any memory asynchronously, and a map would queue behind running kernels.
            try:
                array = np.empty(nbytes + _PAGE, np.uint8)
            except MemoryError as error:
                raise OutOfMemoryError(f"The host has no {format_size(nbytes)} free.") from error
            return Buffer(handle=array, address=pad_up(array.ctypes.data, _PAGE))
        memory = cl.Buffer(self.native, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        map_buffer: Any = cl.enqueue_map_buffer  # Its stub leaves out the event that it returns.
        array, _ = map_buffer(self._housekeeping, memory, access, 0, (nbytes,), np.uint8)
        return Buffer(handle=array, address=array.ctypes.data)

    @translated
    def free_pinned(self, buffer: Buffer) -> None:
        if isinstance(buffer.handle.base, cl.MemoryMap):
            buffer.handle.base.release(self._housekeeping).wait()

    def _check_size(self, nbytes: int) -> None:
        largest = self.device.max_mem_alloc_size
        if nbytes > largest:
            raise OutOfMemoryError(
                f"{self.info} cannot allocate {format_size(nbytes)}: its driver allows "
                f"{format_size(largest)} in one piece. Split the tensor."
            )


def _find(info: DeviceInfo) -> tuple[ctypes.CDLL, cl.Device]:
    with _starting:
        starter, loader, handles = _start_drivers()
    if starter != os.getpid():
        raise DeviceLostError(
            f"{info} cannot be opened in a process forked after OpenCL had started. "
            'Use the "spawn" start method, or fork before any OpenCL device is used.'
        )
    if info.uuid not in handles:
        raise DeviceNotFoundError(
            f"{info} ({info.uuid}) is no longer offered by its driver. Set the driver's "
            "variables, such as CUDA_VISIBLE_DEVICES, before devices are listed."
        )
    return loader, cl.Device.from_int_ptr(handles[info.uuid])


_starting = threading.Lock()


@functools.cache
def _start_drivers() -> tuple[int, ctypes.CDLL, dict[str, int]]:
    """Load the drivers; return this process's id, the loader and each UUID's device handle."""
    loader = probe.open_loader(str(drivers.extension_module()))
    with drivers.hiding_broken_drivers():
        found = list(probe.describe_devices(loader))
    # Where two drivers serve one card, take the one that was listed; the loader has its own order.
    listed = [facts["platform"] for driver in drivers.survey() for facts in driver.devices]
    places = {platform: place for place, platform in enumerate(listed)}
    found.sort(key=lambda pair: places.get(pair[1]["platform"], len(listed)), reverse=True)
    return os.getpid(), loader, {facts["uuid"]: handle for handle, facts in found}
