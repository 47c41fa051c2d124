"""The ordering rule: who last wrote each piece of memory, who still reads it, and what failed.

A submission waits for the last writer of all that it touches, and for the readers of all that it
writes. Readers never wait for readers.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from hal_core.contract import (
    BackendError,
    CaptureError,
    DeviceInfo,
    DeviceLostError,
    HalError,
    NativeEvent,
    NativeStream,
)
from hal_core.contract._recovery import new_lock

ORDER_LOCK = new_lock()
"""Guards every record, queue of pending submissions and pool. Never held across a native call."""

_WAIT_SLICE_SECONDS = 0.05  # how long Ctrl-C may go unanswered
_READERS_BEFORE_PRUNING = 16
MOST_UNREPORTED = 16
_identities = itertools.count()


@dataclass(eq=False)
class Failure:
    """Why a submission's outputs cannot be trusted."""

    description: str
    cause: BaseException
    seen: bool = False
    """Reading a result has raised it, so its stream need not."""

    def error(self, prefix: str = "") -> HalError:
        """Return a new exception to raise for it."""
        cause = self.cause
        error = restated(cause, f"{prefix}{self.description}: {str(cause) or type(cause).__name__}")
        error.__cause__ = cause
        return error


def restated(cause: BaseException, message: str) -> HalError:
    """Return a new error of ours, of the same kind and with the vendor's call and code."""
    if isinstance(cause, DeviceLostError | CaptureError):
        return type(cause)(message)
    return BackendError(
        message, call=getattr(cause, "call", None), code=getattr(cause, "code", None)
    )


class _Device(Protocol):
    info: DeviceInfo

    def active(self) -> AbstractContextManager[None]: ...


class Timeline:
    """What the ordering rule knows of a queue: the work on it that is not known to have ended."""

    def __init__(self, device: _Device, native: NativeStream) -> None:
        self.device = device
        self.native = native
        self.synchronous = native.synchronous
        self.identity = next(_identities)
        self.pending: deque[Submission] = deque()
        self.count = 0
        """The number of its newest submission."""
        self.unreported: list[tuple[int, Failure]] = []

    def last(self) -> Submission | None:
        """Return the newest submission that is not known to have ended."""
        with ORDER_LOCK:
            return self.pending[-1] if self.pending else None

    def poll(self) -> None:
        """Retire what has ended, with few queries."""
        reach = 1
        growing = True
        while reach:
            with ORDER_LOCK:
                while self.pending and self.pending[0].done:  # Its retirement was interrupted.
                    self.pending.popleft()
                if not self.pending:
                    return
                submission = self.pending[min(reach, len(self.pending)) - 1]
            if not submission.query():
                growing = False
                reach //= 8
            elif growing:
                reach *= 64

    def report_later(self, number: int, failure: Failure) -> None:
        """Keep a failure for the next wait on this queue."""
        self.unreported = [one for one in self.unreported if not one[1].seen]
        if len(self.unreported) < MOST_UNREPORTED:
            self.unreported.append((number, failure))

    def take_failures(self, through: float) -> list[Failure]:
        """Return, once, the failures of the submissions up to this number."""
        with ORDER_LOCK:
            due = [failure for number, failure in self.unreported if number <= through]
            del self.unreported[: len(due)]
        return [failure for failure in due if not failure.seen]


class Submission:
    """One step on a queue. `event` is None until it is queued, and on synchronous queues."""

    __slots__ = ("causes", "done", "event", "failure", "keep", "label", "number", "queue")

    queue: Timeline
    number: int
    label: str
    keep: Any
    """The step, its buffers, the records that it reads, and then each that it writes."""
    causes: tuple[Submission | Verdict, ...]
    """The writers of its inputs, whose failures it inherits."""
    event: NativeEvent | None
    done: bool
    failure: Failure | None

    def query(self) -> bool:
        """Say whether it has ended, well or badly."""
        event = self.event
        if event is not None and not self.done:
            self._ask(event, None)
        return self.done

    def wait(self, deadline: float | None = None) -> bool:
        """Block until it has ended (True), or until `time.monotonic` passes the deadline."""
        nap = 20e-6
        while not self.done:
            left = _WAIT_SLICE_SECONDS if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return self.query()
            event = self.event
            if event is None:
                time.sleep(nap)
                nap = min(nap * 2, 1e-3)
            else:
                self._ask(event, min(left, _WAIT_SLICE_SECONDS))
        return True

    def fail(self, cause: BaseException) -> Failure:
        """Mark its outputs as invalid."""
        self.failure = Failure(f"{self.label} failed on {self.queue.device.info}", cause)
        return self.failure

    def _ask(self, event: NativeEvent, timeout: float | None) -> None:
        try:
            with self.queue.device.active():
                reached = event.query() if timeout is None else event.wait(timeout)
        except DeviceLostError:
            return  # Losing a device ends its submissions; those who use it are told.
        if reached:
            retire(self)


class Verdict:
    """Stands among a submission's causes for a failure that shows only in its results."""

    done = True

    def __init__(self, submission: Submission, judge: Callable[[], Exception | None]) -> None:
        self._submission, self._judge = submission, judge

    @property
    def failure(self) -> Failure | None:
        """Asked for as the submission retires."""
        submission = self._submission
        if submission.failure is None and (error := self._judge()):
            submission.queue.report_later(submission.number, submission.fail(error))
        return submission.failure


def new_submission(queue: Timeline, number: int, label: str, keep: Any) -> Submission:
    """Make a submission. The class has no `__init__`, so that `compute` can do so with no call."""
    submission = Submission()
    submission.queue = queue
    submission.number = number
    submission.label = label
    submission.keep = keep
    submission.causes = ()
    submission.event = submission.failure = None
    submission.done = False
    return submission


class AccessRecord:
    """The ordering state of one allocation, or of one range of foreign memory."""

    __slots__ = ("__weakref__", "overlaps", "readers", "shared", "size", "stale_writer", "writer")

    def __init__(self, size: int = 0) -> None:
        self.size = size
        self.writer: Submission | None = None
        self.readers: dict[Timeline, Submission] = {}
        self.stale_writer: Submission | None = None
        """A write by the memory's last owner. Later work waits for it, but ignores its failure."""
        self.overlaps: tuple[weakref.ref[AccessRecord], ...] = ()
        """Other records that share some of its bytes."""
        self.shared = False
        """Another library can read it, so a failure to write it must be told to the stream."""

    def users(self) -> list[Submission]:
        """Return the submissions that may still be using this memory. Hold ORDER_LOCK."""
        found = [reader for reader in self.readers.values() if not reader.done]
        if self.writer is not None and not self.writer.done:
            found.append(self.writer)
        return found

    @property
    def is_settled(self) -> bool:
        """All writes to it are known to have ended well. Hold ORDER_LOCK."""
        writer = self.writer
        return not self.overlaps and (writer is None or (writer.done and writer.failure is None))

    def is_ready_for(self, queue: Timeline | None) -> bool:
        """Say whether work on `queue` could use it without waiting for another. Hold ORDER_LOCK."""
        writer = self.writer
        if writer is not None and writer.queue is not queue and not writer.done:
            return False
        if self.readers:
            for reader in self.readers.values():
                if reader.queue is not queue and not reader.done:
                    return False
        return not self.overlaps or not any(other.users() for other in self.with_overlaps()[1:])

    def with_overlaps(self) -> list[AccessRecord]:
        """Return this record and the live ones that overlap it."""
        others = (reference() for reference in self.overlaps)
        return [self, *(other for other in others if other is not None)]


def hazards(
    queue: Timeline | None, reads: Sequence[AccessRecord], writes: Sequence[AccessRecord]
) -> list[Submission]:
    """Return other queues' unfinished work that these accesses follow. Hold ORDER_LOCK."""
    found = []
    for record in reads:
        writer = record.writer
        if writer is not None and writer.queue is not queue and not writer.done:
            found.append(writer)
        if record.overlaps:
            found += [
                op for op in _overlapping_writers(record) if op.queue is not queue and not op.done
            ]
    for record in writes:
        writer = record.writer
        if writer is not None and writer.queue is not queue and not writer.done:
            found.append(writer)
        for reader in record.readers.values():
            if reader.queue is not queue and not reader.done:
                found.append(reader)
        if record.overlaps:
            users = [user for other in record.with_overlaps()[1:] for user in other.users()]
            found += [user for user in users if user.queue is not queue]
    return found


def publish(
    submission: Submission, reads: Sequence[AccessRecord], writes: Sequence[AccessRecord]
) -> None:
    """Enter a submission in the records of its memory. Hold ORDER_LOCK.

    A write that leaves some of the old contents must be among the reads too.
    """
    queue = submission.queue
    causes = submission.causes
    for record in reads:
        writer = record.writer
        if writer is not None:
            if writer.done and writer.failure is None:
                record.writer = None
            elif writer is not record.stale_writer:
                causes += (writer,)
        if record.overlaps:
            causes += tuple(_overlapping_writers(record, stale=False))
        readers = record.readers
        if queue not in readers and len(readers) >= _READERS_BEFORE_PRUNING:
            readers = record.readers = {key: op for key, op in readers.items() if not op.done}
        readers[queue] = submission
    submission.causes = causes
    for record in writes:
        record.writer = submission
        record.readers.clear()


def _overlapping_writers(record: AccessRecord, *, stale: bool = True) -> list[Submission]:
    return [
        other.writer
        for other in record.with_overlaps()[1:]
        if other.writer is not None and (stale or other.writer is not other.stale_writer)
    ]


def retire(reached: Submission) -> None:
    """Mark a submission as done, with all before it on its queue and all that those follow."""
    # Dropped after the lock is, since that may run any library's finalisers.
    released: list[object] = []
    with ORDER_LOCK:
        targets = [reached]
        while targets:
            target = targets[-1]
            pending = target.queue.pending
            while not target.done:
                submission = pending[0]
                event = submission.event
                if event is not None and event.failure is not None and not submission.failure:
                    target.queue.report_later(submission.number, submission.fail(event.failure))
                if submission.causes:
                    unretired = _settle_causes(submission)
                    if unretired is not None:
                        targets.append(unretired)
                        break
                released += submission.keep, event
                submission.done, submission.keep, submission.event = True, None, None
                pending.popleft()
            else:
                targets.pop()


def _settle_causes(submission: Submission) -> Submission | None:
    """Inherit its causes' first failure, or return one that has ended but is not yet retired."""
    inherited = None
    for cause in submission.causes:
        if not cause.done and isinstance(cause, Submission):
            return cause
        inherited = inherited or cause.failure
    if inherited is not None:
        _inherit(submission, inherited)
    submission.causes = ()
    return None


def _inherit(submission: Submission, failure: Failure) -> None:
    if not submission.failure and any(record.shared for record in submission.keep[3:]):
        description = f"{submission.label} wrote no valid result, because {failure.description}"
        submission.queue.report_later(submission.number, Failure(description, failure.cause))
    submission.failure = failure


def wait_for_all(submissions: Iterable[Submission], deadline: float | None = None) -> bool:
    """Block until all have ended (True), or until the deadline."""
    return all(submission.wait(deadline) for submission in submissions)


def wait_for_writers(record: AccessRecord) -> None:
    """Block until the memory holds what all work so far leaves in it."""
    with ORDER_LOCK:
        writers = hazards(None, (record,), ())
    wait_for_all(writers)


def raise_if_failed(record: AccessRecord) -> None:
    """Raise if the memory is known to hold the result of a failed submission."""
    for shared in record.with_overlaps():
        writer = shared.writer
        if writer is not None and writer is not shared.stale_writer and writer.failure is not None:
            raise failed_result(writer.failure)


def failed_result(failure: Failure) -> HalError:
    """Return the error for reading the output of failed work."""
    failure.seen = True
    return failure.error("The tensor holds no valid result, because ")


def raise_failures(reached: Sequence[tuple[Timeline, float]], also: Iterable[Failure] = ()) -> None:
    """Raise, once, what failed on each queue up to and including a submission's number."""
    failures = [failure for failure in also if not failure.seen]
    failures += [failure for queue, number in reached for failure in queue.take_failures(number)]
    if failures:
        error = failures[0].error()
        for failure in failures[1:]:
            error.add_note(str(failure.error("Later, ")))
        raise error
