"""The reference as an entry, for `host_fallback=True`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from hal_core.contract import Entry, HalWarning, NativeStream, Problem
from hal_core.runtime.copies import blocking
from hal_core.runtime.engine.device_state import DeviceState

NAME = "host:reference"

_warned: set[tuple[DeviceState, str]] = set()


def host_entry(problem: Problem) -> Entry:
    """Return the entry that fetches the inputs, computes on the host and stores the outputs."""
    count = len(problem.outputs)

    def run(stream: NativeStream, buffers: Sequence[Any], workspace: object) -> None:
        operands: list[Any] = list(zip(buffers, problem.operands, strict=True))
        arrays = [
            spec and blocking.fetch(stream, buffer, spec) for buffer, spec in operands[:-count]
        ]
        for (buffer, spec), result in zip(operands[-count:], problem.solve(arrays), strict=True):
            blocking.store(stream, buffer, spec, result)

    return Entry(name=NAME, build=lambda: run)


def warn_once(device: DeviceState, operation: str) -> None:
    """Say that an operation runs on the host."""
    if (device, operation) not in _warned:
        _warned.add((device, operation))
        warnings.warn(
            f"No entry of {device} can do this {operation}, so it runs on the host, slowly.",
            HalWarning,
            stacklevel=2,
        )
