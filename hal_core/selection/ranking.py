"""Which of one backend's devices is the best now. docs/devices.md gives the formula."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from enum import IntEnum

from hal_core.contract import DeviceInfo, DeviceUsage

PREFERENCES = ("balanced", "memory", "idle", "speed")

_IDLE_UTILIZATION = 0.05
_IDLE_FREE_SHARE = 0.9
_UNKNOWN = 0.5
"""The value of a term that cannot be measured: neither the best nor the worst."""


class _State(IntEnum):
    LOADED = 0
    UNKNOWN = 1
    IDLE = 2


def rank(
    infos: Sequence[DeviceInfo], usage_of: Callable[[DeviceInfo], DeviceUsage], prefer: str
) -> list[DeviceInfo]:
    """Return the devices best first. Equals keep their order."""
    if len(infos) < 2:
        return list(infos)
    speeds = _speeds(infos)
    most_free = max(usage_of(info).free_memory or 0 for info in infos)

    def merit(info: DeviceInfo) -> tuple[float, ...]:
        usage = usage_of(info)
        others = _other_processes(usage)
        memory = _share(usage.free_memory, most_free)
        calm = _UNKNOWN if usage.utilization is None else 1 - usage.utilization
        alone = _UNKNOWN if others is None else 1 / (1 + others)
        speed = _share(speeds[info], max(known or 0 for known in speeds.values()))
        state = _state(info, usage)
        first: dict[str, tuple[float, ...]] = {
            "balanced": (),
            "memory": (memory,),
            "idle": (state, 0.7 * calm + 0.3 * alone),
            "speed": (speed,),
        }
        return (*first[prefer], state, 0.3 * memory + 0.25 * calm + 0.15 * alone + 0.3 * speed)

    return sorted(infos, key=merit, reverse=True)


def _state(info: DeviceInfo, usage: DeviceUsage) -> _State:
    filled = (
        usage.free_memory is not None
        and info.total_memory is not None
        and usage.free_memory < _IDLE_FREE_SHARE * info.total_memory
    )
    if filled or _other_processes(usage) or (usage.utilization or 0) > _IDLE_UTILIZATION:
        return _State.LOADED
    return _State.UNKNOWN if usage.utilization is None else _State.IDLE


def _other_processes(usage: DeviceUsage) -> int | None:
    if usage.processes is None:
        return None
    return len({process.pid for process in usage.processes} - {os.getpid()})


def _speeds(infos: Sequence[DeviceInfo]) -> dict[DeviceInfo, int | None]:
    """Cores times clock. A figure is used only if all have it, so that like meets like."""
    by_cores = all(info.cores for info in infos) or not all(info.compute_units for info in infos)
    clocked = all(info.clock_mhz for info in infos)
    speeds = {}
    for info in infos:
        width = info.cores if by_cores else info.compute_units
        speeds[info] = width * info.clock_mhz if width and info.clock_mhz and clocked else width
    return speeds


def _share(value: int | None, greatest: int) -> float:
    return _UNKNOWN if value is None else value / max(greatest, 1)
