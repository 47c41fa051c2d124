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
    """One device, as this process sees it."""

    backend: str
    index: int
    """Its place among its backend's visible devices, from 0; also its DLPack device id."""
    uuid: str
    """The same in every process and under every visibility setting: leases go by it."""
    name: str
    is_accelerator: bool = True
    capability: tuple[int, int] | None = None
    compute_units: int | None = None
    """Multiprocessors, clusters or physical cores."""
    cores: int | None = None
    clock_mhz: int | None = None
    total_memory: int | None = None
    """In bytes."""
    validity: Validity = Validity.VALID
    visibility_token: str | None = None
    """What names it in its backend's visibility variables; None stands for the UUID."""
    extra: Mapping[str, object] = field(default_factory=dict, hash=False, compare=False)
    """Facts that only this vendor has. Values must be fit for JSON."""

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
    """A device's load at one moment."""

    free_memory: int | None = None
    """In bytes."""
    utilization: float | None = None
    """From 0 (idle) to 1 (always busy)."""
    processes: tuple[ProcessInfo, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class PriorityRange:
    """A device's stream priorities. A smaller number is more urgent: greatest <= least."""

    least: int = 0
    greatest: int = 0
    default: int = 0
