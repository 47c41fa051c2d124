"""The host as a device without entries, so that pinned memory needs no CPU plugin."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys

import numpy as np

from hal_core.contract import (
    Buffer,
    DeviceContext,
    DeviceInfo,
    NativeStream,
    OutOfMemoryError,
    PluginInfo,
    hookimpl,
)
from hal_core.discovery.loading import register
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import DLPACK_CPU

HOST_INFO = DeviceInfo(backend="host", index=0, uuid="host", name="host", is_accelerator=False)
_SMALLEST_MAPPING = 64 << 10


class HostContext(DeviceContext):
    """Large blocks are mappings of their own, since the C heap keeps freed pages resident."""

    alignment = 64
    host_accessible = True
    survives_fork = True

    def allocate(self, nbytes: int) -> Buffer:
        try:
            if nbytes < _SMALLEST_MAPPING:
                memory = np.empty(nbytes + self.alignment, np.uint8)
            else:
                pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)  # Not shared after a fork.
                with contextlib.suppress(AttributeError, OSError):
                    pages.madvise(mmap.MADV_HUGEPAGE)
                memory = np.frombuffer(pages, np.uint8)
        except (MemoryError, OSError, OverflowError) as error:
            raise OutOfMemoryError(str(error)) from error
        start = memory.ctypes.data
        return Buffer(handle=memory, address=start + -start % self.alignment)

    def free(self, buffer: Buffer) -> None:
        """Dropping the buffer frees it."""

    def wrap(self, address: int, nbytes: int) -> Buffer:
        return Buffer(handle=None, address=address)


class HostStream(NativeStream):
    """Copies in the calling thread."""

    synchronous = True

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        ctypes.memmove(destination.address or 0, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(destination, source.address or 0, nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(destination.address or 0, source.address or 0, nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        ctypes.memset(destination.address or 0, byte, nbytes)


@hookimpl
def hal_enumerate_devices() -> list[DeviceInfo]:
    return [HOST_INFO]


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    return HostContext(info)


@hookimpl
def hal_create_stream() -> NativeStream:
    return HostStream()


_INFO = PluginInfo(name="host", contract_version=1, dlpack_device_type=DLPACK_CPU)
PLUGIN = Plugin(_INFO, register(sys.modules[__name__]).hook, None, None)
"""This module as a plugin. No registry lists it."""
