"""Captured work.

A capture first records a list of steps, so plans are made and weights packed as usual. Only when
it ends is the list handed to the vendor's capture, which is why graphs need no warm-up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from hal_core.contract import ArgumentError, Buffer, CaptureError, NativeGraph, NativeStream
from hal_core.runtime.capturing import forbid_during_capture, require_capturer
from hal_core.runtime.event import Event
from hal_core.runtime.lane import MARKER, Lane, Step
from hal_core.runtime.layout import Layout
from hal_core.runtime.ordering import ORDER, Failure, Record, new_operation
from hal_core.runtime.pool import Allocation, Block, block_size, lend_on
from hal_core.runtime.tensor import Tensor, new_tensor

if TYPE_CHECKING:
    from hal_core.runtime.stream import Stream

Call: TypeAlias = tuple[Step, Sequence[Any]]


class Recording:
    """The steps of a graph, the memory that they touch, and all that they need kept alive."""

    def __init__(self, lane: Lane) -> None:
        self.is_open = True
        self.calls: list[Call] = []
        self.reads: dict[Record, None] = {}
        self.writes: dict[Record, None] = {}
        self.held: list[object] = []
        self.replay = MARKER
        self._lane = lane
        self._temporaries: dict[Block, Allocation] = {}
        self._dropped: deque[Block] = deque()
        self._spare: list[Block] = []

    def new_tensor(self, layout: Layout) -> Tensor:
        """Return an output that the graph owns, in the memory of a dropped one if that fits."""
        require_capturer(self)
        if not layout.nbytes:
            return new_tensor(layout, None)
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
        return Tensor(layout, block.buffer, block, lend_on(self._temporaries[block], self._dropped))

    def add(self, calls: Iterable[Call], reads: Iterable[Record], writes: Iterable[Record]) -> None:
        """Record steps, and their accesses taken together."""
        require_capturer(self)
        for call in calls:
            if call[0].entry.startswith("host:"):
                forbid_during_capture(f"{call[0].name} on the host", self)
            self.calls.append(call)
        self.reads.update((record, None) for record in reads if record not in self.writes)
        self.writes.update((record, None) for record in writes)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        """Keep the memory of operands from outside the graph."""
        self.held += [
            tensor._owner for tensor in tensors if tensor._record not in self._temporaries
        ]

    def finish(self) -> None:
        """Turn the list into one step."""
        self.held += self._temporaries.values()
        calls = self.calls
        if not calls:
            return
        workspace: Buffer | None = None
        workspace_bytes = max(step.workspace_bytes for step, _ in calls)
        opened = self._lane.opened
        if workspace_bytes:
            allocation = opened.pool.allocate(block_size(workspace_bytes), self._lane)
            self.held.append(allocation)
            self.writes[allocation.block] = None
            workspace = allocation.block.buffer

        def run_list(stream: NativeStream, *unused: object) -> None:
            for step, buffers in calls:
                step.run(stream, buffers, workspace if step.workspace_bytes else None)

        with opened.capture_lock, opened.active():
            stream = opened.capture_stream = opened.capture_stream or opened.create_stream(
                opened.priority_range.default
            )
            native = stream.capture(lambda: run_list(stream))
        if native is None:
            self.replay = Step("graph", "core:replay", run_list)
        else:
            self.replay = Step("graph", f"{opened.plugin.name}:graph", _Launch(native, calls))

    def _take(self, size: int) -> Block:
        allocation = self._lane.opened.pool.allocate(size, self._lane)
        block = allocation.block
        self._temporaries[block] = allocation
        # Until the first replay it holds nothing, and reading it should say so.
        unborn = new_operation(self._lane, 0, "capture", None)
        unborn.done = True
        unborn.failure = Failure("its graph has not run", CaptureError("call `replay` first."))
        with ORDER:
            for user in sorted(block.users(), key=lambda operation: operation.number):
                block.readers[user.lane] = user
            block.writer = unborn
        return block


class _Launch:
    """A native graph, with the entries and foreign memory that it points into."""

    def __init__(self, native: NativeGraph, calls: list[Call]) -> None:
        self._native = native
        self._calls = calls

    def __call__(self, stream: NativeStream, buffers: object, workspace: object) -> None:
        self._native.launch(stream)


class Graph:
    """Work recorded by `with stream.capture()`. Each replay uses the same tensors' memory."""

    def __init__(self, stream: Stream, recording: Recording) -> None:
        self._stream = stream
        self._recording: Recording | None = recording

    def replay(self, *, stream: Stream | None = None) -> Event:
        """Queue the work as one operation, on the stream that captured it unless given another."""
        recording = self._recording
        if recording is None:
            raise ArgumentError("The graph is closed, or its capture failed. Capture it again.")
        if recording.is_open:
            raise CaptureError("A graph cannot be replayed before its `with` block has ended.")
        device = self._stream.device
        stream = self._stream if stream is None else device._stream_or_current(stream)
        reads, writes = tuple(recording.reads), tuple(recording.writes)
        outer = stream._recording
        if outer is not None:
            outer.add(recording.calls, reads, writes)
            outer.held.append(recording)
            return Event(device, None)
        return Event(device, [stream._queue(recording.replay, (), reads, writes)])

    def close(self) -> None:
        """Give up its memory. Queued replays finish, and tensors that are still held stay valid."""
        self._recording = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
