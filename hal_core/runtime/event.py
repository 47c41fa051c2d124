"""A point in a stream's work."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from hal_core.contract import ArgumentError, CaptureError, NativeEvent, WaitTimeoutError
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.lane import Lane, raise_failures
from hal_core.runtime.opened import OpenDevice
from hal_core.runtime.ordering import Operation, spoiled, wait_for_all
from hal_core.runtime.profiling import anchor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device


def deadline_after(timeout: object) -> float | None:
    """Return the `time.monotonic` at which a wait of `timeout` seconds ends."""
    if timeout is None:
        return None
    seconds: Any = timeout
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not seconds >= 0:
        raise ArgumentError(f"The timeout is {timeout!r}, but must be seconds from 0, or None.")
    return time.monotonic() + float(min(seconds, 1e12))


def wait_for_lanes(opened: OpenDevice, lanes: Sequence[Lane], deadline: float | None) -> None:
    """Block until these lanes' work so far has ended, and raise, once, if any of it failed."""
    _wait(opened, [last for last in map(Lane.last, lanes) if last is not None], deadline)
    raise_failures([(lane, math.inf) for lane in lanes])


def _wait(opened: OpenDevice, operations: Sequence[Operation], deadline: float | None) -> None:
    if not wait_for_all(operations, deadline):
        raise WaitTimeoutError(
            f"The work on {opened.info} has not ended in the time given. It goes on running."
        )
    opened.check()


class Event:
    """Made by `Stream.record`, `Tensor.copy_from` and `Graph.replay`. It can be awaited."""

    __slots__ = ("_recorded", "_stamp", "device")

    def __init__(
        self,
        device: Device,
        operations: Sequence[Operation] | None,
        stamp: NativeEvent | int | None = None,
    ) -> None:
        self.device = device
        self._recorded = operations
        self._stamp = stamp

    @property
    def _operations(self) -> Sequence[Operation]:
        if self._recorded is None:
            raise CaptureError(
                "This event belongs to captured work, which runs only when its graph is replayed. "
                "Use the event that `replay` returns."
            )
        return self._recorded

    def query(self) -> bool:
        """Say, without blocking, whether the work has ended."""
        ended = all(operation.query() for operation in self._operations)
        self.device._open().check()
        return ended

    def synchronize(self, timeout: float | None = None) -> None:
        """Block until the work has ended. A time-out raises WaitTimeoutError and stops no work."""
        deadline = deadline_after(timeout)
        forbid_during_capture("Waiting for an event")
        self._wait(deadline)

    def elapsed(self, later: Event) -> float:
        """Return the device's seconds from this event to a later one. Both must have ended."""
        if not isinstance(later, Event) or later.device is not self.device:
            raise ArgumentError(f"elapsed: {later!r} is not an event of {self.device}.")
        if not (self.query() & later.query()) and None not in (self._stamp, later._stamp):
            raise WaitTimeoutError("elapsed: an event has not been reached; synchronize it first.")
        start, end = self._stamp, later._stamp
        if start is None or end is None:
            raise ArgumentError("elapsed: an event has no timing; use `record(timing=True)`.")
        for operation in (*self._operations, *later._operations):
            if operation.failure is not None:
                raise operation.failure.error("elapsed: ")
        if isinstance(start, int) or isinstance(end, int):
            return (self._on_host_clock(end) - self._on_host_clock(start)) / 1e9
        with self.device._open().active():
            return start.elapsed(end)

    def __await__(self) -> Generator[Any, None, None]:
        return self._reached().__await__()

    def __repr__(self) -> str:
        return f"<Event on {self.device}>"

    def _wait(self, deadline: float | None) -> None:
        operations = self._operations
        _wait(self.device._open(), operations, deadline)
        raise_failures([(operation.lane, operation.number) for operation in operations])
        for operation in operations:
            if operation.failure is not None:
                raise spoiled(operation.failure)

    async def _reached(self) -> None:
        import asyncio

        forbid_during_capture("Awaiting an event")
        # Polling needs no thread, so a cancelled task leaves nothing behind.
        began = time.monotonic()
        while not self.query():
            waited = time.monotonic() - began
            await asyncio.sleep(0 if waited < 200e-6 else min(waited / 16, 0.01))
        self._wait(None)

    def _on_host_clock(self, stamp: NativeEvent | int) -> float:
        if isinstance(stamp, int):
            return stamp
        now, now_ns = anchor(self.device._transfer_stream()._lane)
        assert not isinstance(now, int)
        with self.device._open().active():
            return now_ns - stamp.elapsed(now) * 1e9
