"""The default stream, which works in the calling thread, and the asynchronous ones."""

from __future__ import annotations

import ctypes
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from hal_core.contract import (
    ArgumentError,
    Buffer,
    NativeEvent,
    NativeStream,
    OutOfMemoryError,
    ceil_div,
)
from hal_cpu import openmp
from hal_cpu.kernels import layout
from hal_cpu.kernels.layout import Mode, Queue
from hal_cpu.kernels.scheduler import BYTES_PER_TILE
from hal_cpu.pool import ThreadPool, shared_pool
from hal_cpu.programs import NOWHERE, Program, Step

_SHARED_COPY_BYTES = 4 << 20
_SIGNAL_SECONDS = 0.05
_SUBMITTED = int(Queue.SUBMITTED)
_NO_MEMORY = "The host has no memory left to queue work on the CPU."


class Event(NativeEvent):
    """A count of one queue's submissions."""

    def __init__(self, pool: ThreadPool, queue: Any, stamp: ctypes.c_int64 | None = None) -> None:
        self.pool = pool
        self.queue = queue
        self.count: int = queue[_SUBMITTED]
        self.stamp = stamp

    def query(self) -> bool:
        pool = self.pool
        if pool.completed(self.queue) >= self.count:
            return True
        return (pool.halted or pool.inherited) and self.wait(_SIGNAL_SECONDS)

    def wait(self, timeout: float) -> bool:
        return self.pool.wait(self.queue, self.count, timeout)

    def elapsed(self, later: Any) -> float:
        if self.stamp is None or later.stamp is None:
            return super().elapsed(later)
        return float(later.stamp.value - self.stamp.value) / 1e9


class CpuStream(NativeStream):
    """What both kinds of stream do: run programs."""

    @abstractmethod
    def submit(self, program: Program, addresses: bytes) -> None:
        """Queue a program, which the caller keeps alive, on packed addresses."""

    def keep(self, owner: object) -> None:
        """Keep something alive until the work that is queued so far has ended."""

    @abstractmethod
    def _move(self, task: str, destination: int | None, source: int | None, nbytes: int) -> None:
        """Queue `copy_bytes` or `fill_bytes`."""

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        self._move("copy_bytes", destination.address, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        self._move("copy_bytes", destination, source.address, nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        self._move("copy_bytes", destination.address, source.address, nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        self._move("fill_bytes", destination.address, byte, nbytes)

    def _move_by_pool(self, task: int, *operands: int | None) -> None:
        places = tuple(NOWHERE.at(operand or 0) for operand in operands)
        Program([Step(task, ceil_div(places[2].offset, BYTES_PER_TILE), places)]).launch(self)


class CallerStream(CpuStream):
    """The calling thread does the work, and the pool or PyTorch's OpenMP team helps."""

    synchronous = True

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: ThreadPool | None = None
        self._queue: Any = None

    def submit(self, program: Program, addresses: bytes) -> None:
        pool = self._pool
        if pool is None or pool.inherited:
            pool = shared_pool(self._threads)
            self._queue, self._pool = pool.take_queue(0, Mode.CALLER), pool
        if program.alone:
            pool.run_alone(program.words, addresses)
        elif program.cooperative:
            self._run_exclusively(pool, program, addresses)
        else:
            # With streams at work the pool's threads are awake, and a team would be too many.
            shares_cores = pool.threads > 1 and not pool.state[layout.Pool.FIRST]
            self._run(pool, program, addresses, openmp.team(pool.threads) if shares_cores else None)

    def _run(
        self, pool: ThreadPool, program: Program, addresses: bytes, team: openmp.Team | None
    ) -> None:
        queue = self._queue
        if team:
            pool.state[layout.Pool.TEAM_RUN], pool.state[layout.Pool.TEAM_SLOT] = team
            queue = pool.team_queue
        elif pool.started < pool.threads - 1:
            pool.start(pool.threads - 1)
        try:
            outcome = pool.run(queue, program.words, addresses)
            while not outcome:
                outcome = pool.resume(queue)
        except BaseException:
            pool.cancel(queue)
            raise
        if outcome < 0:
            raise OutOfMemoryError(_NO_MEMORY)

    def _run_exclusively(self, pool: ThreadPool, program: Program, addresses: bytes) -> None:
        with pool.gang_lock:
            while pool.last_gang and not pool.last_gang.wait(_SIGNAL_SECONDS):
                pass
            with pool.running():
                self._run(pool, program, addresses, None)

    def _move(self, task: str, destination: int | None, source: int | None, nbytes: int) -> None:
        if nbytes >= _SHARED_COPY_BYTES and self._threads > 1:
            self._move_by_pool(shared_pool(self._threads).tasks[task], destination, source, nbytes)
        elif task == "fill_bytes":
            ctypes.memset(destination or 0, source or 0, nbytes)
        else:
            ctypes.memmove(destination or 0, source or 0, nbytes)


class QueueStream(CpuStream):
    """A queue that the pool's threads serve. It has no thread of its own."""

    def __init__(self, threads: int, priority: int) -> None:
        self._pool = shared_pool(threads)
        self._queue = self._pool.take_queue(priority, Mode.WORKERS)
        self._kept: deque[tuple[int, object]] = deque()
        self._recording: list[tuple[Program, bytes]] | None = None

    def submit(self, program: Program, addresses: bytes) -> None:
        pool = self._pool
        if self._recording is not None:
            self._recording.append((program, addresses))
            return
        if pool.inherited or pool.started < pool.threads:
            pool.check_process()
            pool.start(pool.threads)
        if not program.cooperative:
            self._enqueue(program, addresses)
            return
        with pool.gang_lock:
            if pool.last_gang:
                self.wait(pool.last_gang)
            self._enqueue(program, addresses)
            pool.last_gang = Event(pool, self._queue)

    def keep(self, owner: object) -> None:
        if self._recording is None:
            self._kept.append((self._queue[_SUBMITTED], owner))
            self._release_finished()

    def record(self, timing: bool) -> Event:
        if not timing:
            if self._kept:
                self._release_finished()
            return Event(self._pool, self._queue)
        stamp = ctypes.c_int64()
        place = NOWHERE.at(ctypes.addressof(stamp))
        try:
            Program([Step(self._pool.tasks["stamp"], operands=(place,))]).launch(self)
        finally:
            self.keep(stamp)
        return Event(self._pool, self._queue, stamp)

    def wait(self, event: Any) -> None:
        if event.queue is not self._queue and not event.query():
            gate = (ctypes.addressof(event.queue), event.count)
            Program([Step(self._pool.tasks["nothing"], gate=gate)]).launch(self)

    def capture(self, submit: Callable[[], None]) -> Program:
        recorded = self._recording = []
        try:
            submit()
        finally:
            self._recording = None
        return Program.joined(recorded)

    def close(self) -> None:
        queue, self._queue = self._queue, None
        if queue is not None:
            self._pool.give_back(queue, self._kept)

    def __del__(self) -> None:
        if getattr(self, "_kept", None) is not None:
            self.close()

    def _enqueue(self, program: Program, addresses: bytes) -> None:
        if self._queue is None:
            raise ArgumentError("This CPU stream is closed. Create another one.")
        if not self._pool.submit(self._queue, program.words, addresses):
            raise OutOfMemoryError(_NO_MEMORY)

    def _release_finished(self) -> None:
        completed = self._pool.completed(self._queue)
        while self._kept and self._kept[0][0] <= completed:
            self._kept.popleft()

    def _move(self, task: str, destination: int | None, source: int | None, nbytes: int) -> None:
        self._move_by_pool(self._pool.tasks[task], destination, source, nbytes)
