"""Captured work.

A capture first records a list of steps, so plans are made and weights packed as usual. Only when
it ends is the list handed to the vendor's capture, which is why graphs need no warm-up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from hal_core.contract import Buffer, CaptureError, NativeStream
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Failure, new_submission
from hal_core.runtime.engine.pool import Allocation, Block, block_size, lend_on
from hal_core.runtime.engine.queue import MARKER, Queue, Step
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.view import View, new_view

Call: TypeAlias = tuple[Step, Sequence[Any]]

_recording: ContextVar[Recording | None] = ContextVar("hal_recording", default=None)


def forbid_during_capture(what: str, recording: Recording | None = None) -> None:
    """Raise if the caller is capturing, or if `recording` (that of the stream in use) is open."""
    recording = recording or _recording.get()
    # A task started inside a capture inherits the variable, and may outlive the capture.
    if recording is not None and recording.is_open:
        raise CaptureError(
            f"{what} cannot happen while a graph is captured, since captured work does not run "
            "until it is replayed. Move it before or after the `with stream.capture()` block."
        )


def _require_capturer(recording: Recording) -> None:
    """Raise unless the caller opened this capture: others' work would silently join the graph."""
    if _recording.get() is not recording:
        raise CaptureError(
            "Another thread or task is capturing a graph on this stream. Capture on a stream that "
            "nobody else uses, or submit this work to another."
        )


@contextmanager
def capturing(recording: Recording | None) -> Iterator[None]:
    """Mark the caller as capturing; None lifts the mark, for the core's own set-up work."""
    token = _recording.set(recording)
    try:
        yield
    finally:
        _recording.reset(token)


class Recording:
    """The steps of a graph, the memory that they touch, and all that they need kept alive."""

    def __init__(self, queue: Queue) -> None:
        self.is_open = True
        self.calls: list[Call] = []
        self.reads: dict[AccessRecord, None] = {}
        self.writes: dict[AccessRecord, None] = {}
        self.held: list[object] = []
        self.replay = MARKER
        self._queue = queue
        self._temporaries: dict[Block, Allocation] = {}
        self._dropped: deque[Block] = deque()
        self._spare: list[Block] = []

    def new_view(self, layout: Layout) -> View:
        """Return an output that the graph owns, in the memory of a dropped one if that fits."""
        _require_capturer(self)
        if not layout.nbytes:
            return new_view(layout, None)
        while self._dropped:
            self._spare.append(self._dropped.popleft())
        size = layout.block_bytes
        fitting = [block for block in self._spare if size <= block.size <= 16 * size]
        if fitting:
            # Of equal ones the newest, whose memory is the likeliest to be in the cache.
            block = min(reversed(fitting), key=lambda block: block.size)
            self._spare.remove(block)
        else:
            block = self._take(size)
        return View(layout, block.buffer, block, lend_on(self._temporaries[block], self._dropped))

    def add(
        self, calls: Iterable[Call], reads: Iterable[AccessRecord], writes: Iterable[AccessRecord]
    ) -> None:
        """Record steps, and their accesses taken together."""
        _require_capturer(self)
        for call in calls:
            if call[0].entry.startswith("host:"):
                forbid_during_capture(f"{call[0].name} on the host", self)
            self.calls.append(call)
        self.reads.update((record, None) for record in reads if record not in self.writes)
        self.writes.update((record, None) for record in writes)

    def hold(self, views: Iterable[View]) -> None:
        """Keep the memory of operands from outside the graph."""
        self.held += [view for view in views if view.record not in self._temporaries]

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
            allocation = device.pool.allocate(block_size(workspace_bytes), self._queue)
            self.held.append(allocation)
            self.writes[allocation.block] = None
            workspace = allocation.block.buffer

        def run_list(stream: NativeStream, *unused: object) -> None:
            for step, buffers in calls:
                step.run(stream, buffers, workspace if step.workspace_bytes else None)

        with device.capture_lock, device.active():
            stream = device.capture_stream = device.capture_stream or device.create_stream(
                device.priority_range.default
            )
            native = stream.capture(lambda: run_list(stream))
        if native is None:
            self.replay = Step("graph", "core:replay", run_list)
            return

        # `calls` keeps alive the entries and the foreign memory that the graph points into.
        def launch(stream: NativeStream, *unused: object, calls: object = calls) -> None:
            native.launch(stream)

        self.replay = Step("graph", f"{device.plugin.name}:graph", launch)

    def _take(self, size: int) -> Block:
        allocation = self._queue.device.pool.allocate(size, self._queue)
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
