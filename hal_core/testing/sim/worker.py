"""The thread that runs one stream's work, and the events that it reaches."""

from __future__ import annotations

import _thread
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from hal_core.contract import BackendError, NativeEvent
from hal_core.testing.sim.devices import Card

_IDLE_SECONDS = 1.0
_handles = itertools.count(0x5100)
_workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()


class SimEvent(NativeEvent):
    """A point that is reached once."""

    def __init__(self, card: Card, timing: bool = False) -> None:
        self.card = card
        self._timing = timing
        self._reached_ns: int | None = None
        # A bare lock costs a tenth of a threading.Event, and there is one for each operation.
        self._gate = threading.Lock()
        self._gate.acquire()

    def reach(self, failure: BaseException | None = None) -> None:
        """Mark the point as reached, and wake those who wait."""
        self.failure = failure
        self._reached_ns = time.perf_counter_ns()
        self._gate.release()

    def block(self) -> None:
        """Wait until it is reached, even on a lost device."""
        while not self._reached_within(_IDLE_SECONDS):
            pass

    def query(self) -> bool:
        self.card.check_alive()
        return self._reached_ns is not None

    def wait(self, timeout: float) -> bool:
        self.card.check_alive()
        self._reached_within(timeout)
        return self.query()

    def elapsed(self, later: NativeEvent) -> float:
        self.card.check_alive()
        if not (isinstance(later, SimEvent) and self._timing and later._timing):
            raise BackendError("Both events must be recorded with timing.")
        if self._reached_ns is None or later._reached_ns is None:
            raise BackendError("Both events must have been reached.")
        return (later._reached_ns - self._reached_ns) / 1e9

    def _reached_within(self, seconds: float) -> bool:
        if self._reached_ns is None and self._gate.acquire(timeout=max(seconds, 0)):
            self._gate.release()
        return self._reached_ns is not None


class Worker:
    """An in-order queue. Its thread starts with the first work, and ends when idle or stopped."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.handle = next(_handles)
        self.closed = False
        self.injected: list[BaseException] = []
        """The next pieces of work fail with these instead of running."""
        self._queue: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._started: threading.Event | None = None
        self._failure: BaseException | None = None
        _workers[self.handle] = self

    def submit(self, work: Callable[..., object], *args: object) -> None:
        """Queue `work(*args)`. What it raises is the failure of the next event."""
        self._check_usable()
        if self.injected:
            self._put(self._fail, self.injected.pop(0))
        else:
            self._put(work, *args)

    def record(self, timing: bool) -> SimEvent:
        """Return an event for all that is queued."""
        self._check_usable()
        event = SimEvent(self.card, timing)
        self._put(self._reach, event)
        return event

    def hold_until(self, event: SimEvent) -> None:
        """Keep later work from starting before `event` is reached."""
        self._check_usable()
        self._put(event.block)

    def stop(self, patience: float) -> None:
        """End the thread once its queue is empty, waiting at most `patience` seconds for that."""
        if started := self._started:
            self._queue.put(None)
            # A thread cannot be joined before it has started, which on a busy machine takes long.
            thread = self._thread if started.wait(patience) else None
            if thread is not None and thread is not threading.current_thread():
                thread.join(patience)

    def _check_usable(self) -> None:
        self.card.check_alive()
        if self.closed:
            raise BackendError(f"Simulated stream {self.handle:#x} was used after it was closed.")

    def _put(self, *item: object) -> None:
        with self._lock:
            self._queue.put(item)
            if self._started is None:
                # From another thread, which no Ctrl-C reaches. Asking it twice does no harm.
                _thread.start_new_thread(self._start, (started := threading.Event(),))
                self._started = started

    def _start(self, started: threading.Event) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(
                    target=self._serve, name=f"hal-sim-{self.handle:#x}", daemon=True
                )
                thread.start()
                self._thread = thread
        started.set()

    def _serve(self) -> None:
        while True:
            if not self._run_next():
                with self._lock:
                    if self._queue.empty():
                        self._thread = self._started = None
                        return

    def _run_next(self) -> bool:
        # A method of its own, so that no finished work stays referenced while the thread idles.
        try:
            item = self._queue.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            return False
        if item is None:
            return False
        try:
            item[0](*item[1:])
        except BaseException as error:
            self._fail(error)
        return True

    def _fail(self, error: BaseException) -> None:
        if self._failure is None:
            self._failure = error

    def _reach(self, event: SimEvent) -> None:
        failure, self._failure = self._failure, None
        event.reach(failure)


def find(handle: object) -> Worker | None:
    """Return the worker of the open stream that has this handle."""
    found = _workers.get(handle) if isinstance(handle, int) else None
    return None if found is None or found.closed else found


def workers_of(card: Card) -> list[Worker]:
    """List the workers of a card's streams."""
    alive = (reference() for reference in _workers.valuerefs())
    return [worker for worker in alive if worker is not None and worker.card is card]
