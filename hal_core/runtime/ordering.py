"""The ordering rule: who last wrote each piece of memory, who still reads it, and what failed.

An operation waits for the last writer of all that it touches, and for the readers of all that it
writes. Readers never wait for readers.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hal_core.contract import BackendError, CaptureError, DeviceLostError, HalError, NativeEvent

if TYPE_CHECKING:
    from hal_core.runtime.lane import Lane

ORDER = threading.RLock()
"""Guards every record, queue of pending operations and pool. Never held across a native call."""

_WAIT_SLICE_SECONDS = 0.05  # how long Ctrl-C may go unanswered
_READERS_BEFORE_PRUNING = 16


@dataclass(frozen=True)
class Failure:
    """Why an operation's outputs cannot be trusted."""

    description: str
    cause: BaseException

    def error(self, prefix: str = "") -> HalError:
        """Return a new exception to raise for it."""
        cause = self.cause
        message = f"{prefix}{self.description}: {str(cause) or type(cause).__name__}"
        error: HalError
        if isinstance(cause, DeviceLostError | CaptureError):
            error = type(cause)(message)
        else:
            call, code = getattr(cause, "call", None), getattr(cause, "code", None)
            error = BackendError(message, call=call, code=code)
        error.__cause__ = cause
        return error


class Operation:
    """One submission to a lane. `event` is None until it is queued, and on synchronous lanes."""

    __slots__ = ("causes", "done", "event", "failure", "keep", "label", "lane", "number")

    lane: Lane
    number: int
    label: str
    keep: Any
    """The step, its buffers, the records that it reads, and then each that it writes."""
    causes: tuple[Operation, ...]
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
        """Spoil its outputs."""
        self.failure = Failure(f"{self.label} failed on {self.lane.opened.info}", cause)
        return self.failure

    def _ask(self, event: NativeEvent, timeout: float | None) -> None:
        try:
            with self.lane.opened.active():
                reached = event.query() if timeout is None else event.wait(timeout)
        except DeviceLostError:
            return  # Losing a device ends its operations; those who use it are told.
        if reached:
            retire(self)


def new_operation(lane: Lane, number: int, label: str, keep: Any) -> Operation:
    """Make an operation. The class has no `__init__`, so that `compute` can do so with no call."""
    operation = Operation()
    operation.lane = lane
    operation.number = number
    operation.label = label
    operation.keep = keep
    operation.causes = ()
    operation.event = operation.failure = None
    operation.done = False
    return operation


class Record:
    """The ordering state of one allocation, or of one range of foreign memory."""

    __slots__ = ("__weakref__", "forgiven", "overlaps", "readers", "shared", "writer")

    def __init__(self) -> None:
        self.writer: Operation | None = None
        self.readers: dict[Lane, Operation] = {}
        self.forgiven: Operation | None = None
        """A writer from before the pool reused this memory: it orders, but spoils nothing."""
        self.overlaps: tuple[weakref.ref[Record], ...] = ()
        """Other records that share some of its bytes."""
        self.shared = False
        """Another library can read it, so a failure to write it must be told to the stream."""

    def users(self) -> list[Operation]:
        """Return the operations that may still be using this memory. Hold ORDER."""
        found = [reader for reader in self.readers.values() if not reader.done]
        if self.writer is not None and not self.writer.done:
            found.append(self.writer)
        return found

    def is_ready_for(self, lane: Lane | None) -> bool:
        """Say whether work on `lane` could use it without waiting for another. Hold ORDER."""
        writer = self.writer
        if writer is not None and writer.lane is not lane and not writer.done:
            return False
        if self.readers:
            for reader in self.readers.values():
                if reader.lane is not lane and not reader.done:
                    return False
        return not self.overlaps or not any(other.users() for other in self.with_overlaps()[1:])

    def with_overlaps(self) -> list[Record]:
        """Return this record and the live ones that overlap it."""
        others = (reference() for reference in self.overlaps)
        return [self, *(other for other in others if other is not None)]


def hazards(
    lane: Lane | None, reads: Sequence[Record], writes: Sequence[Record]
) -> list[Operation]:
    """Return the unfinished operations of other lanes that these accesses follow. Hold ORDER."""
    found = []
    for record in reads:
        writer = record.writer
        if writer is not None and writer.lane is not lane and not writer.done:
            found.append(writer)
        if record.overlaps:
            found += [
                op for op in _overlapping_writers(record) if op.lane is not lane and not op.done
            ]
    for record in writes:
        writer = record.writer
        if writer is not None and writer.lane is not lane and not writer.done:
            found.append(writer)
        for reader in record.readers.values():
            if reader.lane is not lane and not reader.done:
                found.append(reader)
        if record.overlaps:
            users = [user for other in record.with_overlaps()[1:] for user in other.users()]
            found += [user for user in users if user.lane is not lane]
    return found


def publish(operation: Operation, reads: Sequence[Record], writes: Sequence[Record]) -> None:
    """Enter an operation in the records of its memory. Hold ORDER.

    A write that leaves some of the old contents must be among the reads too.
    """
    lane = operation.lane
    causes = operation.causes
    for record in reads:
        writer = record.writer
        if writer is not None:
            if writer.done and writer.failure is None:
                record.writer = None
            elif writer is not record.forgiven:
                causes += (writer,)
        if record.overlaps:
            causes += tuple(_overlapping_writers(record, forgiven=False))
        readers = record.readers
        if lane not in readers and len(readers) >= _READERS_BEFORE_PRUNING:
            readers = record.readers = {key: op for key, op in readers.items() if not op.done}
        readers[lane] = operation
    operation.causes = causes
    for record in writes:
        record.writer = operation
        record.readers.clear()


def _overlapping_writers(record: Record, *, forgiven: bool = True) -> list[Operation]:
    return [
        other.writer
        for other in record.with_overlaps()[1:]
        if other.writer is not None and (forgiven or other.writer is not other.forgiven)
    ]


def retire(reached: Operation) -> None:
    """Mark an operation as done, with all before it on its lane and all that those follow."""
    # Dropped after the lock is, since that may run any library's finalisers.
    released: list[object] = []
    with ORDER:
        targets = [reached]
        while targets:
            target = targets[-1]
            pending = target.lane.pending
            while not target.done:
                operation = pending[0]
                event = operation.event
                if event is not None and event.failure is not None and not operation.failure:
                    target.lane.report_later(operation.number, operation.fail(event.failure))
                if operation.causes:
                    unretired = _settle_causes(operation)
                    if unretired is not None:
                        targets.append(unretired)
                        break
                released += operation.keep, event
                operation.keep = operation.event = None
                # Ctrl-C is noticed after a call, so this order leaves the two in step.
                operation.done = True
                pending.popleft()
            else:
                targets.pop()


def _settle_causes(operation: Operation) -> Operation | None:
    """Inherit its causes' first failure, or return one that has ended but is not yet retired."""
    inherited = None
    for cause in operation.causes:
        if not cause.done:
            return cause
        inherited = inherited or cause.failure
    if inherited is not None:
        _inherit(operation, inherited)
    operation.causes = ()
    return None


def _inherit(operation: Operation, failure: Failure) -> None:
    if not operation.failure and any(record.shared for record in operation.keep[3:]):
        description = f"{operation.label} wrote no valid result, because {failure.description}"
        operation.lane.report_later(operation.number, Failure(description, failure.cause))
    operation.failure = failure


def wait_for_all(operations: Iterable[Operation], deadline: float | None = None) -> bool:
    """Block until all have ended (True), or until the deadline."""
    return all(operation.wait(deadline) for operation in operations)


def wait_for_writers(record: Record) -> None:
    """Block until the memory holds what all work so far leaves in it."""
    with ORDER:
        writers = hazards(None, (record,), ())
    wait_for_all(writers)


def raise_if_spoiled(record: Record) -> None:
    """Raise if the memory is known to hold the result of a failed operation."""
    for shared in record.with_overlaps():
        writer = shared.writer
        if writer is not None and writer is not shared.forgiven and writer.failure is not None:
            raise spoiled(writer.failure)


def spoiled(failure: Failure) -> HalError:
    """Return the error for reading what a failure spoiled."""
    return failure.error("The tensor holds no valid result, because ")
