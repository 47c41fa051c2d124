"""Captured work.

A capture first records a list of steps, so plans are made and weights packed as usual. Only when
it ends is the list handed to the vendor's capture, which is why graphs need no warm-up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from hal_core.contract import Buffer, CaptureError, NativeGraph, NativeStream
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK, Failure, new_submission
from hal_core.runtime.engine.pool import Allocation, Block, block_size, lend_on
from hal_core.runtime.engine.queue import MARKER, Queue, Step
from hal_core.runtime.streams.accesses import Accesses
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.view import View, new_view

Call: TypeAlias = tuple[Step, Sequence[Any]]

CAPTURE: ContextVar[Recording | None] = ContextVar("hal_recording", default=None)
"""The caller's capture. No stream knows of it, so other threads and tasks use theirs as ever."""


def open_recording() -> Recording | None:
    """Return what the caller is capturing."""
    recording = CAPTURE.get()
    # A task started inside a capture inherits the variable, and may outlive the capture.
    return recording if recording is not None and recording.is_open else None


def forbid_during_capture(what: str) -> None:
    """Raise if the caller is capturing."""
    if open_recording():
        raise CaptureError(
            f"{what} cannot happen while a graph is captured, since captured work does not run "
            "until it is replayed. Move it before or after the `with stream.capture()` block."
        )


def capture_natively(
    device: DeviceState, priority: int, run: Callable[[NativeStream], None]
) -> NativeGraph | None:
    """Return the vendor's graph of the work that `run` queues, if the vendor has graphs.

    A backend may launch urgent work differently, so it is captured on a stream as urgent.
    """
    streams, priority = device.capture_streams, min(priority, device.priority_range.default)
    with device.capture_lock, device.active():
        stream = streams[priority] = streams.get(priority) or device.create_stream(priority)
        return stream.capture(lambda: run(stream))


class Recording:
    """The steps of a graph, the memory that they touch, and all that they need kept alive."""

    def __init__(self, stream: object, queue: Queue, priority: int) -> None:
        self.stream = stream
        self.is_open = True
        self.calls: list[Call] = []
        self.accesses = Accesses()
        self.held: list[object] = []
        self.faults: list[tuple[str, View]] = []
        """Operations with their fault words, which each replay fetches."""
        self.replay = MARKER
        self._queue, self._priority = queue, priority
        self._temporaries: dict[Block, Allocation] = {}
        self._dropped: deque[Block] = deque()
        self._spare: list[Block] = []

    def new_view(self, layout: Layout) -> View:
        """Return an output that the graph owns, in the memory of a dropped one if that fits."""
        if not layout.nbytes:
            return new_view(layout, None)
        while self._dropped:
            self._spare.append(self._dropped.popleft())
        size = layout.block_bytes
        fitting = [block for block in self._spare if layout.nbytes <= block.size <= 16 * size]
        if fitting:
            # Of equal ones the newest, whose memory is the likeliest to be in the cache.
            block = min(reversed(fitting), key=lambda block: block.size)
            self._spare.remove(block)
        else:
            block = self._take(size, layout.nbytes)
        return View(layout, block.buffer, block, lend_on(self._temporaries[block], self._dropped))

    def add(self, call: Call, reads: Sequence[View], writes: Sequence[View]) -> None:
        """Record a step, and keep the memory of its operands from outside the graph."""
        if call[0].entry.startswith("host:"):
            forbid_during_capture(f"{call[0].name} on the host")
        self.calls.append(call)
        self.held += [view for view in (*reads, *writes) if view.record not in self._temporaries]
        self.accesses.add(reads, writes)

    def include(self, other: Recording) -> None:
        """Record a replay of another graph."""
        self.calls += other.calls
        self.faults += other.faults
        self.held.append(other)
        self.accesses.include(other.accesses)

    def finish(self) -> None:
        """Turn the list into one step."""
        self.held += self._temporaries.values()
        calls = self.calls
        if not calls:
            return
        workspace: Buffer | None = None
        workspace_bytes = max(step.workspace_bytes for step, _ in calls)
        device = self._queue.device
        if workspace_bytes:
            allocation = device.pool.allocate(
                block_size(workspace_bytes), self._queue, workspace_bytes
            )
            self.held.append(allocation)
            self.accesses.writes[allocation.block] = None
            workspace = allocation.block.buffer

        def run_list(stream: NativeStream, *unused: object) -> None:
            for step, buffers in calls:
                step.run(stream, buffers, workspace if step.workspace_bytes else None)

        native = capture_natively(device, self._priority, run_list)
        if native is None:
            self.replay = Step("graph", "core:replay", run_list)
            return

        # `calls` keeps alive the entries and the foreign memory that the graph points into.
        def launch(stream: NativeStream, *unused: object, calls: object = calls) -> None:
            native.launch(stream)

        self.replay = Step("graph", f"{device.plugin.name}:graph", launch)

    def _take(self, size: int, least: int) -> Block:
        allocation = self._queue.device.pool.allocate(size, self._queue, least)
        block = allocation.block
        self._temporaries[block] = allocation
        # Until the first replay it holds nothing, and reading it should say so.
        not_run = new_submission(self._queue, 0, "capture", None)
        not_run.done = True
        not_run.failure = Failure("its graph has not run", CaptureError("call `replay` first."))
        with ORDER_LOCK:
            for user in sorted(block.users(), key=lambda submission: submission.number):
                block.readers[user.queue] = user
            block.writer = not_run
        return block
