"""A simulated in-order stream. Ranges are checked at once; memory is touched later."""

from __future__ import annotations

import ctypes

from hal_core.contract import BackendError, Buffer, NativeEvent, NativeStream
from hal_core.testing.sim.memory import bytes_at, check_range
from hal_core.testing.sim.worker import SimEvent, Worker

_CLOSE_PATIENCE_SECONDS = 1.0


class SimStream(NativeStream):
    """Queues work on a worker, which it owns unless it is borrowed."""

    def __init__(self, worker: Worker, *, owned: bool) -> None:
        self.worker = worker
        self.card = worker.card
        self.handle = worker.handle
        self._owned = owned

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        check_range(self.card, destination, 0, nbytes)
        self.worker.submit(_copy_to_device, destination, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        check_range(self.card, source, 0, nbytes)
        self.worker.submit(_copy_to_host, destination, source, nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        check_range(self.card, destination, 0, nbytes)
        check_range(self.card, source, 0, nbytes)
        if destination.handle is source.handle and abs(destination.offset - source.offset) < nbytes:
            raise BackendError("The two ranges of a copy on the device overlap.")
        self.worker.submit(_copy_on_device, destination, source, nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        check_range(self.card, destination, 0, nbytes)
        self.worker.submit(_fill, destination, byte, nbytes)

    def record(self, timing: bool) -> NativeEvent:
        return self.worker.record(timing)

    def wait(self, event: NativeEvent) -> None:
        if not isinstance(event, SimEvent) or event.card is not self.card:
            raise BackendError("A simulated stream can wait for events of its own device only.")
        self.worker.hold_until(event)

    def close(self) -> None:
        if self._owned:
            self.worker.closed = True
            self.worker.stop(_CLOSE_PATIENCE_SECONDS)


def _copy_to_device(destination: Buffer, source: int, nbytes: int) -> None:
    target = bytes_at(destination, nbytes)
    ctypes.memmove(target.ctypes.data, source, nbytes)


def _copy_to_host(destination: int, source: Buffer, nbytes: int) -> None:
    origin = bytes_at(source, nbytes)
    ctypes.memmove(destination, origin.ctypes.data, nbytes)


def _copy_on_device(destination: Buffer, source: Buffer, nbytes: int) -> None:
    bytes_at(destination, nbytes)[:] = bytes_at(source, nbytes)


def _fill(destination: Buffer, byte: int, nbytes: int) -> None:
    bytes_at(destination, nbytes).fill(byte)
