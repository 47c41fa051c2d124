"""Profiles as a trace."""

import json
import os
from collections.abc import Iterable
from typing import Any

from hal_core.contract import ArgumentError
from hal_core.runtime.engine.profiling import ProfileRecord
from hal_core.runtime.stream import Stream


def write_trace(path: str | os.PathLike[str], *streams: Stream) -> None:
    """Wait for profiling streams, and write their records as a Chrome trace for Perfetto.

    Args:
        path: The file to write. One that exists is replaced.
        *streams: One or more streams made with `profiling=True`. Each gets its own track.

    Raises:
        ArgumentError: A stream keeps no profile, or the file cannot be written.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"write_trace: the path is {path!r}, but must be a file's name.")
    if not streams or not all(isinstance(stream, Stream) for stream in streams):
        raise ArgumentError("write_trace: give one or more profiling streams after the path.")
    titled = (
        (f"{stream.device} stream {number}.{record.lane}, priority {stream.priority}", record)
        for number, stream in enumerate(streams)
        for record in stream.profile()
    )
    write_tracks(path, titled)


def write_tracks(path: str | os.PathLike[str], titled: Iterable[tuple[str, ProfileRecord]]) -> None:
    """Write records, each on the track of the title that comes with it."""
    events: list[dict[str, Any]] = []
    tracks: dict[str, int] = {}
    for title, record in titled:
        known = title in tracks
        place = {"pid": os.getpid(), "tid": tracks.setdefault(title, len(tracks) + 1)}
        if not known:
            events.append({"ph": "M", "name": "thread_name", "args": {"name": title}, **place})
        times = {"ts": record.start_ns / 1000, "dur": record.duration_ns / 1000}
        details = {"name": record.name, "args": {"entry": record.entry}}
        events.append({"ph": "X", **details, **times, **place})
    try:
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ns"}, file)
    except OSError as error:
        raise ArgumentError(f"write_trace: cannot write {path}: {error.strerror}.") from error
