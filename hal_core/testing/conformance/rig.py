"""A plugin's context and streams driven by hand, with none of the core's help in between."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from hal_core.contract import Buffer, NativeEvent, NativeStream, OutOfMemoryError, WaitTimeoutError
from hal_core.contract.reference import Array
from hal_core.testing.conformance.catalog import require
from hal_core.testing.conformance.subject import Subject

_abandoned: list[Rig] = []
"""Rigs of failed checks. Their work may still be running, so their memory is never freed."""


class Rig:
    """Owns the memory and streams of one check. Use it inside `with rig.active():`."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.context = subject.context
        self._streams: list[NativeStream] = []
        self._taken: list[tuple[int, Buffer]] = []
        self._spare: dict[int, list[Buffer]] = defaultdict(list)
        self._pinned: list[Buffer] = []
        self._held: list[object] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the device current in this thread, as the core does round each call."""
        token = self.context.activate()
        try:
            yield
        finally:
            if token is not None:
                self.context.restore(token)

    @cached_property
    def stream(self) -> NativeStream:
        """The stream that the other methods use unless they are given one."""
        return self.new_stream()

    @cached_property
    def capture_stream(self) -> NativeStream:
        """A stream on which nothing ever runs, like the one on which the core captures."""
        return self.new_stream()

    def new_stream(self, priority: int | None = None) -> NativeStream:
        """Create a stream that is closed with the rig."""
        plugin = self.subject.plugin
        if priority is None:
            priority = plugin.priority_range(self.context).default
        self._streams.append(plugin.create_stream(self.context, priority))
        return self._streams[-1]

    def allocate(self, nbytes: int) -> Buffer:
        """Take memory until `recycle`. Sizes are rounded up, as a driver's calls can be slow."""
        grain = 1 << min(max(nbytes - 1, 1).bit_length(), 22)
        size = -(-nbytes // grain) * grain
        buffer = self._spare[size].pop() if self._spare[size] else self.context.allocate(size)
        self._taken.append((size, buffer))
        return buffer

    def allocate_pinned(self, nbytes: int) -> Buffer | None:
        """Take pinned memory, if there is such a kind, until the rig is closed."""
        buffer = self.context.allocate_pinned(nbytes)
        if buffer is not None:
            self._pinned.append(buffer)
        return buffer

    def host_bytes(self, nbytes: int) -> Array:
        """Return host memory, pinned if possible, since copies of other memory may block."""
        pinned = self.allocate_pinned(nbytes)
        found = np.empty(nbytes, np.uint8) if pinned is None else bytes_at(pinned, nbytes)
        self.hold(found)
        return found

    def hold(self, owner: object) -> None:
        """Keep something that queued work uses alive until `recycle`."""
        self._held.append(owner)

    def upload(self, destination: Buffer, source: Array) -> None:
        """Queue a copy of a contiguous array."""
        self.hold(source)
        self.stream.copy_to_device(destination, source.ctypes.data, source.nbytes)
        self.stream.flush()

    def download(self, destination: Array, source: Buffer) -> None:
        """Queue a copy into a contiguous array."""
        self.hold(destination)
        self.stream.copy_to_host(destination.ctypes.data, source, destination.nbytes)
        self.stream.flush()

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        """Queue a fill."""
        self.stream.fill(destination, byte, nbytes)
        self.stream.flush()

    def read(self, source: Buffer, nbytes: int) -> Array:
        """Return the bytes of a range, once all that is queued has ended."""
        found = np.zeros(nbytes, np.uint8)
        self.download(found, source)
        self.finish()
        return found

    def record(self, stream: NativeStream, *, timing: bool = False) -> NativeEvent:
        """Record an event as the core does."""
        event = stream.record(timing)
        stream.flush()
        return event

    def wait_for(self, event: NativeEvent) -> None:
        """Wait in short steps, as the core does, and give up on an event that is never reached."""
        deadline = time.monotonic() + self.subject.patience
        while not event.wait(0.05):
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"An event was not reached in {self.subject.patience:g} s.")

    def finish(self, stream: NativeStream | None = None) -> None:
        """Wait for a stream, and raise what its work failed with."""
        stream = stream or self.stream
        if not stream.synchronous:
            event = self.record(stream)
            self.wait_for(event)
            if event.failure is not None:
                raise event.failure

    def recycle(self) -> None:
        """Wait for all work, and let later allocations reuse the memory taken so far."""
        for stream in self._streams:
            if not stream.synchronous:
                self.wait_for(self.record(stream))
        for size, buffer in self._taken:
            self._spare[size].append(buffer)
        self._taken.clear()
        self._held.clear()

    def close(self) -> None:
        """Give everything back to the plugin."""
        self.recycle()
        for stream in self._streams:
            stream.close()
        for buffers in self._spare.values():
            for buffer in buffers:
                self.context.free(buffer)
        for buffer in self._pinned:
            self.context.free_pinned(buffer)


@contextlib.contextmanager
def open_rig(subject: Subject) -> Iterator[Rig]:
    """Give a rig, and clean up after it. The device is current inside the block."""
    rig = Rig(subject)
    with rig.active():
        try:
            yield rig
        except OutOfMemoryError:
            rig.close()
            raise
        except BaseException:
            _abandoned.append(rig)
            raise
        rig.close()


def bytes_at(buffer: Buffer, nbytes: int) -> Array:
    """View memory that the host can address."""
    require(buffer.address, f"{buffer} is host memory, but has no address")
    return np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(buffer.address or 0))
