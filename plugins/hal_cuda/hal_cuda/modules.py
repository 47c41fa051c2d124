"""A kernel that is loaded on a GPU."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

from hal_cuda.bindings import driver
from hal_cuda.bindings.driver import FunctionAttribute

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext


class Function:
    """One kernel of a module that stays loaded for as long as this lives."""

    def __init__(self, context: CudaContext, image: bytes, symbol: str) -> None:
        self._context = context
        self._module = ctypes.c_void_p()
        self.handle = ctypes.c_void_p()
        context.release_discarded()
        driver.call("cuModuleLoadData", ctypes.byref(self._module), image)
        driver.call("cuModuleGetFunction", ctypes.byref(self.handle), self._module, symbol.encode())
        static = self.attribute(FunctionAttribute.STATIC_SHARED_BYTES)
        self.max_shared_bytes = context.max_shared_bytes - static
        """The most dynamic shared memory that a launch may ask for."""
        limit = FunctionAttribute.MAX_DYNAMIC_SHARED_BYTES
        driver.call("cuFuncSetAttribute", self.handle, limit, self.max_shared_bytes)

    def attribute(self, attribute: FunctionAttribute) -> int:
        """Ask the driver about this kernel."""
        return driver.fetch("cuFuncGetAttribute", ctypes.c_int, attribute, self.handle)

    def resident_blocks(self, threads: int, shared_bytes: int = 0) -> int:
        """Return how many blocks of this size the whole GPU runs at once."""
        return self._context.multiprocessors * driver.fetch(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor",
            ctypes.c_int,
            self.handle,
            threads,
            ctypes.c_size_t(shared_bytes),
        )

    def __del__(self) -> None:
        if self._module:
            self._context.discard(self._unload, self._module)

    @staticmethod
    def _unload(module: ctypes.c_void_p) -> None:
        driver.call("cuModuleUnload", module)
