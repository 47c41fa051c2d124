"""What stands behind a user's stream: one queue, or several for work that may overlap."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from hal_core.contract import ArgumentError, BoundedCache, NativeStream
from hal_core.runtime.engine import process
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Submission, hazards
from hal_core.runtime.engine.profiling import MOST_RECORDS, Profiler, ProfileRecord
from hal_core.runtime.engine.queue import Queue, Step
from hal_core.runtime.streams.recording import Recording, open_recording
from hal_core.runtime.streams.settings import StreamKind
from hal_core.runtime.tensors.view import View

Submitted = Sequence[Submission] | None
"""What to wait for; None for work that was captured instead."""

_MOST_QUEUES = 8


class QueueGroup:
    """The queues of a stream. They are closed once this is dropped and their work has ended."""

    def __init__(
        self,
        device: DeviceState,
        create: Callable[[], NativeStream],
        *,
        profiling: bool = False,
        shared: bool = False,
    ) -> None:
        self.device = device
        self.queues: list[Queue] = []
        self.records = deque[ProfileRecord](maxlen=MOST_RECORDS) if profiling else None
        self.shared = shared
        """Other libraries queue work here too."""
        self._create = create
        self._turn = 0
        device.close_dropped_queues()
        self.add()

    def add(self) -> Queue:
        """Create one more queue."""
        queue = Queue(self.device, self._create)
        try:
            if self.records is not None:
                queue.profiler = Profiler(len(self.queues), self.records, queue.now(), deque())
        finally:
            self.queues.append(queue)
        return queue

    def choose(self, reads: Sequence[AccessRecord], writes: Sequence[AccessRecord]) -> Queue:
        """Return the queue on which work on this memory is least likely to wait in vain."""
        with ORDER_LOCK:
            for needed in hazards(None, reads, writes):
                if needed.queue in self.queues and needed is needed.queue.last():
                    return self.queues[self.queues.index(needed.queue)]
        for queue in sorted(self.queues, key=lambda queue: bool(queue.pending)):
            last = queue.last()
            if last is None or last.query():
                return queue
        if len(self.queues) < _MOST_QUEUES:
            return self.add()
        self._turn += 1
        return self.queues[self._turn % len(self.queues)]

    def __del__(self) -> None:
        self.device.dropped_queues.update(self.queues)


class StreamState:
    """Sends steps to its queues, or to the graph that is being captured."""

    def __init__(self, group: QueueGroup, priority: int, kind: StreamKind) -> None:
        self.device = group.device
        self.priority = priority
        self.kind = kind
        self.records = group.records
        self.open_group: QueueGroup | None = group
        self.barrier: Submission | None = None
        """What all later work follows, on whichever queue it runs."""
        self.direct = group.queues[0] if kind is StreamKind.IN_ORDER else None
        """The queue that takes all work that is not captured, if there is such a one."""

    def __repr__(self) -> str:
        return f"<Stream on {self.device}, {self.kind}, priority {self.priority}>"

    @property
    def group(self) -> QueueGroup:
        """Its queues, unless it is closed."""
        if self.open_group is None:
            raise ArgumentError(f"{self!r} is closed. Make another with `device.stream()`.")
        return self.open_group

    @property
    def queue(self) -> Queue:
        """Its first queue."""
        return self.group.queues[0]

    @property
    def recording(self) -> Recording | None:
        """The graph that the caller is capturing here."""
        recording = open_recording()
        return recording if recording is not None and recording.stream is self else None

    def is_idle(self) -> bool:
        """Say, without blocking, whether all its work has ended."""
        return all(last is None or last.query() for last in map(Queue.last, self.group.queues))

    def poll(self) -> None:
        """Let go of what finished work has borrowed, so that its library can reuse the memory."""
        for queue in self.open_group.queues if self.open_group else ():
            if queue.pending:
                queue.poll()

    def submit(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[View],
        writes: Sequence[View],
        queue: Queue | None = None,
    ) -> Submitted:
        """Run or record any step."""
        if recording := self.recording:
            recording.add((step, buffers), reads, writes)
            return None
        read = [view.record for view in reads] + [view.record for view in writes if not view.whole]
        return [self.run_now(step, buffers, read, [view.record for view in writes], queue)]

    def run_now(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[AccessRecord],
        writes: Sequence[AccessRecord],
        queue: Queue | None = None,
    ) -> Submission:
        """Queue a step, even during a capture."""
        if self.kind is StreamKind.IN_ORDER:
            return self.queue.submit(step, buffers, reads, writes)
        queue, barrier = queue or self.group.choose(reads, writes), self.barrier
        return queue.submit(step, buffers, reads, writes, () if barrier is None else (barrier,))


def new_stream(
    device: DeviceState,
    priority: int,
    kind: StreamKind = StreamKind.IN_ORDER,
    profiling: bool = False,
) -> StreamState:
    """Create an asynchronous stream."""
    create = functools.partial(device.create_stream, priority)
    return StreamState(QueueGroup(device, create, profiling=profiling), priority, kind)


class DeviceStreams:
    """The streams that a device has one of."""

    def __init__(self, device: DeviceState) -> None:
        self.entered: ContextVar[tuple[StreamState, Any, Any] | None]
        self.entered = ContextVar(str(device), default=None)
        """The innermost `with stream:`, its Stream, and what was entered before it."""
        self.made_default: StreamState | None = None
        self._device = device
        self._transfer: StreamState | None = None
        self._borrowed: BoundedCache[int, QueueGroup] = BoundedCache(64)

    @property
    def default(self) -> StreamState:
        """The vendor's own default stream."""
        device, priority = self._device, self._device.priority_range.default

        def create() -> NativeStream:
            with device.active():
                return device.context.default_stream() or device.create_stream(priority)

        with process.SETUP:
            self.made_default = self.made_default or StreamState(
                QueueGroup(device, create, shared=True), priority, StreamKind.IN_ORDER
            )
        return self.made_default

    @property
    def transfer(self) -> StreamState:
        """The stream for copies that must not queue behind the user's other work."""
        device = self._device
        self._transfer = self._transfer or new_stream(device, device.priority_range.greatest)
        return self._transfer

    def borrow(self, obj: object) -> StreamState:
        """Return another library's stream."""
        device, default = self._device, self.made_default or self.default
        with device.active():
            handle = device.context.stream_handle(obj)
        if handle == default.queue.native.handle:
            return default

        def create(owner: object = obj) -> NativeStream:  # Holding it keeps the handle valid.
            with device.active():
                return device.context.borrow_stream(handle)

        group = self._borrowed.get(handle)
        group = group or self._borrowed.put(handle, QueueGroup(device, create, shared=True))
        priority = group.queues[0].native.priority
        priority = default.priority if priority is None else priority
        return StreamState(group, priority, StreamKind.IN_ORDER)


class _ByDevice(dict[DeviceState, DeviceStreams]):
    def __missing__(self, device: DeviceState) -> DeviceStreams:
        return self.setdefault(device, DeviceStreams(device))


STREAMS = _ByDevice()


def stream_for(device: DeviceState, given: StreamState | None = None) -> StreamState:
    """Return the stream that is given, checked, or else the caller's current one."""
    if given is None:
        streams = STREAMS[device]
        entered = streams.entered.get()
        return (streams.made_default or streams.default) if entered is None else entered[0]
    if given.device is not device:
        raise ArgumentError(f"The stream is on {given.device}, but the work is on {device}.")
    return given
