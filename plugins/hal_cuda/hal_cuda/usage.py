"""A GPU's load, from NVML."""

from __future__ import annotations

from typing import Any

from hal_core.contract import DeviceInfo, DeviceUsage, ProcessInfo
from hal_cuda import nvml


def measure(info: DeviceInfo) -> DeviceUsage:
    """Return the load of the card or MIG slice with this UUID."""
    with nvml.session():
        handle = nvml.ask("nvmlDeviceGetHandleByUUID", info.uuid)
        if handle is None:
            return DeviceUsage()
        memory = nvml.ask("nvmlDeviceGetMemoryInfo", handle)
        rates = nvml.ask("nvmlDeviceGetUtilizationRates", handle)
        running = nvml.ask("nvmlDeviceGetComputeRunningProcesses", handle)
        return DeviceUsage(
            free_memory=memory.free if memory else None,
            utilization=rates.gpu / 100 if rates else None,
            processes=None if running is None else tuple(map(_process, running)),
        )


def _process(process: Any) -> ProcessInfo:
    name = nvml.ask("nvmlSystemGetProcessName", process.pid) or None
    return ProcessInfo(pid=process.pid, name=name, memory=process.usedGpuMemory)
