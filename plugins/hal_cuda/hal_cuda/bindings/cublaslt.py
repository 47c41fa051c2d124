"""cuBLASLt: descriptors of a matrix product, and the constants that we use with them."""

from __future__ import annotations

import ctypes
import os
import sys
from enum import IntEnum
from typing import Any

from hal_core.contract import BackendError, HalError, OutOfMemoryError
from hal_cuda import libraries


class Compute(IntEnum):
    FLOAT32 = 68
    FLOAT64 = 70
    TF32 = 77


class ProductAttribute(IntEnum):
    TRANSPOSE_A = 3
    TRANSPOSE_B = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class Epilogue(IntEnum):
    """Bits that may be combined."""

    BIAS = 4
    GELU_TANH = 32


class LayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    BATCH_STRIDE = 6


class PreferenceAttribute(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEMES = 3
    ALIGNMENT_A = 5
    ALIGNMENT_B = 6
    ALIGNMENT_C = 7
    ALIGNMENT_D = 8


class Algorithm(ctypes.Structure):
    """One of the heuristic's results. It begins with the algorithm, so it can be passed as one."""

    _fields_ = (
        ("algorithm", ctypes.c_uint64 * 8),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
REDUCE_IN_COMPUTE_TYPE = 2

_ALLOCATION_FAILED = 3


class Descriptor:
    """A MatmulDesc, MatrixLayout or MatmulPreference."""

    def __init__(self, kind: str, *args: object) -> None:
        self.handle = ctypes.c_void_p()
        self._kind = kind
        self._destroy = getattr(library(), f"cublasLt{kind}Destroy")
        self._process = os.getpid()
        call(f"cublasLt{kind}Create", ctypes.byref(self.handle), *args)

    def set(self, attribute: int, value: Any) -> None:
        """Set an attribute to a ctypes value."""
        size = ctypes.c_size_t(ctypes.sizeof(value))
        call(f"cublasLt{self._kind}SetAttribute", self.handle, attribute, ctypes.byref(value), size)

    # The functions are bound early, since a module's names may be gone at exit.
    def __del__(self, getpid: Any = os.getpid, exiting: Any = sys.is_finalizing) -> None:
        if self.handle and not exiting() and getpid() == self._process:
            self._destroy(self.handle)


def library() -> Any:
    """Return cuBLASLt, or raise BackendUnavailableError."""
    return libraries.load("cublasLt")


def create_handle() -> ctypes.c_void_p:
    """Return a new handle for the current device. Threads and streams may share it."""
    handle = ctypes.c_void_p()
    call("cublasLtCreate", ctypes.byref(handle))
    return handle


def call(function: str, *args: object) -> None:
    """Call cuBLASLt, and raise if that fails."""
    if status := getattr(library(), function)(*args):
        raise error(function, status)


def error(function: str, status: int) -> HalError:
    """Return the error for a status."""
    message = f"{function} failed with cuBLAS status {status}."
    if status == _ALLOCATION_FAILED:
        return OutOfMemoryError(message)
    return BackendError(message, call=function, code=status)
