"""An open device. Its handles mean nothing to the core, which also does the pooling."""

import mmap

from hal_core.contract import Buffer, DeviceContext, OutOfMemoryError


class Context(DeviceContext):
    def allocate(self, nbytes: int) -> Buffer:
        try:
            return Buffer(handle=mmap.mmap(-1, nbytes))
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"{self.info} has no room for {nbytes} bytes.") from error

    def free(self, buffer: Buffer) -> None:
        buffer.handle.close()
