"""A user's stream: one lane, or several for work that may overlap."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from hal_core.contract import ArgumentError, NativeStream
from hal_core.runtime.capturing import capturing, forbid_during_capture
from hal_core.runtime.event import Event, deadline_after, wait_for_lanes
from hal_core.runtime.graph import Graph, Recording
from hal_core.runtime.lane import Lane, Step
from hal_core.runtime.opened import OpenDevice
from hal_core.runtime.ordering import ORDER, Operation, Record, hazards
from hal_core.runtime.profiling import MOST_RECORDS, Profiler, ProfileRecord
from hal_core.runtime.stream_settings import StreamKind
from hal_core.runtime.tensor import Tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_MOST_LANES = 8


class LaneGroup:
    """The lanes of a stream. They are closed once this is dropped and their work has ended."""

    def __init__(
        self,
        opened: OpenDevice,
        create: Callable[[], NativeStream],
        *,
        profiling: bool = False,
        shared: bool = False,
    ) -> None:
        self.lanes: list[Lane] = []
        self.records: deque[ProfileRecord] | None = (
            deque(maxlen=MOST_RECORDS) if profiling else None
        )
        self.shared = shared
        """Other libraries queue work here too."""
        self._opened = opened
        self._create = create
        self._turn = 0
        self.add()

    def add(self) -> Lane:
        """Create one more lane."""
        lane = Lane(self._opened, self._create)
        try:
            if self.records is not None:
                lane.profiler = Profiler(lane, len(self.lanes), self.records)
        finally:
            self.lanes.append(lane)
        return lane

    def choose(self, reads: Sequence[Record], writes: Sequence[Record]) -> Lane:
        """Return the lane on which work on this memory is least likely to wait in vain."""
        with ORDER:
            for needed in hazards(None, reads, writes):
                if needed.lane in self.lanes and needed is needed.lane.last():
                    return needed.lane
        for lane in self.lanes:
            if not lane.pending:
                return lane
        for lane in self.lanes:
            last = lane.last()
            if last is None or last.query():
                return lane
        if len(self.lanes) < _MOST_LANES:
            return self.add()
        self._turn += 1
        return self.lanes[self._turn % len(self.lanes)]

    def __del__(self) -> None:
        self._opened.dropped_lanes.extend(self.lanes)


class Stream:
    """A queue of work on one device, made by `Device.stream`.

    Whatever the streams and their kinds, results are those of a run in the order of submission.
    """

    def __init__(self, device: Device, group: LaneGroup, priority: int, kind: StreamKind) -> None:
        self._device = device
        self._priority = priority
        self._kind = kind
        self._open_group: LaneGroup | None = group
        self._records = group.records
        self._recording: Recording | None = None
        self._barrier: Operation | None = None
        """What all later work follows, on whichever lane it runs."""
        self._direct: Lane | None = None
        """The lane that takes all work as it comes, if there is such a one."""
        self._update_direct()

    @property
    def device(self) -> Device:
        """The device that runs its work."""
        return self._device

    @property
    def priority(self) -> int:
        """The effective priority; a smaller number is more urgent."""
        return self._priority

    @property
    def kind(self) -> StreamKind:
        """`IN_ORDER` or `OUT_OF_ORDER`."""
        return self._kind

    @property
    def flags(self) -> int:
        """oneDNN's bits: 1 in order, 2 out of order, 4 profiling."""
        order = 2 if self._kind is StreamKind.OUT_OF_ORDER else 1
        return order | (0 if self._records is None else 4)

    @property
    def handle(self) -> int | None:
        """The vendor's handle of an in-order stream; None for an out-of-order one."""
        lane = self._lane
        return None if self._kind is StreamKind.OUT_OF_ORDER else lane.native.handle

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all work so far has ended, and raise, once, if any of it failed."""
        deadline = deadline_after(timeout)
        forbid_during_capture("Waiting for a stream", self._recording)
        group, lane = self._group, self._lane
        if group.shared and not lane.synchronous and timeout != 0:
            lane.mark()  # Covers what other libraries queued.
        wait_for_lanes(lane.opened, group.lanes, deadline)

    def query(self) -> bool:
        """Say, without blocking, whether all work that was submitted through hal has ended."""
        lasts = [lane.last() for lane in self._group.lanes]
        ended = all(last is None or last.query() for last in lasts)
        self._device._open().check()
        return ended

    def record(self, timing: bool = False) -> Event:
        """Return an event for all work so far. With `timing` it can be used in `elapsed`."""
        if self._recording is not None:
            forbid_during_capture("Recording an event", self._recording)
        lanes = self._group.lanes
        if not timing:
            return Event(self._device, [lane.mark() for lane in lanes])
        others = [lane.mark() for lane in lanes[1:]]
        operation, stamp = lanes[0].mark_time(others)
        self._barrier = operation
        return Event(self._device, [operation, *others], stamp)

    def wait(self, event: Event) -> None:
        """Make later work wait for an event. The host waits if it is another device's."""
        if not isinstance(event, Event):
            raise ArgumentError(f"wait: {event!r} is no event. Get one from `stream.record()`.")
        if self._recording is not None:
            forbid_during_capture("Waiting for an event", self._recording)
        self._barrier = self._lane.mark(event._operations)

    def close(self) -> None:
        """Wait for its work, and release it. Closing it again does nothing."""
        if self._open_group is None:
            return
        if self is self._device._default_stream:
            raise ArgumentError(f"The default stream of {self._device} cannot be closed.")
        forbid_during_capture("Closing a stream", self._recording)
        opened = self._device._open()
        try:
            if opened.fault is None:
                self._digest_profile()
        finally:
            self._open_group = self._direct = self._barrier = None
            opened.close_dropped_lanes()

    def profile(self) -> list[ProfileRecord]:
        """Wait, and return a record for each of the newest 65536 operations, oldest first."""
        records = self._profile_records()
        if self._open_group is not None:
            self._digest_profile()
        return sorted(records.copy(), key=lambda record: record.start_ns)

    def reset_profile(self) -> None:
        """Forget the operations submitted so far."""
        records = self._profile_records()
        for lane in self._open_group.lanes if self._open_group else ():
            if lane.profiler is not None:
                lane.profiler.forget()
        records.clear()

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Make this stream current, and record its work in a graph instead of running it."""
        forbid_during_capture("Another capture", self._recording)
        recording = self._recording = Recording(self._lane)
        self._update_direct()
        graph = Graph(self, recording)
        try:
            with self, capturing(recording):
                yield graph
            recording.finish()
        except BaseException:
            graph._recording = None
            raise
        finally:
            recording.is_open = False
            self._recording = None
            self._update_direct()

    def __enter__(self) -> Self:
        self._lane.opened.check()
        current = self._device._current
        current.set((self, current.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        current = self._device._current
        entered = current.get()
        if entered is not None:
            current.set(entered[1])

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        handle = self.handle
        if handle is None or not self._device._speaks_cuda_protocols:
            raise AttributeError(f"{self!r} is not one CUDA stream.")
        return lambda: (0, handle)

    def __repr__(self) -> str:
        return f"<Stream on {self._device}, {self._kind}, priority {self._priority}>"

    @property
    def _group(self) -> LaneGroup:
        if self._open_group is None:
            raise ArgumentError(f"{self!r} is closed. Make another with `device.stream()`.")
        return self._open_group

    @property
    def _lane(self) -> Lane:
        return self._group.lanes[0]

    def _poll(self) -> None:
        """Let go of what finished work has borrowed, so that its library can reuse the memory."""
        for lane in self._open_group.lanes if self._open_group else ():
            if lane.pending:
                lane.poll()

    def _update_direct(self) -> None:
        plain = self._kind is StreamKind.IN_ORDER and self._recording is None
        self._direct = self._lane if plain and self._open_group else None

    def _profile_records(self) -> deque[ProfileRecord]:
        if self._records is None:
            raise ArgumentError(f"{self!r} keeps no profile. Make it with `profiling=True`.")
        return self._records

    def _digest_profile(self) -> None:
        self.synchronize()
        for lane in self._group.lanes:
            if lane.profiler is not None:
                lane.profiler.digest()

    def _submit(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        lane: Lane | None = None,
    ) -> Event:
        """Run or record any step."""
        read_records = [tensor._record for tensor in reads]
        read_records += [tensor._record for tensor in writes if not tensor._whole]
        written = [tensor._record for tensor in writes]
        if self._recording is not None:
            self._recording.add([(step, buffers)], read_records, written)
            self._recording.hold([*reads, *writes])
            return Event(self._device, None)
        return Event(self._device, [self._queue(step, buffers, read_records, written, lane)])

    def _queue(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[Record],
        writes: Sequence[Record],
        lane: Lane | None = None,
    ) -> Operation:
        """Run a step now, even during a capture."""
        if self._kind is StreamKind.IN_ORDER:
            return self._lane.submit(step, buffers, reads, writes)
        lane = lane or self._group.choose(reads, writes)
        barrier = self._barrier
        return lane.submit(step, buffers, reads, writes, () if barrier is None else (barrier,))
