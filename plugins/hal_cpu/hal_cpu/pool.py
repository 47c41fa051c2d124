"""The threads that all streams share. They are native ones, which never take the GIL."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

from hal_core.contract import BackendError, OutOfMemoryError, pad_up
from hal_cpu import libc, tuning
from hal_cpu.jit import cache
from hal_cpu.jit.forms import GENERIC
from hal_cpu.kernels import layout
from hal_cpu.kernels.layout import Mode, Queue
from hal_cpu.kernels.scheduler import scheduler

if TYPE_CHECKING:
    from hal_cpu.streams import Event

_EXIT_PATIENCE_NANOSECONDS = 500_000_000
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


class ThreadPool:
    """The scheduler's state and its entry points. It lasts as long as the process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.started = 0
        self.halted = False
        self.inherited = False
        """It belongs to the parent of this forked process, so its threads are not here."""
        self.gang_lock = threading.RLock()
        self.last_gang: Event | None = None
        """The end of the latest cooperative launch. Two at once could each hold some threads."""
        self._lock = threading.RLock()
        self._idle_queues: list[Any] = []
        self._closed_queues: deque[tuple[Any, object]] = deque()

        code = cache.kernel(GENERIC, scheduler)
        # Sleeping threads are inside this code until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        self.tasks = {
            name: code.find(name) for name in ("copy_bytes", "fill_bytes", "stamp", "nothing")
        }
        self._worker = code.find("worker")
        # Calls that cannot block keep the GIL, which saves waiting to get it back.
        self.submit = PYFUNCTYPE(c_int64, c_void_p, c_char_p, c_char_p)(code.find("submit"))
        self.completed = PYFUNCTYPE(c_int64, c_void_p)(code.find("completed"))
        self.run = CFUNCTYPE(c_int64, c_void_p, c_char_p, c_char_p)(code.find("run"))
        self.run_alone = CFUNCTYPE(None, c_char_p, c_char_p)(code.find("run_alone"))
        self.resume = CFUNCTYPE(c_int64, c_void_p)(code.find("resume"))
        self.cancel = CFUNCTYPE(None, c_void_p)(code.find("cancel"))
        self._wait = CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)(code.find("wait"))
        self._halt = CFUNCTYPE(None, c_void_p, c_int64)(code.find("halt"))
        self._carry_on = CFUNCTYPE(None, c_void_p)(code.find("carry_on"))

        self.state = _permanent_words(layout.Pool.SIZE)
        self.state[layout.Pool.THREADS] = threads
        self.state[layout.Pool.SPIN_NANOSECONDS] = tuning.SPIN_NANOSECONDS
        libc.pthread_mutex_init(ctypes.byref(self.state, 8 * layout.Pool.MUTEX), None)
        for bed in (layout.Pool.WORK, layout.Pool.SPARE_WORK, layout.Pool.PROGRESS):
            libc.pthread_cond_init(ctypes.byref(self.state, 8 * bed), None)
        self.team_queue = self.take_queue(0, Mode.TEAM)
        """Only the main thread uses it."""

    def take_queue(self, priority: int, mode: Mode) -> Any:
        """Return the words of an empty queue."""
        with self._lock:
            for _ in range(len(self._closed_queues)):
                closed, _ = self._closed_queues[0]
                if self.completed(closed) == closed[Queue.SUBMITTED]:
                    self._idle_queues.append(self._closed_queues.popleft()[0])
                else:
                    self._closed_queues.rotate(-1)
            # A worker may still trust the mode that it read, so a queue never changes its mode.
            reuse = mode is Mode.WORKERS and self._idle_queues
            queue = self._idle_queues.pop() if reuse else _permanent_words(Queue.SIZE)
        queue[Queue.POOL] = ctypes.addressof(self.state)
        # A caller's queue goes before its equals, since the spare worker stops looking there.
        queue[Queue.RANK] = 2 * priority + (mode is Mode.WORKERS)
        queue[Queue.MODE] = mode
        return queue

    def give_back(self, queue: Any, owners: object) -> None:
        """Keep `owners` alive until the queue is empty, then reuse it. A finaliser may call it."""
        self._closed_queues.append((queue, owners))

    def start(self, workers: int) -> None:
        """Make sure that this many workers exist."""
        with self._lock:
            # Threads inherit the mask, so signals go to a thread in which Python can answer them.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
                while self.started < workers:
                    error = libc.pthread_create(c_void_p(), None, self._worker, self.state)
                    if error:
                        raise BackendError(
                            f"Thread {self.started + 1} of the CPU's {workers} cannot start: "
                            f"{os.strerror(error)}. Set HAL_NUM_THREADS lower.",
                            call="pthread_create",
                            code=error,
                        )
                    self.started += 1
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def wait(self, queue: Any, count: int, timeout: float) -> bool:
        """Wait until a queue has completed that many submissions, and say whether it has."""
        self.check_process()
        nanoseconds = int(min(max(timeout, 0), 3600) * 1e9)
        if not self.halted:
            return bool(self._wait(queue, count, nanoseconds))
        with self.running():
            return bool(self._wait(queue, count, nanoseconds))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let a halted pool work for a while, for an exit handler that runs after ours."""
        halted = self.halted
        if halted:
            self._carry_on(self.state)
        try:
            yield
        finally:
            if halted:
                self.halt()

    def halt(self) -> None:
        """Stop at the next tile, before the interpreter frees the memory that queued work uses."""
        self.halted = True
        self._halt(self.state, _EXIT_PATIENCE_NANOSECONDS)

    def check_process(self) -> None:
        """Raise if this is a forked child, where the pool's work would never end."""
        if self.inherited:
            raise BackendError(
                "This CPU stream was created before the process forked, so its work runs in the "
                "parent alone. Create a new stream in the child."
            )


def shared_pool(threads: int) -> ThreadPool:
    """Return this process's pool."""
    return _pools.get(threads) or _pools.setdefault(threads, ThreadPool(threads))


def _permanent_words(count: int) -> Any:
    line = 8 * layout.LINE
    address = libc.calloc(8 * count + line, 1)
    if not address:
        raise OutOfMemoryError("The host has no memory left for a CPU stream.")
    return (c_int64 * count).from_address(pad_up(address, line))


def _halt_all() -> None:
    for pool in list(_pools.values()):
        pool.halt()


def _disown_all() -> None:
    for pool in _pools.values():
        pool.inherited = True
    _pools.clear()


_pools: dict[int, ThreadPool] = {}
atexit.register(_halt_all)
os.register_at_fork(after_in_child=_disown_all)
