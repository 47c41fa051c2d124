"""Streams, their events and their graphs, as users hold them."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Self

from hal_core.contract import ArgumentError, CaptureError, WaitTimeoutError
from hal_core.contract._recovery import Scope, recovering
from hal_core.runtime.copies.faults import with_checks
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import Submission
from hal_core.runtime.engine.profiling import ProfileRecord, Stamp
from hal_core.runtime.streams.recording import CAPTURE, Recording, forbid_during_capture
from hal_core.runtime.streams.settings import StreamKind
from hal_core.runtime.streams.state import STREAMS, StreamState, Submitted, stream_for
from hal_core.runtime.streams.tracing import forbid_during_trace
from hal_core.runtime.streams.waiting import deadline_after, wait_for_queues, wait_for_results

if TYPE_CHECKING:
    from hal_core.runtime.device import Device


@recovering
class Stream:
    """A queue of work on one device, made by `Device.stream`.

    Whatever the streams and their kinds, results are those of a run in the order of submission.
    `with stream:` makes it the current stream of this thread or task; that neither waits nor
    closes. Every method of a closed stream but `close` and `profile` raises ArgumentError.

    Example:
        >>> device = hal.device("cpu")
        >>> with device.stream(priority="max"):
        ...     y = hal.add(device.zeros(2), 1)
        >>> y.numpy().tolist()
        [1.0, 1.0]
    """

    def __init__(self, state: StreamState) -> None:
        self._state = state

    @property
    def device(self) -> Device:
        """The device that runs its work."""
        return _facade(self._state.device)

    @property
    def priority(self) -> int:
        """The effective priority; a smaller number is more urgent."""
        return self._state.priority

    @property
    def kind(self) -> StreamKind:
        """`IN_ORDER` or `OUT_OF_ORDER`."""
        return self._state.kind

    @property
    def flags(self) -> int:
        """oneDNN's bits: 1 in order, 2 out of order, 4 profiling."""
        order = 2 if self.kind is StreamKind.OUT_OF_ORDER else 1
        return order | (0 if self._state.records is None else 4)

    @property
    def handle(self) -> int | None:
        """The vendor's handle of an in-order stream; None for an out-of-order one."""
        queue = self._state.queue
        return None if self.kind is StreamKind.OUT_OF_ORDER else queue.native.handle

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until all work so far has ended.

        Args:
            timeout: The most seconds to wait; None is no limit.

        Raises:
            WaitTimeoutError: The time ran out. The work goes on.
            BackendError: Some of the work failed. Each failure is raised once.
            CaptureError: A graph is being captured.
        """
        deadline = deadline_after(timeout)
        forbid_during_capture("Waiting for a stream")
        group, queue = self._state.group, self._state.queue
        if group.shared and not queue.synchronous and timeout != 0:
            queue.mark()  # Covers what other libraries queued.
        wait_for_queues(group.device, group.queues, deadline)

    def query(self) -> bool:
        """Ask about the work so far, without blocking.

        Returns:
            Whether all that was submitted through hal has ended.

        Raises:
            DeviceLostError: The device's context is dead.
        """
        ended = self._state.is_idle()
        self._state.device.check()
        return ended

    def record(self, timing: bool = False) -> Event:
        """Mark the end of the work so far.

        Args:
            timing: Note the device's time too, for `Event.elapsed`.

        Returns:
            The event of that point.

        Raises:
            UnsupportedError: The backend has no timing.
            CaptureError: This stream is capturing.
        """
        state = self._state
        if state.recording is not None:
            forbid_during_capture("Recording an event")
        first, *rest = state.group.queues
        others = [queue.mark() for queue in rest]
        if not timing:
            return Event(state.device, [first.mark(), *others])
        state.barrier, stamp = first.mark_time(others)
        return Event(state.device, [state.barrier, *others], stamp)

    def wait(self, event: Event) -> None:
        """Make later work wait for an event. Work on tensors needs no such call.

        Args:
            event: An event of any device. For another device's, the host waits.

        Raises:
            ArgumentError: It is no event.
            CaptureError: This stream is capturing, or the event is of captured work.
        """
        if not isinstance(event, Event):
            raise ArgumentError(f"wait: {event!r} is no event. Get one from `stream.record()`.")
        if self._state.recording is not None:
            forbid_during_capture("Waiting for an event")
        self._state.barrier = self._state.queue.mark(event._submissions)

    def close(self) -> None:
        """Wait for its work, and release it. Closing it again does nothing.

        Raises:
            ArgumentError: It is the device's default stream.
            BackendError: Some of its work failed. It is closed all the same.
        """
        state = self._state
        if state.open_group is None:
            return
        if state is STREAMS[state.device].made_default:
            raise ArgumentError(f"The default stream of {state.device} cannot be closed.")
        forbid_during_capture("Closing a stream")
        try:
            if state.device.fault is None:
                self._digest_profile()
        finally:
            state.open_group = state.direct = state.barrier = None
            state.device.close_dropped_queues()

    def profile(self) -> list[ProfileRecord]:
        """Wait for the work so far, and list its times.

        Returns:
            A record for each of the newest 65536 operations, oldest first.

        Raises:
            ArgumentError: The stream was made without `profiling=True`.
        """
        records = self._profile_records()
        if self._state.open_group is not None:
            self._digest_profile()
        return sorted(records.copy(), key=lambda record: record.start_ns)

    def reset_profile(self) -> None:
        """Forget the times of the operations submitted so far.

        Raises:
            ArgumentError: The stream was made without `profiling=True`.
        """
        records, group = self._profile_records(), self._state.open_group
        for queue in group.queues if group else ():
            with queue.lock:
                if queue.profiler is not None:
                    queue.profiler.unread.clear()
        records.clear()

    def capture(self) -> contextlib.AbstractContextManager[Graph]:
        """Make this stream current in a `with` block, and record its work instead of running it.

        Only this thread's or task's work is recorded. Others may use the stream meanwhile.

        Returns:
            A context manager that gives the graph, which can be replayed once the block has ended.

        Raises:
            CaptureError: The block waits, records an event, copies to or from the host, exports a
                tensor, makes a layer or begins another capture.

        Example:
            >>> device = hal.device("cpu")
            >>> x = device.zeros(2)
            >>> with device.stream().capture() as graph:
            ...     y = hal.add(x, 1)
            >>> _ = x.copy_from([3, 4]), graph.replay()
            >>> y.numpy().tolist()
            [4.0, 5.0]
        """
        return _Capture(self)

    def __enter__(self) -> Self:
        self._state.queue.device.check()
        entered = STREAMS[self._state.device].entered
        entered.set((self._state, self, entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        entered = STREAMS[self._state.device].entered
        if innermost := entered.get():
            entered.set(innermost[2])

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        handle = self.handle
        if handle is None or not self._state.device.speaks_cuda_protocols:
            raise AttributeError(f"{self!r} is not one CUDA stream.")
        return lambda: (0, handle)

    def __repr__(self) -> str:
        return repr(self._state)

    def _profile_records(self) -> deque[ProfileRecord]:
        if self._state.records is None:
            raise ArgumentError(f"{self!r} keeps no profile. Make it with `profiling=True`.")
        return self._state.records

    def _digest_profile(self) -> None:
        self.synchronize()
        for queue in self._state.group.queues:
            if queue.profiler is not None:
                with queue.lock, queue.device.active():
                    queue.profiler.digest()


@recovering
class Event:
    """A point in a stream's work, from `Stream.record`, `Tensor.copy_from`, a kernel or a replay.

    `await event` is `synchronize` for asyncio.
    """

    __slots__ = ("_device", "_stamp", "_submitted")

    def __init__(
        self, device: DeviceState, submitted: Submitted, stamp: Stamp | None = None
    ) -> None:
        self._device = device
        self._submitted = submitted
        self._stamp = stamp

    @property
    def device(self) -> Device:
        """The device that runs the work."""
        return _facade(self._device)

    def query(self) -> bool:
        """Ask about the work, without blocking.

        Returns:
            Whether it has ended, well or badly.

        Raises:
            CaptureError: The work was captured, not queued.
        """
        ended = all(submission.query() for submission in self._submissions)
        self._device.check()
        return ended

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work has ended.

        Args:
            timeout: The most seconds to wait; None is no limit.

        Raises:
            WaitTimeoutError: The time ran out. The work goes on.
            BackendError: The work failed.
            CaptureError: The work was captured, or a graph is being captured.
        """
        deadline = deadline_after(timeout)
        forbid_during_capture("Waiting for an event")
        wait_for_results(self._device, self._submissions, deadline)

    def elapsed(self, later: Event) -> float:
        """Measure the device's time between two events from `record(timing=True)`.

        Args:
            later: An event of the same device.

        Returns:
            The seconds from this event to that one.

        Raises:
            ArgumentError: One has no timing, or they are of different devices.
            WaitTimeoutError: One has not been reached yet.
        """
        if not isinstance(later, Event) or later._device is not self._device:
            raise ArgumentError(f"elapsed: {later!r} is not an event of {self._device}.")
        start, end = self._stamp, later._stamp
        if not (self.query() & later.query()) and None not in (start, end):
            raise WaitTimeoutError("elapsed: an event has not been reached; synchronize it first.")
        if start is None or end is None:
            raise ArgumentError("elapsed: an event has no timing; use `record(timing=True)`.")
        for submission in (*self._submissions, *later._submissions):
            if submission.failure is not None:
                raise submission.failure.error("elapsed: ")
        if isinstance(start, int) or isinstance(end, int):
            return (self._on_host_clock(end) - self._on_host_clock(start)) / 1e9
        with self._device.active():
            return start.elapsed(end)

    def __await__(self) -> Generator[Any, None, None]:
        return self._reached().__await__()

    def __repr__(self) -> str:
        return f"<Event on {self._device}>"

    @property
    def _submissions(self) -> Sequence[Submission]:
        if self._submitted is None:
            raise CaptureError(
                "This event belongs to captured work, which runs only when its graph is replayed. "
                "Use the event that `replay` returns."
            )
        return self._submitted

    async def _reached(self) -> None:
        import asyncio

        forbid_during_capture("Awaiting an event")
        # Polling needs no thread, so a cancelled task leaves nothing behind.
        began = time.monotonic()
        while not self.query():
            waited = time.monotonic() - began
            await asyncio.sleep(0 if waited < 200e-6 else min(waited / 16, 0.01))
        wait_for_results(self._device, self._submissions, None)

    def _on_host_clock(self, stamp: Stamp) -> float:
        if isinstance(stamp, int):
            return stamp
        now, now_ns = STREAMS[self._device].transfer.queue.now()
        assert not isinstance(now, int)
        with self._device.active():
            return now_ns - stamp.elapsed(now) * 1e9


@recovering
class Graph:
    """Work recorded by `with stream.capture()`. Each replay uses the same tensors' memory.

    It owns its temporaries and workspace until `close`, or the end of a `with graph:` block.
    """

    def __init__(self, stream: StreamState, recording: Recording) -> None:
        self._stream = stream
        self._recording: Recording | None = recording

    def replay(self, *, stream: Stream | None = None) -> Event:
        """Queue the work as one operation.

        Args:
            stream: Any stream of the device; by default the one that captured it.

        Returns:
            The event of its end.

        Raises:
            ArgumentError: The graph is closed, or its capture failed.
            CaptureError: Its `with` block has not ended yet.
        """
        forbid_during_trace("A graph's replay")
        recording, device = self._recording, self._stream.device
        if recording is None:
            raise ArgumentError("The graph is closed, or its capture failed. Capture it again.")
        if recording.is_open:
            raise CaptureError("A graph cannot be replayed before its `with` block has ended.")
        state = self._stream if stream is None else stream_for(device, stream_state(stream))
        if outer := state.recording:
            outer.include(recording)
            return Event(device, None)
        step, accesses = recording.replay, recording.accesses
        reads, writes = accesses.reads_after(step.label), tuple(accesses.writes)
        if recording.faults:
            step, copies = with_checks(step, recording.faults, state)
            writes += (copies.record,)
        return Event(device, [state.run_now(step, (), reads, writes)])

    def close(self) -> None:
        """Give up its memory. Queued replays finish, and tensors that are still held stay valid."""
        self._recording = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Capture(Scope):
    """The `with` block of `Stream.capture`."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._entered = STREAMS[stream._state.device].entered
        self._open: tuple[Graph, Recording, Any] | None = None
        self._finished = False

    def __enter__(self) -> Graph:
        forbid_during_capture("Another capture")
        forbid_during_trace("A capture")
        state = self._stream._state
        recording = Recording(state, state.queue, state.priority)
        graph = Graph(state, recording)
        self._finished, self._open = False, (graph, recording, self._entered.get())
        self._stream.__enter__()
        CAPTURE.set(recording)
        return graph

    @recovering
    def _exit(self, *exception: Any) -> None:
        try:
            if self._open and exception[0] is None:
                self._open[1].finish()
                self._finished = True
        finally:
            self._end()

    def _end(self) -> None:
        if self._open:
            graph, recording, outer_stream = self._open
            if not self._finished:
                graph.close()
            recording.is_open = False
            CAPTURE.set(None)
            self._entered.set(outer_stream)
            self._open = None


def stream_state(stream: object) -> StreamState | None:
    """Return the state behind a `stream` argument."""
    if isinstance(stream, Stream):
        return stream._state
    if stream is None:
        return None
    raise ArgumentError(
        f"The stream is {stream!r}, but must be from `device.stream()`. For another library's "
        "stream, use `device.borrow_stream`."
    )


def _facade(device: DeviceState) -> Device:
    from hal_core.runtime.device import facade

    return facade(device)
