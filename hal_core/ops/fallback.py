"""The reference as an entry, for `host_fallback=True`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from hal_core.contract import Entry, HalWarning, NativeStream, Problem, reference
from hal_core.runtime import staging
from hal_core.runtime.device import Device

NAME = "host:reference"

_warned: set[tuple[Device, str]] = set()


def host_entry(problem: Problem) -> Entry:
    """Return the entry that fetches the inputs, computes on the host and stores the output."""
    *inputs, output = problem.operands
    assert output is not None

    def run(stream: NativeStream, buffers: Sequence[Any], workspace: object) -> None:
        arrays = [
            None if spec is None else staging.fetch(stream, buffer, spec)
            for spec, buffer in zip(inputs, buffers, strict=False)
        ]
        staging.store(stream, buffers[-1], output, reference.solve(problem, arrays))

    return Entry(name=NAME, build=lambda: run)


def warn_once(device: Device, operation: str) -> None:
    """Say that an operation runs on the host."""
    if (device, operation) not in _warned:
        _warned.add((device, operation))
        warnings.warn(
            f"No entry of {device} can do this {operation}, so it runs on the host, slowly.",
            HalWarning,
            stacklevel=2,
        )
