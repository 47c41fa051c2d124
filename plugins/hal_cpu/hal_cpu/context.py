"""The open CPU: its memory, and the settings that hold for the life of the process."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from typing import TYPE_CHECKING

from hal_core.contract import (
    ArgumentError,
    Buffer,
    DeviceContext,
    DeviceInfo,
    NativeStream,
    OutOfMemoryError,
    pad_down,
    pad_up,
)
from hal_core.contract.sizes import format_size
from hal_cpu import host, libc

if TYPE_CHECKING:
    from hal_cpu.entries.machine import Machine

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, which does no harm.


def _advise(start: int, end: int, advice: int) -> None:
    """Tell the system about the whole pages in a range."""
    start, end = pad_up(start, mmap.PAGESIZE), pad_down(end, mmap.PAGESIZE)
    if start < end:
        libc.madvise(start, end - start, advice)


class CpuContext(DeviceContext):
    """Opening it starts no thread and compiles nothing."""

    alignment = 64
    host_accessible = True
    survives_fork = True

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self.threads = host.thread_count()
        self.l2_bytes = host.l2_bytes()
        if os.environ.get("HAL_CPU_FORM"):
            # A wrong setting should fail here, and not as a missing entry later.
            self.machine  # noqa: B018

    @functools.cached_property
    def machine(self) -> Machine:
        """What entries are planned for. The first use loads LLVM."""
        from hal_cpu.entries.machine import Machine
        from hal_cpu.jit.forms import chosen_form

        return Machine(chosen_form(), self.threads, self.l2_bytes)

    def allocate(self, nbytes: int) -> Buffer:
        place = ctypes.c_void_p()
        huge = nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
        alignment = _HUGE_PAGE if huge else self.alignment
        total = self.info.total_memory or 1 << 62
        # The system would promise more than it has, and kill the process at the first touch.
        if nbytes > total or libc.posix_memalign(place, alignment, nbytes):
            raise OutOfMemoryError(
                f"{self.info} has no room for {format_size(nbytes)}: this process may use "
                f"{format_size(total)} in all. Use smaller tensors, or drop some."
            )
        address = place.value or 0
        in_huge_pages = pad_down(nbytes, _HUGE_PAGE) if huge else 0
        if huge:
            _advise(address, address + in_huge_pages, mmap.MADV_HUGEPAGE)
        if sys.platform == "linux":  # Small pages cost less together than with a fault each.
            _advise(address + in_huge_pages, address + nbytes, _MADV_POPULATE_WRITE)
        return Buffer(handle=(address, nbytes), address=address)

    def free(self, buffer: Buffer) -> None:
        address, nbytes = buffer.handle
        # `free` alone leaves the pages in the C library's heap, where they stay resident.
        _advise(address, address + nbytes, mmap.MADV_DONTNEED)
        libc.free(address)

    def wrap(self, address: int, nbytes: int) -> Buffer:
        if nbytes and not libc.is_mapped(address, nbytes):
            raise ArgumentError(
                f"The {nbytes} bytes at {address:#x} are not memory of this process. Check the "
                "pointer, the shape and the strides, and that the memory is the host's."
            )
        return Buffer(handle=address, address=address)

    def default_stream(self) -> NativeStream:
        from hal_cpu.streams import CallerStream

        return CallerStream(self.threads)
