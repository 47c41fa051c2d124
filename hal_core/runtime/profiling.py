"""Device timings of a stream's operations, and their export as a trace."""

from __future__ import annotations

import json
import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hal_core.contract import ArgumentError, NativeEvent
from hal_core.runtime.lane import Lane, Step

if TYPE_CHECKING:
    from hal_core.runtime.stream import Stream

MOST_RECORDS = 65536
_DIGEST_EVERY = 256


@dataclass(frozen=True, kw_only=True, slots=True)
class ProfileRecord:
    """One operation. Times are on the clock of `time.perf_counter_ns`."""

    name: str
    entry: str
    start_ns: int
    duration_ns: int
    lane: int = 0
    """Which of an out-of-order stream's native streams ran it."""


def anchor(lane: Lane) -> tuple[NativeEvent | int, int]:
    """Return one moment on an idle lane's clock and on the host's."""
    operation, stamp = lane.mark_time()
    operation.wait()
    return stamp, stamp if isinstance(stamp, int) else time.perf_counter_ns()


class Profiler:
    """Times one lane's steps into its stream's list, which keeps the newest records."""

    def __init__(self, lane: Lane, index: int, records: deque[ProfileRecord]) -> None:
        self._lane = lane
        self._index = index
        self._records = records
        self._raw: deque[tuple[str, str, Any, Any]] = deque()
        self.restart()

    def restart(self) -> None:
        """Tie the lane's clock to the host's. The lane is idle."""
        self._origin, self._origin_ns = anchor(self._lane)

    def measure(self, step: Step, buffers: Sequence[Any], workspace: Any) -> NativeEvent | None:
        """Run a step between two stamps, and return the second if it is an event."""
        native = self._lane.native
        if len(self._raw) >= _DIGEST_EVERY:
            self.digest()
        native.push_range(step.label)
        try:
            start = self._lane.stamp()
            step.run(native, buffers, workspace)
            end = self._lane.stamp()
        finally:
            native.pop_range()
        self._raw.append((step.name, step.entry, start, end))
        return None if isinstance(end, int) else end

    def digest(self) -> None:
        """Turn the stamps of finished steps into records."""
        with self._lane.lock, self._lane.opened.active():
            while self._raw:
                name, entry, start, end = self._raw[0]
                if isinstance(end, int):
                    start_ns, duration_ns = start, end - start
                elif end.query():
                    # Counted from the step before, since some vendors' intervals are float32.
                    start_ns = self._origin_ns + _nanoseconds(self._origin, start)
                    duration_ns = _nanoseconds(start, end)
                    self._origin, self._origin_ns = end, start_ns + duration_ns
                else:
                    return
                self._raw.popleft()
                self._records.append(
                    ProfileRecord(
                        name=name,
                        entry=entry,
                        start_ns=start_ns,
                        duration_ns=duration_ns,
                        lane=self._index,
                    )
                )

    def forget(self) -> None:
        """Drop the steps that are not yet records."""
        with self._lane.lock:
            self._raw.clear()


def _nanoseconds(earlier: Any, later: NativeEvent) -> int:
    return round(float(earlier.elapsed(later)) * 1e9)


def write_trace(path: str | os.PathLike[str], *streams: Stream) -> None:
    """Wait for profiling streams, and write their records as a Chrome trace for Perfetto."""
    from hal_core.runtime.stream import Stream

    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"write_trace: the path is {path!r}, but must be a file's name.")
    if not streams or not all(isinstance(stream, Stream) for stream in streams):
        raise ArgumentError("write_trace: give one or more profiling streams after the path.")
    events: list[dict[str, Any]] = []
    tracks: dict[tuple[int, int], int] = {}
    for number, stream in enumerate(streams):
        for record in stream.profile():
            known = (number, record.lane) in tracks
            track = tracks.setdefault((number, record.lane), len(tracks) + 1)
            place = {"pid": os.getpid(), "tid": track}
            if not known:
                title = f"{stream.device} stream {number}.{record.lane}, priority {stream.priority}"
                events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **place})
            times = {"ts": record.start_ns / 1000, "dur": record.duration_ns / 1000}
            details = {"name": record.name, "args": {"entry": record.entry}}
            events.append({"ph": "X", **details, **times, **place})
    try:
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ns"}, file)
    except OSError as error:
        raise ArgumentError(f"write_trace: cannot write {path}: {error.strerror}.") from error
