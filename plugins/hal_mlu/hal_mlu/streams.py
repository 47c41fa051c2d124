"""CNRT's queues and notifiers."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any, cast

from hal_core.contract import BackendError, Buffer, DeviceLostError, NativeEvent, NativeStream
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.bindings.cnrt import COPY_ASYNC, CopyKind, NotifierFlag, clear_last_error, cnrt
from hal_mlu.bindings.library import FLOAT, POINTER, Library
from hal_mlu.bindings.status import STILL_RUNNING

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_SETTLING_SECONDS = 1e-3


class MluEvent(NativeEvent):
    """A notifier, which is placed again once nobody refers to it."""

    def __init__(self, stream: MluStream, handle: int, idle: deque[int]) -> None:
        self.handle = handle
        self.number = 0
        """Its place among the calls that its queue has taken."""
        self._stream = stream
        self._idle = idle
        self._reached = False

    def query(self) -> bool:
        if not self._reached and _has_ended("cnrtQueryNotifier", self.handle):
            self._stream.raise_if_faulted(self.number)
            self._reached = True
        return self._reached

    def elapsed(self, later: NativeEvent) -> float:
        milliseconds, end = FLOAT(), cast(MluEvent, later).handle
        cnrt.call("cnrtNotifierElapsedTime", self.handle, end, ctypes.byref(milliseconds))
        return milliseconds.value / 1000

    def __del__(self) -> None:
        self._idle.append(self.handle)


class MluStream(NativeStream):
    """A queue, with a CNNL handle of its own."""

    handle: int

    def __init__(self, context: MluContext, handle: int, *, owned: bool) -> None:
        self.handle = handle
        self._idle_notifiers = context.idle_notifiers
        self._owned = owned
        self._closed = False
        self._copy = cnrt.first_of(*COPY_ASYNC)
        self._cnnl_handle: int | None = None
        self._calls = 0
        self._lock = threading.Lock()

    def submit(self, library: Library, function: str, *args: Any) -> None:
        """Call a function that queues work here."""
        with self._lock:
            self._calls += 1
            library.call(function, *args)

    def submit_cnnl(self, function: str, *args: Any) -> None:
        """The same for one of CNNL's, whose first argument, the handle, is left out."""
        if self._cnnl_handle is None:
            handle = cnnl.fetch("cnnlCreate", POINTER)
            cnnl.call("cnnlSetQueue", handle, self.handle)
            self._cnnl_handle = handle
        self.submit(cnnl, function, self._cnnl_handle, *args)

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        self._transfer(destination.address, source, nbytes, CopyKind.HOST_TO_DEVICE)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        self._transfer(destination, source.address, nbytes, CopyKind.DEVICE_TO_HOST)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        self._transfer(destination.address, source.address, nbytes, CopyKind.DEVICE_TO_DEVICE)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        self.submit(cnrt, "cnrtMemsetAsync", destination.address, byte, nbytes, self.handle)

    def record(self, timing: bool) -> NativeEvent:
        idle = self._idle_notifiers[timing]
        try:
            handle = idle.pop()
        except IndexError:
            flag = NotifierFlag.TIMED if timing else NotifierFlag.UNTIMED
            handle = cnrt.fetch("cnrtNotifierCreateWithFlags", POINTER, flag)
        event = MluEvent(self, handle, idle)
        self.submit(cnrt, "cnrtPlaceNotifier", handle, self.handle)
        event.number = self._calls
        return event

    def wait(self, event: NativeEvent) -> None:
        self.submit(cnrt, "cnrtQueueWaitNotifier", cast(MluEvent, event).handle, self.handle, 0)

    def raise_if_faulted(self, reached: int) -> None:
        """Only cnrtQueueSync is known to report a fault, so call it whenever it cannot block."""
        if not self._lock.acquire(blocking=False):
            return  # More work is being queued, and its own notifier will ask.
        try:
            if self._closed:
                return
            # A queue may look busy for a moment after its last notifier. If that lasts, the work
            # is another library's, which has the handle.
            drained = self._owned and reached == self._calls
            deadline = time.perf_counter() + _SETTLING_SECONDS * drained
            while not _has_ended("cnrtQueueQuery", self.handle):
                if time.perf_counter() >= deadline:
                    return
            _has_ended("cnrtQueueSync", self.handle)
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        if self._cnnl_handle is not None:
            cnnl.call("cnnlDestroy", self._cnnl_handle)
        if self._owned:
            cnrt.call("cnrtQueueDestroy", self.handle)

    def _transfer(self, destination: Any, source: Any, nbytes: int, kind: CopyKind) -> None:
        self.submit(cnrt, self._copy, destination, source, nbytes, self.handle, kind)


def _has_ended(function: str, handle: int) -> bool:
    status = cnrt.function(function)(handle)
    if status in STILL_RUNNING:
        clear_last_error()
    elif status:
        error = cnrt.error(function, status)
        if isinstance(error, BackendError):  # The end of the work can no longer be seen.
            raise DeviceLostError(f"{error} Restart the process.") from error
        raise error
    return not status
