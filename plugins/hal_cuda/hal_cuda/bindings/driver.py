"""The CUDA driver: contexts, modules and launches, which CuPy hides or makes slower."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from enum import IntEnum
from typing import Any

from hal_core.contract import (
    BackendError,
    BackendUnavailableError,
    CaptureError,
    DeviceLostError,
    HalError,
    OutOfMemoryError,
)


class Status(IntEnum):
    """The results that we tell apart. The runtime API gives them the same numbers."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEVICE_UNAVAILABLE = 46
    NOT_FOUND = 500
    NOT_READY = 600


class DeviceAttribute(IntEnum):
    MAX_BLOCK_THREADS = 1
    MAX_BLOCK_X = 2
    MAX_BLOCK_Y = 3
    MAX_BLOCK_Z = 4
    MAX_GRID_X = 5
    MAX_GRID_Y = 6
    MAX_GRID_Z = 7
    WARP_SIZE = 10
    MULTIPROCESSORS = 16
    MULTIPROCESSOR_THREADS = 39
    CAPABILITY_MAJOR = 75
    CAPABILITY_MINOR = 76
    MAX_BLOCK_SHARED_BYTES = 97
    MEMORY_POOLS = 115
    CLUSTER_LAUNCH = 120


class FunctionAttribute(IntEnum):
    MAX_BLOCK_THREADS = 0
    STATIC_SHARED_BYTES = 1
    MAX_DYNAMIC_SHARED_BYTES = 8


class PointerAttribute(IntEnum):
    MEMORY_TYPE = 2
    DEVICE_POINTER = 3
    IS_MANAGED = 8
    DEVICE_ORDINAL = 9
    RANGE_START = 11
    RANGE_SIZE = 12


class LaunchAttribute(IntEnum):
    COOPERATIVE = 2
    CLUSTER_DIMENSION = 4
    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Extra(IntEnum):
    END = 0
    BUFFER = 1
    BUFFER_SIZE = 2


CAPTURE_MODE_RELAXED = 2
MEMORY_TYPE_DEVICE = 2
LAUNCH_CONFIG = struct.Struct("7I4xQQI4x")
"""CUlaunchConfig: grid, block, shared bytes; stream; attributes and their number."""

MOST_ARGUMENT_BYTES = 4096
_LAUNCH_ATTRIBUTE = struct.Struct("I4x3I52x")
# After these, every later call on the context fails.
FATAL = frozenset((214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 911))
_CAPTURE = range(900, 909)


@functools.cache
def library() -> Any:
    """Return the driver. Its functions have no prototypes: pass ctypes values for all but int."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as cause:
        raise BackendUnavailableError(
            f"the CUDA driver cannot be loaded: {cause}", fix="Reinstall the NVIDIA driver."
        ) from cause


def call(function: str, *args: object) -> None:
    """Call the driver, and raise if that fails."""
    if status := getattr(library(), function)(*args):
        raise error(function, status)


def fetch(function: str, kind: type[Any], *args: object) -> int:
    """Return the number that a function writes through its first argument."""
    result = kind()
    call(function, ctypes.byref(result), *args)
    return int(result.value or 0)


def launch_attributes(values: dict[LaunchAttribute, int]) -> ctypes.Array[ctypes.c_char]:
    """Return an array of CUlaunchAttribute. A cluster's y and z are 1; the others ignore them."""
    packed = b"".join(_LAUNCH_ATTRIBUTE.pack(key, value, 1, 1) for key, value in values.items())
    return ctypes.create_string_buffer(packed, _LAUNCH_ATTRIBUTE.size * len(LaunchAttribute))


def launch_area() -> tuple[memoryview, Any, Any, Any]:
    """Return room for a launch, and cuLaunchKernelEx's `config`, `extra` and `kernelParams`.

    It holds a CUlaunchConfig, the size of the kernel's arguments, and then the arguments. For
    `kernelParams`, those are a single parameter.
    """
    area = ctypes.create_string_buffer(LAUNCH_CONFIG.size + 8 + MOST_ARGUMENT_BYTES)
    size = ctypes.addressof(area) + LAUNCH_CONFIG.size
    extra = (ctypes.c_void_p * 5)(_Extra.BUFFER, size + 8, _Extra.BUFFER_SIZE, size, _Extra.END)
    # ctypes passes the result of `byref` on as it is, but converts anything else on each call.
    single = ctypes.byref(ctypes.c_void_p(size + 8))
    return memoryview(area).cast("B"), ctypes.byref(area), ctypes.byref(extra), single


def error(function: str, status: int) -> HalError:
    """Return the error for a status of the driver or of the runtime."""
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    message = f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}."
    if status in FATAL:
        return DeviceLostError(
            f"{message} This ends the process's use of the GPU: restart it. The fault may be an "
            "earlier kernel's; compute-sanitizer or CUDA_LAUNCH_BLOCKING=1 shows which."
        )
    if status == Status.OUT_OF_MEMORY:
        return OutOfMemoryError(f"{message} `hal devices` shows what is free.")
    if status in _CAPTURE:
        return CaptureError(message)
    return BackendError(message, call=function, code=status)
