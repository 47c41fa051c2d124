"""A vendor's in-order stream, its events and its graphs."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from hal_core.contract.context import Buffer
from hal_core.contract.errors import UnsupportedError

_SPIN_SECONDS = 200e-6
_LONGEST_NAP_SECONDS = 500e-6


class NativeEvent(ABC):
    """A point in a stream. Any thread may ask about it, also after its stream is closed.

    The core records one after every operation and drops it when it is done with it, so making
    one should be cheap. Any method may raise DeviceLostError.
    """

    failure: BaseException | None = None
    """Once reached: why work between the stream's previous event and this one failed, if it did.

    The stream goes on after such a failure. The core reads this on every event, also on those
    that it never queried because a later one was reached. It never writes it, so a subclass may
    make it a property.
    """

    @abstractmethod
    def query(self) -> bool:
        """Say, without blocking, whether all work queued before this point has ended."""

    def wait(self, timeout: float) -> bool:
        """Block with the GIL released until the point is reached (True) or `timeout` seconds pass.

        The core passes short time-outs, so that Ctrl-C is answered. This default polls.
        """
        began = time.perf_counter()
        while not self.query():
            waited = time.perf_counter() - began
            if waited >= timeout:
                return False
            if waited > _SPIN_SECONDS:
                # Napping for a fraction of the time so far bounds the relative delay.
                time.sleep(min(waited / 16, _LONGEST_NAP_SECONDS))
        return True

    def elapsed(self, later: NativeEvent) -> float:
        """Return the device's seconds from here to `later`. Both are timed and reached."""
        raise UnsupportedError("This backend's events have no timing.")


class NativeGraph(ABC):
    """Recorded work that can be queued as a whole. The core drops it after its last launch ends."""

    @abstractmethod
    def launch(self, stream: NativeStream) -> None:
        """Queue the work on any stream of the device that captured it."""


class NativeStream(ABC):
    """A queue whose work runs in the order of submission.

    The core calls it from one thread at a time, keeps all memory (the host's too) alive until
    the work that uses it has ended, and never passes a size of 0. Work must start without any
    further call than `flush`, which follows each operation.
    """

    synchronous: bool = False
    """Each call does its work before it returns. `record` and `wait` are then never called."""
    handle: int | None = None
    """The vendor's own handle, for other libraries."""
    priority: int | None = None
    """Of a borrowed stream, if it is known."""
    dlpack_stream: int | None = None
    """What to pass as `stream` to a producer's `__dlpack__` to use its tensor on this stream."""

    @abstractmethod
    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        """Queue a copy from the host address `source`."""

    @abstractmethod
    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        """Queue a copy to the host address `destination`."""

    @abstractmethod
    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        """Queue a copy between two ranges of this device that do not overlap."""

    @abstractmethod
    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        """Queue the setting of each byte of a range to `byte`."""

    def record(self, timing: bool) -> NativeEvent:
        """Return an event for all that is queued so far.

        Raise UnsupportedError if `timing` is asked for and the vendor has none.
        """
        raise NotImplementedError("A stream that is not synchronous must implement record().")

    def wait(self, event: NativeEvent) -> None:
        """Hold later work back until an event of this device is reached, without blocking."""
        raise NotImplementedError("A stream that is not synchronous must implement wait().")

    def flush(self) -> None:
        """Send queued work to the device, for vendors that hold it back."""
        return None

    def capture(self, submit: Callable[[], None]) -> NativeGraph | None:
        """Call `submit`, which queues work on this stream, and record that instead of running it.

        Return None, without calling it, if there are no graphs: the core then replays a list.
        `submit` uses built entries, loaded kernels, `copy_on_device` and `fill` only. The stream
        is an idle one from `hal_create_stream`, and must be usable again if `submit` raises.
        """
        return None

    def push_range(self, name: str) -> None:
        """Open a named range for the vendor's profiler. Called on profiling streams only."""
        return None

    def pop_range(self) -> None:
        """Close the range that `push_range` opened."""
        return None

    def close(self) -> None:
        """Release the stream, which is idle. It is not called at exit or in a forked child."""
        return None
