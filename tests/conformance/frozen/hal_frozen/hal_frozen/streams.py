"""An in-order queue. For a real one, drop `synchronous`, and add `record` and `wait`."""

import ctypes

from hal_core.contract import Buffer, NativeStream


class Stream(NativeStream):
    synchronous = True

    def copy_to_device(self, destination: Buffer, source: int, nbytes: int) -> None:
        ctypes.memmove(address(destination), source, nbytes)

    def copy_to_host(self, destination: int, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(destination, address(source), nbytes)

    def copy_on_device(self, destination: Buffer, source: Buffer, nbytes: int) -> None:
        ctypes.memmove(address(destination), address(source), nbytes)

    def fill(self, destination: Buffer, byte: int, nbytes: int) -> None:
        ctypes.memset(address(destination), byte, nbytes)


def address(buffer: Buffer) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer.handle, buffer.offset))
