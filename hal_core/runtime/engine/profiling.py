"""Device timings of a queue's steps."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from hal_core.contract import NativeEvent, NativeStream

Stamp: TypeAlias = NativeEvent | int
"""A timed event, or the host's nanoseconds where work is synchronous."""

MOST_RECORDS = 65536
_DIGEST_EVERY = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class ProfileRecord:
    """One operation's time on the device, from `Stream.profile`.

    Attributes:
        name: The operation, such as "conv", or the user's kernel.
        entry: The entry that ran it.
        start_ns: When it began, on the clock of `time.perf_counter_ns`.
        duration_ns: How long it took.
        lane: Which of an out-of-order stream's native streams ran it.
    """

    name: str
    entry: str
    start_ns: int
    duration_ns: int
    lane: int = 0


def stamp(native: NativeStream) -> Stamp:
    """Note the time at which the work so far ends. The caller has the device active."""
    return time.perf_counter_ns() if native.synchronous else native.record(True)


@dataclass
class Profiler:
    """Times one queue's steps into its stream's list. Hold the queue's lock, with it active."""

    index: int
    records: deque[ProfileRecord]
    origin: tuple[Any, int]
    """One moment on the queue's clock and on the host's."""
    unread: deque[tuple[str, str, Any, Any]]

    def measure(
        self, native: NativeStream, step: Any, buffers: Sequence[Any], workspace: Any
    ) -> NativeEvent | None:
        """Run a step between two stamps, and return the second if it is an event."""
        if len(self.unread) >= _DIGEST_EVERY:
            self.digest()
        native.push_range(step.label)
        try:
            start = stamp(native)
            step.run(native, buffers, workspace)
            end = stamp(native)
        finally:
            native.pop_range()
        self.unread.append((step.name, step.entry, start, end))
        return None if isinstance(end, int) else end

    def digest(self) -> None:
        """Turn the stamps of finished steps into records."""
        while self.unread:
            name, entry, start, end = self.unread[0]
            if isinstance(end, int):
                began, took = start, end - start
            elif end.query():
                # Counted from the step before, since some vendors' intervals are float32.
                began = self.origin[1] + round(self.origin[0].elapsed(start) * 1e9)
                took = round(start.elapsed(end) * 1e9)
                self.origin = end, began + took
            else:
                return
            self.unread.popleft()
            times = {"start_ns": began, "duration_ns": took, "lane": self.index}
            self.records.append(ProfileRecord(name=name, entry=entry, **times))
