"""Streams."""

from __future__ import annotations

import ctypes

from hal_core.contract import Buffer, NativeStream


class CallerStream(NativeStream):
    """Runs work in the calling thread."""

    synchronous = True

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        ctypes.memmove(destination.address or 0, source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(destination, source.address or 0, nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(destination.address or 0, source.address or 0, nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        ctypes.memset(destination.address or 0, byte, nbytes)
