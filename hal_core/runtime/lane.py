"""One native in-order stream under the ordering rule."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hal_core.contract import (
    BackendError,
    DeviceLostError,
    HalError,
    NativeEvent,
    NativeStream,
    OutOfMemoryError,
    Run,
)
from hal_core.runtime import ordering
from hal_core.runtime.opened import OpenDevice
from hal_core.runtime.ordering import ORDER, Failure, Operation, Record, new_operation, retire
from hal_core.runtime.pool import Allocation

if TYPE_CHECKING:
    from hal_core.runtime.profiling import Profiler

POLL_EVERY = 32
_LIKELY_RUNNING = 8  # A device that keeps up has ended all but the newest few operations.
_MOST_PENDING = 8192  # Beyond this the host waits, so that a backlog cannot eat all its memory.
_MOST_UNREPORTED = 16
_identities = itertools.count()


class WorkspaceError(OutOfMemoryError):
    """There is no room for a step's workspace. One that needs less may still run."""


class Step:
    """Something ready to be submitted any number of times."""

    __slots__ = ("entry", "label", "name", "run", "workspace_bytes")

    def __init__(self, name: str, entry: str, run: Run, workspace_bytes: int = 0) -> None:
        self.name = name
        self.entry = entry
        self.label = f"{name} ({entry})"
        self.run = run
        self.workspace_bytes = workspace_bytes


MARKER = Step("marker", "core:marker", lambda stream, buffers, workspace: None)
"""Does nothing, so its event stands for all that came before it."""


class Lane:
    """A native stream, the operations queued on it, and its workspace."""

    def __init__(self, opened: OpenDevice, create: Callable[[], NativeStream]) -> None:
        self.opened = opened
        self.pool = opened.pool
        self.native = create()
        self.synchronous = self.native.synchronous
        self.lock = threading.RLock()
        self.pending: deque[Operation] = deque()
        self.profiler: Profiler | None = None
        self.workspace: Allocation | None = None
        self.unreported: list[tuple[int, Failure]] = []
        self._create = create
        self._identity = next(_identities)
        self.count = 0
        """The number of its newest operation."""
        self._followed: dict[int, int] = {}
        """For other lanes, the number of the last operation that this one has waited for."""
        with ORDER:
            opened.lanes.add(self)
            self.is_usable = opened.fault is None
            """False once the device is lost, or the native stream is closed or a parent's."""

    def submit(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[Record],
        writes: Sequence[Record],
        after: Sequence[Operation] = (),
    ) -> Operation:
        """Queue a step behind all that its memory depends on, and behind `after`."""
        if not self.count % POLL_EVERY:
            self.catch_up()
        patient = True
        while True:
            operation = None
            with self.lock:
                if not self.is_usable:
                    self._revive()
                workspace = None
                if step.workspace_bytes:
                    workspace = self.workspace_for(step.workspace_bytes)
                try:
                    with ORDER:
                        waits = ordering.hazards(self, reads, writes)
                        if after:
                            waits += [op for op in after if op.lane is not self]
                        blocking = waits and patient and self._host_waits(waits)
                        if not blocking:
                            self.count += 1
                            keep = (step, buffers, reads, *writes)
                            operation = new_operation(self, self.count, step.label, keep)
                            self.pending.append(operation)
                            ordering.publish(operation, reads, writes)
                    if operation is not None:
                        self.run(operation, waits, step, buffers, workspace)
                        return operation
                except BaseException as error:
                    if operation is not None:
                        self.abort(operation, waits, error)
                    raise
            # The long wait comes before the operation is on record, where Ctrl-C leaves no trace.
            # It comes once only, so that another thread's steady writing cannot starve this one.
            ordering.wait_for_all(blocking or ())
            patient = False

    def mark(self, after: Sequence[Operation] = ()) -> Operation:
        """Queue an empty operation."""
        return self.submit(MARKER, (), (), (), after)

    def mark_time(self, after: Sequence[Operation] = ()) -> tuple[Operation, NativeEvent | int]:
        """Queue an empty operation, with a timed event or the host's clock when it ran."""
        stamps: list[NativeEvent | int] = []
        step = Step(MARKER.name, MARKER.entry, lambda *_: stamps.append(self.stamp()))
        return self.submit(step, (), (), (), after), stamps[0]

    def stamp(self) -> NativeEvent | int:
        """Note the time at which the work so far ends. The caller has the device active."""
        return time.perf_counter_ns() if self.synchronous else self.native.record(True)

    def last(self) -> Operation | None:
        """Return the newest operation that is not known to have ended."""
        with ORDER:
            return self.pending[-1] if self.pending else None

    def poll(self) -> None:
        """Retire what has ended, with few queries."""
        reach = 1
        growing = True
        while reach:
            with ORDER:
                if not self.pending:
                    return
                operation = self.pending[min(reach, len(self.pending)) - 1]
            if not operation.query():
                growing = False
                reach //= 8
            elif growing:
                reach *= 64

    def report_later(self, number: int, failure: Failure) -> None:
        """Keep a failure for the next wait on this lane."""
        if len(self.unreported) < _MOST_UNREPORTED:
            self.unreported.append((number, failure))

    def take_failures(self, through: float) -> list[Failure]:
        """Return, once, the failures of the operations up to this number."""
        with ORDER:
            due = [failure for number, failure in self.unreported if number <= through]
            del self.unreported[: len(due)]
        return due

    def release_workspace(self) -> None:
        """Hand the workspace back to the pool, unless a thread is submitting here."""
        if self.lock.acquire(blocking=False):
            try:
                with ORDER:
                    if self.workspace is not None and self.pending:
                        self.workspace.block.readers[self] = self.pending[-1]
                    self.workspace = None
            finally:
                self.lock.release()

    def close_if_idle(self) -> bool:
        """Release the native stream, if it has no work and no failure left to tell."""
        self.poll()
        if not self.lock.acquire(blocking=False):
            return False
        try:
            if self.pending or self.unreported:
                return False
            self.release_workspace()
            with ORDER:
                self.opened.lanes.discard(self)
            if self.is_usable:
                self.is_usable = False
                with self.opened.active():
                    self.native.close()
            return True
        finally:
            self.lock.release()

    def reset_after_fork(self) -> None:
        """Forget the parent's threads; the native stream is replaced at its next use."""
        self.lock = threading.RLock()
        self.is_usable = False
        if self.profiler is not None:
            self.profiler.forget()

    def _revive(self) -> None:
        self.opened.check()
        if self not in self.opened.lanes:
            raise BackendError("The stream was closed by another thread during this call.")
        self.native = self._create()
        with ORDER:
            self.is_usable = self.opened.fault is None
        if self.profiler is not None:
            self.profiler.restart()

    def catch_up(self) -> None:
        """Retire what has ended, and wait if the backlog is too long."""
        pending = self.pending
        with ORDER:
            if len(pending) < POLL_EVERY:
                return
            recent = pending[-_LIKELY_RUNNING]
            older = pending[_MOST_PENDING // 2] if len(pending) > _MOST_PENDING else None
        if not recent.query():
            self.poll()
            if older is not None:
                older.wait()

    def workspace_for(self, nbytes: int) -> Any:
        """Return the workspace's buffer, grown if need be. Hold the lane's lock."""
        if self.workspace is None or self.workspace.block.size < nbytes:
            outgrown = self.workspace.block if self.workspace else None
            self.release_workspace()
            if outgrown is not None:
                self.pool.discard(outgrown)
            try:
                self.workspace = self.pool.allocate(nbytes, self, exact=True)
            except OutOfMemoryError as error:
                raise WorkspaceError(str(error)) from None
        return self.workspace.block.buffer

    def _host_waits(self, waits: Sequence[Operation]) -> list[Operation]:
        return [operation for operation in waits if not self._can_follow(operation.lane)]

    def _can_follow(self, other: Lane) -> bool:
        return other.opened is self.opened and not (self.synchronous or other.synchronous)

    def run(
        self,
        operation: Operation,
        waits: Sequence[Operation],
        step: Step,
        buffers: Sequence[Any],
        workspace: Any,
    ) -> None:
        """Queue an operation that is on record. Hold the lane's lock."""
        context, native = self.opened.context, self.native
        token = context.activate()
        try:
            if waits:
                self._follow(waits)
            if self.profiler is None or step.entry is MARKER.entry:
                step.run(native, buffers, workspace)
                event = None if self.synchronous else native.record(False)
            else:
                event = self.profiler.measure(step, buffers, workspace)
            if event is None:
                retire(operation)
                if self.unreported:
                    raise_failures([(self, operation.number)])
            else:
                operation.event = event
                native.flush()
        finally:
            if token is not None:
                context.restore(token)

    def _follow(self, waits: Sequence[Operation]) -> None:
        if len(self._followed) > 64:
            self._followed.clear()
        for other in sorted(waits, key=lambda operation: -operation.number):
            lane = other.lane
            if self._followed.get(lane._identity, 0) >= other.number:
                continue
            if not self._can_follow(lane):
                other.wait()
            while not other.query():
                event = other.event
                if event is not None:
                    self.native.wait(event)
                    break
                time.sleep(20e-6)  # Another thread is still queueing it.
            self._followed[lane._identity] = other.number

    def abort(self, operation: Operation, waits: Sequence[Operation], error: BaseException) -> None:
        """Close an operation that raised. An error that is a plugin's own is raised as ours."""
        failure = self._close_failed(operation, waits, error)
        if isinstance(error, Exception) and not isinstance(error, HalError):
            raise failure.error() from error

    def _close_failed(
        self, operation: Operation, waits: Sequence[Operation], error: BaseException
    ) -> Failure:
        """Later operations rely on this one to have waited in their place, so it still does."""
        if operation.done or operation.event is not None:
            return Failure(f"{operation.label} failed on {self.opened.info}", error)
        failure = operation.fail(error)
        if isinstance(error, DeviceLostError):
            self.opened.lose(error)
            return failure
        while not operation.done and operation.event is None:
            try:
                with ORDER:
                    if operation is not self.last():
                        self.pending.append(operation)
                self.run(operation, waits, MARKER, (), None)
            except KeyboardInterrupt:
                continue  # The first one is about to be raised.
            except BaseException as second:
                self.opened.lose(second)
        return failure


def raise_failures(reached: Sequence[tuple[Lane, float]]) -> None:
    """Raise, once, what failed on each lane up to and including an operation's number."""
    failures = [failure for lane, number in reached for failure in lane.take_failures(number)]
    if failures:
        error = failures[0].error()
        for failure in failures[1:]:
            error.add_note(str(failure.error("Later, ")))
        raise error
