"""In-order command queues, and their events."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import pyopencl as cl

from hal_core.contract import Buffer, NativeEvent, NativeStream, PriorityRange
from hal_opencl.context import OpenCLContext
from hal_opencl.errors import error_for, name_of, translated

_QUEUE_PROPERTIES = 0x1093
_QUEUE_PRIORITY_KHR = 0x1096
_PRIORITY_HINTS = {-1: 1, 0: 2, 1: 4}  # high, medium, low
_COMPLETE = 0  # A command's status counts down to this, or below it if the command fails.


def priority_range(context: OpenCLContext) -> PriorityRange | None:
    """Return the three levels of cl_khr_priority_hints, where the driver has it."""
    # The hint goes in a property list, which came with OpenCL 2.
    if (context.info.capability or (1, 2)) < (2, 0):
        return None
    if "cl_khr_priority_hints" not in context.device.extensions.split():
        return None
    return PriorityRange(least=1, default=0, greatest=-1)


class OpenCLEvent(NativeEvent):
    """The commands since the stream's previous event. The last is the point itself."""

    def __init__(self, commands: list[cl.Event]) -> None:
        self._commands = commands
        self.last = commands[-1]

    @translated
    def query(self) -> bool:
        return self.last.command_execution_status <= _COMPLETE

    @property
    def failure(self) -> BaseException | None:  # type: ignore[override]
        # Worked out when read, since the core also reads it on events that it never queried.
        for command in self._commands:
            status = command.command_execution_status
            if status < _COMPLETE:
                kind = name_of(cl.command_type, command.command_type)
                return error_for(f"CL_COMMAND_{kind}", status)
        return None

    @translated
    def elapsed(self, later: NativeEvent) -> float:
        assert isinstance(later, OpenCLEvent)
        return (later.last.profile.end - self.last.profile.end) / 1e9


class OpenCLStream(NativeStream):
    """One in-order command queue."""

    @translated
    def __init__(self, context: OpenCLContext, priority: int) -> None:
        # Timing is a property of the queue, and any stream may be asked for a timed event.
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE
        if priority != 0:
            hint = _PRIORITY_HINTS[priority]
            properties = [_QUEUE_PROPERTIES, int(properties), _QUEUE_PRIORITY_KHR, hint]
        self.queue = cl.CommandQueue(context.native, context.device, properties)
        self.handle = self.queue.int_ptr
        self._loader = context.loader
        self._commands: list[cl.Event] = []

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        self._transfer("clEnqueueWriteBuffer", destination, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        self._transfer("clEnqueueReadBuffer", source, destination, nbytes)

    @translated
    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        command = cl.enqueue_copy(
            self.queue,
            destination.handle,
            source.handle,
            byte_count=nbytes,
            src_offset=source.offset,
            dst_offset=destination.offset,
        )
        self._commands.append(command)

    @translated
    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        # Drivers write a pattern at a time, so use the widest that divides the range.
        bits = destination.offset | nbytes | 16
        pattern = np.full(bits & -bits, byte, np.uint8)
        self._commands.append(
            cl.enqueue_fill_buffer(
                self.queue, destination.handle, pattern, destination.offset, nbytes
            )
        )

    def launch(self, kernel: cl.Kernel, grid: tuple[int, ...], block: tuple[int, ...]) -> cl.Event:
        """Queue a kernel with the arguments that it has now. `grid` counts groups."""
        command = cl.enqueue_nd_range_kernel(self.queue, kernel, grid, block, g_times_l=True)
        self._commands.append(command)
        return command

    @translated
    def record(self, timing: bool) -> OpenCLEvent:
        # The queue is in order, so its last command marks the point, though not the time.
        if timing or not self._commands:
            self._commands.append(cl.enqueue_marker(self.queue))
        commands, self._commands = self._commands, []
        return OpenCLEvent(commands)

    @translated
    def wait(self, event: NativeEvent) -> None:
        assert isinstance(event, OpenCLEvent)
        # Some drivers refuse to wait for a command that has failed.
        if not event.query():
            self._commands.append(cl.enqueue_barrier(self.queue, wait_for=[event.last]))

    @translated
    def flush(self) -> None:
        self.queue.flush()

    def close(self) -> None:
        del self.queue

    def _transfer(self, call: str, buffer: Buffer, address: int, nbytes: int) -> None:
        # Not through PyOpenCL: dropping one of its host copies' events waits, holding the GIL.
        command, blocking = ctypes.c_void_p(), 0
        status = getattr(self._loader, call)(
            ctypes.c_void_p(self.queue.int_ptr),
            ctypes.c_void_p(buffer.handle.int_ptr),
            blocking,
            ctypes.c_size_t(buffer.offset),
            ctypes.c_size_t(nbytes),
            ctypes.c_void_p(address),
            0,
            None,
            ctypes.byref(command),
        )
        if status or command.value is None:
            raise error_for(call, status)
        self._commands.append(cl.Event.from_int_ptr(command.value, retain=False))
