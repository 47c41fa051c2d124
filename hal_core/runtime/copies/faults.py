"""Failures that a kernel reports through a word of the device's memory, with no wait."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from hal_core.contract import ArgumentError, NativeStream
from hal_core.contract._arrays import as_dtype
from hal_core.discovery.registry import registry
from hal_core.runtime.copies.with_host import pinned
from hal_core.runtime.engine.process import host_device
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.streams.state import StreamState
from hal_core.runtime.tensors.layout import dense_layout
from hal_core.runtime.tensors.view import View


def fail_if_set(operation: str, fault: View, result: View, stream: StreamState) -> None:
    """Make an operation's result a failed one if its fault word turns out not to be 0."""
    if recording := stream.recording:
        recording.faults.append((operation, fault))
        return
    nothing = Step(operation, "core:check", lambda *_: None)
    step, copies = with_checks(nothing, [(operation, fault)], stream)
    stream.run_now(step, (), (fault.record, result.record), (result.record, copies.record))


def with_checks(
    step: Step, faults: Sequence[tuple[str, View]], stream: StreamState
) -> tuple[Step, View]:
    """Return a step that also fetches these words, and the host memory that it writes.

    That memory is new for each run, so that runs in flight cannot hide each other's faults.
    """
    layout = dense_layout(host_device(registry()), (len(faults),), as_dtype("int32"))
    copies = pinned(stream.device, layout)
    start = copies.buffer.address or 0

    def run(native: NativeStream, buffers: Sequence[Any], workspace: Any) -> None:
        step.run(native, buffers, workspace)
        for place, (_, fault) in enumerate(faults):
            native.copy_to_host(start + 4 * place, fault.buffer, 4)

    def verdict(owner: object = copies) -> Exception | None:
        words = (ctypes.c_int32 * len(faults)).from_address(start)
        names = [name for (name, _), word in zip(faults, words, strict=True) if word]
        return ArgumentError(f"an index of {names[0]} is out of range.") if names else None

    checked = Step(step.name, step.entry, run, step.workspace_bytes)
    checked.label, checked.verdict = step.label, verdict
    return checked, copies
