"""Refuses, before anything runs, the cases that cannot fit."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable

import hal_core as hal
from hal_core.cli.benchmarking.shapes import Case
from hal_core.contract._arrays import as_dtype
from hal_core.contract.sizes import format_size

_FLOAT64_BYTES = 8
_REFERENCE_COPIES = 3  # each array, a working copy of it, and a difference


def refuse_oversized(device: hal.Device, cases: Iterable[Case], *, check: bool) -> None:
    """Raise OutOfMemoryError for the first case that the device or the host has no room for."""
    on_device, on_host = _room(device), host_room()
    for case in cases:
        tensors = case.shape.elements * as_dtype(case.types[2]).itemsize
        host = tensors if device.info.is_accelerator else 2 * tensors
        if check or case.network:
            host += _reference_bytes(case)
        needs = [(tensors, on_device, str(device)), (host, on_host, "the host")]
        for need, room, place in needs:
            if room is not None and need > room:
                raise hal.OutOfMemoryError(
                    f"{case.name} is too large: it needs {format_size(need)} of memory on {place},"
                    f" which has {format_size(room)} free. Use a smaller --mb, or leave it out."
                )


def _reference_bytes(case: Case) -> int:
    shape = case.shape
    sizes = (size + sum(pads) for size, pads in zip(shape.x_shape[2:], shape.padding, strict=True))
    padded = math.prod(shape.x_shape[:2]) * math.prod(sizes)
    return _FLOAT64_BYTES * (_REFERENCE_COPIES * shape.elements + padded)


def _room(device: hal.Device) -> int | None:
    free = device.usage().free_memory
    return device.info.total_memory if free is None else free


def host_room() -> int | None:
    """Return the host's free bytes, if they are known."""
    # The CPU's plugin knows about container limits, but may not be installed.
    with contextlib.suppress(hal.DeviceNotFoundError):
        return _room(hal.device(-1))
    with contextlib.suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None
