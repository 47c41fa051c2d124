"""CUDA streams, events and graphs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import time
from collections import deque
from collections.abc import Callable
from sys import getrefcount
from typing import TYPE_CHECKING, Any, cast

from cupy.cuda import nvtx, runtime

from hal_core.contract import Buffer, NativeEvent, NativeGraph, NativeStream
from hal_cuda.bindings import cudnn, driver

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_LEGACY_STREAM = 1
_NOT_READY = int(driver.Status.NOT_READY)
_SPIN_SECONDS = 2e-3
_KEPT_EVENTS = 128
_UNUSED = 2  # The references to an item that only its queue holds, while they are counted.
_record_event = runtime.eventRecord
_query_event = runtime.eventQuery


def call_runtime(function: str, *args: int) -> Any:
    """Call the CUDA runtime through CuPy, and raise one of our errors if that fails."""
    try:
        return getattr(runtime, function)(*args)
    except runtime.CUDARuntimeError as cause:
        raise driver.error(f"cuda{function[0].upper()}{function[1:]}", cause.status) from None


class CudaEvent(NativeEvent):
    """An event, which its stream records again once nobody else refers to it."""

    def __init__(self, handle: int, idle: deque[int]) -> None:
        self.handle = handle
        self._give_back = functools.partial(idle.append, handle)

    def query(self) -> bool:
        status = _query_event(self.handle)
        if status and status != _NOT_READY:
            raise driver.error("cudaEventQuery", status)
        return not status

    def wait(self, timeout: float) -> bool:
        # Waking from a nap takes longer than most kernels run. ctypes lets go of the GIL.
        ask, handle = driver.library().cuEventQuery, ctypes.c_void_p(self.handle)
        began = time.perf_counter()
        while ask(handle) == _NOT_READY:
            if (waited := time.perf_counter() - began) > min(timeout, _SPIN_SECONDS):
                return super().wait(timeout - waited)
        return self.query()

    def elapsed(self, later: NativeEvent) -> float:
        end = cast(CudaEvent, later).handle
        return float(call_runtime("eventElapsedTime", self.handle, end)) / 1000

    # No Python function, since Ctrl-C would be lost in one.
    __del__ = property(operator.attrgetter("_give_back"))


class CudaGraph(NativeGraph):
    """An instantiated graph."""

    def __init__(self, context: CudaContext, handle: int) -> None:
        self._context = context
        self._handle = handle

    def launch(self, stream: NativeStream) -> None:
        call_runtime("graphLaunch", self._handle, cast(CudaStream, stream).handle)

    def __del__(self) -> None:
        self._context.discard(self._destroy, self._handle)

    @staticmethod
    def _destroy(handle: int) -> None:
        call_runtime("graphExecDestroy", handle)


class CudaStream(NativeStream):
    """A stream, with all that entries need one of for each stream."""

    handle: int

    def __init__(self, context: CudaContext, handle: int, priority: int, *, owned: bool) -> None:
        self.context = context
        self.handle = handle
        self.priority = priority
        self.is_urgent = priority < 0
        self.dlpack_stream = handle or _LEGACY_STREAM
        self.pointer = ctypes.c_void_p(handle)
        # One thread at a time uses a stream, so our launches can all be written to one place.
        self.launch, self.launch_config, self.launch_extra, self.launch_struct = (
            driver.launch_area()
        )
        self.cudnn_handle: ctypes.c_void_p | None = None
        self._owned = owned
        self._recorded: deque[CudaEvent] = deque(maxlen=_KEPT_EVENTS)
        """The newest untimed events, oldest first."""

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        self._copy(destination.address, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        self._copy(destination, source.address, nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        self._copy(destination.address, source.address, nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        call_runtime("memsetAsync", cast(int, destination.address), byte, nbytes, self.handle)

    def record(self, timing: bool) -> NativeEvent:
        recorded = self._recorded
        # Making an object for each operation would take longer than recording it does.
        if timing:
            event = self._new_event(timing)
        elif recorded and getrefcount(recorded[0]) == _UNUSED:
            event = recorded[0]
            recorded.rotate(-1)
        else:
            event = self._new_event(timing)
            recorded.append(event)
        try:
            _record_event(event.handle, self.handle)
        except runtime.CUDARuntimeError as cause:
            raise driver.error("cudaEventRecord", cause.status) from None
        return event

    def wait(self, event: NativeEvent) -> None:
        call_runtime("streamWaitEvent", self.handle, cast(CudaEvent, event).handle)

    def capture(self, submit: Callable[[], None]) -> NativeGraph:
        self.context.release_discarded()
        if cudnn.is_loaded():
            self.attach_cudnn()
        try:
            # Relaxed, so that other threads may go on allocating and waiting.
            call_runtime("streamBeginCapture", self.handle, runtime.streamCaptureModeRelaxed)
            submit()
            recorded = call_runtime("streamEndCapture", self.handle)
        except BaseException:
            with contextlib.suppress(runtime.CUDARuntimeError):
                runtime.graphDestroy(runtime.streamEndCapture(self.handle))
            raise
        try:
            return CudaGraph(self.context, call_runtime("graphInstantiate", recorded))
        finally:
            call_runtime("graphDestroy", recorded)

    def push_range(self, name: str) -> None:
        if nvtx.available:
            nvtx.RangePush(name)

    def pop_range(self) -> None:
        if nvtx.available:
            nvtx.RangePop()

    def close(self) -> None:
        if self.cudnn_handle is not None:
            handle, self.cudnn_handle = self.cudnn_handle, None
            cudnn.call("cudnnSetStream", handle, None)
            self.context.idle_cudnn_handles.append(handle)
        if self._owned:
            self._owned = False
            call_runtime("streamDestroy", self.handle)

    def attach_cudnn(self) -> ctypes.c_void_p:
        """Return this stream's own cuDNN handle. They are slow to make, so streams pass them on."""
        if self.cudnn_handle is None:
            try:
                handle = self.context.idle_cudnn_handles.pop()
            except IndexError:
                handle = cudnn.create_handle()
            cudnn.call("cudnnSetStream", handle, self.pointer)
            self.cudnn_handle = handle
        return self.cudnn_handle

    def _new_event(self, timing: bool) -> CudaEvent:
        idle = self.context.idle_events[timing]
        try:
            return CudaEvent(idle.pop(), idle)
        except IndexError:
            flags = runtime.eventDefault if timing else runtime.eventDisableTiming
            return CudaEvent(call_runtime("eventCreateWithFlags", flags), idle)

    def _copy(self, destination: Any, source: Any, nbytes: int) -> None:
        call_runtime("memcpyAsync", destination, source, nbytes, runtime.memcpyDefault, self.handle)
