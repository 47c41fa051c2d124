"""One native in-order stream under the ordering rule."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hal_core import contract
from hal_core.contract import BackendError, DeviceLostError, HalError, NativeStream
from hal_core.contract._recovery import new_lock
from hal_core.runtime.engine import ordering
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Failure, Submission, Timeline
from hal_core.runtime.engine.pool import Allocation
from hal_core.runtime.engine.profiling import Profiler, Stamp, stamp

if TYPE_CHECKING:
    from hal_core.runtime.engine.device_state import DeviceState

POLL_EVERY = 64
_LIKELY_RUNNING = 8  # A device that keeps up has ended all but the newest few submissions.
_MOST_PENDING = 8192  # Beyond this the host waits, since each has an event and a record too.


class WorkspaceError(contract.OutOfMemoryError):
    """There is no room for a step's workspace. One that needs less may still run."""


class Step:
    """Something ready to be submitted any number of times."""

    __slots__ = ("entry", "label", "name", "run", "verdict", "workspace_bytes")

    def __init__(self, name: str, entry: str, run: contract.Run, workspace_bytes: int = 0) -> None:
        self.name = name
        self.entry = entry
        self.label = f"{name} ({entry})"
        self.run = run
        self.workspace_bytes = workspace_bytes
        self.verdict: Callable[[], Exception | None] | None = None
        """Says, once the work has ended, why it failed. Only `Queue.submit` heeds it."""


MARKER = Step("marker", "core:marker", lambda stream, buffers, workspace: None)
"""Does nothing, so its event stands for all that came before it."""


class Queue(Timeline):
    """A native stream, the work that is queued on it, and its workspace."""

    device: DeviceState

    def __init__(self, device: DeviceState, create: Callable[[], NativeStream]) -> None:
        super().__init__(device, create())
        self.context = device.context
        self.returned = device.pool.returned
        self.flushes = type(self.native).flush is not NativeStream.flush
        self.lock = new_lock()
        self.profiler: Profiler | None = None
        self.workspace: Allocation | None = None
        self._create = create
        self._most_pending = _MOST_PENDING
        self._followed: dict[int, int] = {}
        """For other queues, the number of the last submission that this one has waited for."""
        with ORDER_LOCK:
            device.queues.add(self)
            self.is_usable = device.fault is None
            """False once the device is lost, or the native stream is closed or a parent's."""

    def submit(
        self,
        step: Step,
        buffers: Sequence[Any],
        reads: Sequence[AccessRecord],
        writes: Sequence[AccessRecord],
        after: Sequence[Submission] = (),
    ) -> Submission:
        """Queue a step behind all that its memory depends on, and behind `after`."""
        if not self.count % POLL_EVERY:
            self.catch_up()
        patient = True
        while True:
            submission = None
            with self.lock:
                if not self.is_usable:
                    self._revive()
                workspace = None
                if step.workspace_bytes:
                    workspace = self.workspace_for(step.workspace_bytes)
                try:
                    with ORDER_LOCK:
                        waits = ordering.hazards(self, reads, writes)
                        if after:
                            waits += [op for op in after if op.queue is not self]
                        blocking = waits and patient and self._host_waits(waits)
                        if not blocking:
                            self.count += 1
                            keep = (step, buffers, reads, *writes)
                            submission = ordering.new_submission(self, self.count, step.label, keep)
                            self.pending.append(submission)
                            ordering.publish(submission, reads, writes)
                            if step.verdict:
                                submission.causes += (ordering.Verdict(submission, step.verdict),)
                    if submission is not None:
                        self.run(submission, waits, step, buffers, workspace)
                        return submission
                except BaseException as error:
                    if submission is not None:
                        self.abort(submission, waits, error)
                    raise
            # The long wait comes before the submission is on record, where Ctrl-C leaves no trace.
            # It comes once only, so that another thread's steady writing cannot starve this one.
            ordering.wait_for_all(blocking or ())
            patient = False

    def mark(self, after: Sequence[Submission] = ()) -> Submission:
        """Queue an empty step."""
        return self.submit(MARKER, (), (), (), after)

    def mark_time(self, after: Sequence[Submission] = ()) -> tuple[Submission, Stamp]:
        """Queue an empty step, with a timed event or the host's clock when it ran."""
        stamps: list[Stamp] = []
        step = Step(MARKER.name, MARKER.entry, lambda native, *_: stamps.append(stamp(native)))
        return self.submit(step, (), (), (), after), stamps[0]

    def now(self) -> tuple[Stamp, int]:
        """Return one moment on this idle queue's clock and on the host's."""
        submission, moment = self.mark_time()
        submission.wait()
        return moment, moment if isinstance(moment, int) else time.perf_counter_ns()

    def release_workspace(self) -> None:
        """Hand the workspace back to the pool, unless a thread is submitting here."""
        if self.lock.acquire(blocking=False):
            try:
                with ORDER_LOCK:
                    if self.workspace is not None and self.pending:
                        self.workspace.block.readers[self] = self.pending[-1]
                    self.workspace = None
            finally:
                self.lock.release()

    def close_if_idle(self) -> bool:
        """Release the native stream, if it has no work left."""
        self.poll()
        if not self.lock.acquire(blocking=False):
            return False
        try:
            if self.pending:
                return False
            self.release_workspace()
            with ORDER_LOCK:
                self.device.unreported.extend(self.take_failures(self.count))
                self.device.queues.discard(self)
            if self.is_usable:
                self.is_usable = False
                with self.device.active():
                    self.native.close()
            return True
        finally:
            self.lock.release()

    def reset_after_fork(self) -> None:
        """Forget the parent's threads; the native stream is replaced at its next use."""
        self.lock = new_lock()
        self.is_usable = False
        if self.profiler is not None:
            self.profiler.unread.clear()

    def _revive(self) -> None:
        self.device.check()
        if self not in self.device.queues:
            raise BackendError("The stream was closed by another thread during this call.")
        self.native = self._create()
        with ORDER_LOCK:
            self.is_usable = self.device.fault is None
        if self.profiler is not None:
            self.profiler.origin = self.now()

    def catch_up(self) -> None:
        """Retire what has ended, and wait if the backlog is too long."""
        pending = self.pending
        with ORDER_LOCK:
            if len(pending) < POLL_EVERY:
                return
            recent = pending[-_LIKELY_RUNNING]
        if not recent.query():
            self.poll()
            if len(pending) > self._most_pending:
                caught_up = self.device.backlog.wait_while(lambda: len(pending) > _MOST_PENDING / 2)
                self._most_pending = _MOST_PENDING if caught_up else 2 * len(pending)

    def workspace_for(self, nbytes: int) -> Any:
        """Return the workspace's buffer, grown if need be. Hold the queue's lock."""
        if self.workspace is None or self.workspace.block.size < nbytes:
            outgrown = self.workspace.block if self.workspace else None
            self.release_workspace()
            if outgrown is not None:
                self.device.pool.discard(outgrown)
            try:
                self.workspace = self.device.pool.allocate(nbytes, self, exact=True)
            except contract.OutOfMemoryError as error:
                raise WorkspaceError(str(error)) from None
        return self.workspace.block.buffer

    def _host_waits(self, waits: Sequence[Submission]) -> list[Submission]:
        return [submission for submission in waits if not self._can_follow(submission.queue)]

    def _can_follow(self, other: Timeline) -> bool:
        return other.device is self.device and not (self.synchronous or other.synchronous)

    def run(
        self,
        submission: Submission,
        waits: Sequence[Submission],
        step: Step,
        buffers: Sequence[Any],
        workspace: Any,
    ) -> None:
        """Queue a submission that is on record. Hold the queue's lock."""
        context, native = self.context, self.native
        token = context.activate()
        try:
            if waits:
                self._follow(waits)
            if self.profiler is None or step.entry is MARKER.entry:
                step.run(native, buffers, workspace)
                event = None if self.synchronous else native.record(False)
            else:
                event = self.profiler.measure(native, step, buffers, workspace)
            if event is None:
                ordering.retire(submission)
                if self.unreported:
                    ordering.raise_failures([(self, submission.number)])
            else:
                submission.event = event
                native.flush()
        finally:
            if token is not None:
                context.restore(token)

    def _follow(self, waits: Sequence[Submission]) -> None:
        if len(self._followed) > 64:
            self._followed.clear()
        for other in sorted(waits, key=lambda submission: -submission.number):
            queue = other.queue
            if self._followed.get(queue.identity, 0) >= other.number:
                continue
            if not self._can_follow(queue):
                other.wait()
            while not other.query():
                event = other.event
                if event is not None:
                    self.native.wait(event)
                    break
                time.sleep(20e-6)  # Another thread is still queueing it.
            self._followed[queue.identity] = other.number

    def abort(
        self, submission: Submission, waits: Sequence[Submission], error: BaseException
    ) -> None:
        """Close a submission that raised. An error that is a plugin's own is raised as ours."""
        failure = self._close_failed(submission, waits, error)
        if isinstance(error, Exception) and not isinstance(error, HalError):
            raise failure.error() from error

    def _close_failed(
        self, submission: Submission, waits: Sequence[Submission], error: BaseException
    ) -> Failure:
        """Later submissions rely on this one to have waited in their place, so it still does."""
        if submission.done or submission.event is not None:
            return Failure(f"{submission.label} failed on {self.device.info}", error)
        # The exception itself would keep its callers' frames alive, with all their tensors.
        failure = submission.fail(ordering.restated(error, str(error) or type(error).__name__))
        if isinstance(error, DeviceLostError):
            self.device.lose(error)
            return failure
        while not submission.done and submission.event is None:
            try:
                with ORDER_LOCK:
                    if submission is not self.last():
                        self.pending.append(submission)
                self.run(submission, waits, MARKER, (), None)
            except KeyboardInterrupt:
                continue  # The first one is about to be raised.
            except BaseException as second:
                self.device.lose(second)
        return failure
