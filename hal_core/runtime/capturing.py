"""Whether this thread or task is capturing a graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from hal_core.contract import CaptureError

if TYPE_CHECKING:
    from hal_core.runtime.graph import Recording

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


def require_capturer(recording: Recording) -> None:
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
