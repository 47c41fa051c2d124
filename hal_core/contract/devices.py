"""Facts about a device that can be had without opening it. What is unknown is None, never 0."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Validity(StrEnum):
    """Whether a device can be used."""

    VALID = "valid"
    UNKNOWN_DEVICE = "unknown_device"
    UNSUPPORTED_CAPABILITY = "unsupported_capability"


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One device, as this process sees it. What is unknown is None.

    Attributes:
        backend: Its plugin's name.
        index: Its place among its backend's visible devices, from 0; also its DLPack device id.
        uuid: The same in every process and under every visibility setting: leases go by it.
        name: Its model.
        is_accelerator: False for a CPU, which is never locked.
        capability: The vendor's (major, minor) version of its architecture.
        compute_units: Multiprocessors, clusters or physical cores.
        cores: The cores of all those together.
        clock_mhz: Their highest clock rate.
        total_memory: In bytes.
        validity: Whether it can be used.
        visibility_token: What names it in its backend's visibility variables; None stands for the
            UUID.
        extra: Facts that only this vendor has. Values must be fit for JSON.
    """

    backend: str
    index: int
    uuid: str
    name: str
    is_accelerator: bool = True
    capability: tuple[int, int] | None = None
    compute_units: int | None = None
    cores: int | None = None
    clock_mhz: int | None = None
    total_memory: int | None = None
    validity: Validity = Validity.VALID
    visibility_token: str | None = None
    extra: Mapping[str, object] = field(default_factory=dict, hash=False, compare=False)

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"


@dataclass(frozen=True, kw_only=True)
class ProcessInfo:
    """A process that is using a device."""

    pid: int
    name: str | None = None
    memory: int | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceUsage:
    """A device's load at one moment. What is unknown is None.

    Attributes:
        free_memory: In bytes.
        utilization: From 0 (idle) to 1 (always busy).
        processes: Those that use it, each with its `pid`, `name` and `memory`.
    """

    free_memory: int | None = None
    utilization: float | None = None
    processes: tuple[ProcessInfo, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class PriorityRange:
    """A device's stream priorities. A smaller number is more urgent.

    Attributes:
        least: The least urgent, and so the largest number.
        greatest: The most urgent.
        default: That of a stream which asks for none.
    """

    least: int = 0
    greatest: int = 0
    default: int = 0
