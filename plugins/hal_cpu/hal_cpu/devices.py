"""The one CPU device, described without starting a thread or loading LLVM."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from hal_core.contract import DeviceInfo, DeviceUsage, LibraryInfo
from hal_cpu import host


def describe() -> DeviceInfo:
    """Describe the CPU. `cores` and `total_memory` are what this process may use."""
    cores = host.usable_cores()
    physical = host.physical_cores()
    return DeviceInfo(
        backend="cpu",
        index=0,
        uuid=_uuid(),
        name=_model_name(),
        is_accelerator=False,
        compute_units=min(physical, cores) if physical else None,
        cores=cores,
        total_memory=_within_limit(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
    )


def usage() -> DeviceUsage:
    """Return the load. Utilisation is the last minute's, since a fresh sample would take time."""
    import psutil

    load = psutil.getloadavg()[0] / (os.cpu_count() or 1)
    free = _within_limit(psutil.virtual_memory().available)
    return DeviceUsage(free_memory=free, utilization=min(load, 1.0))


def libraries() -> list[LibraryInfo]:
    """Say which llvmlite generates the kernels. Tuning asks too, so LLVM stays unloaded."""
    try:
        import llvmlite
    except ImportError as error:
        return [LibraryInfo(name="llvmlite", problem=f"{error}. Install llvmlite.")]
    folder = os.path.dirname(llvmlite.__file__)
    return [LibraryInfo(name="llvmlite", version=llvmlite.__version__, path=folder)]


def _within_limit(nbytes: int) -> int:
    return min(nbytes, host.memory_limit() or nbytes)


def _uuid() -> str:
    machine = host.read_text(Path("/etc/machine-id")) or os.uname().nodename
    # Hashed, because the machine's id is meant to stay on the machine.
    digits = hashlib.sha256(f"hal-cpu {machine}".encode()).hexdigest()
    return f"CPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:32]}"


def _model_name() -> str:
    named = re.search(r"^model name\s*:\s*(.+)", host.read_text(Path("/proc/cpuinfo")), re.M)
    return named[1].strip() if named else f"{os.uname().machine} CPU"
