"""The devices that the CUDA driver shows to this environment.

Asking starts CUDA, after which a process cannot fork, so this runs in a helper process. It
imports the standard library only.
"""

from __future__ import annotations

import ctypes
import sys
import uuid
from typing import Any

_NOTHING_VISIBLE = (100, 101)  # no device; a device named twice
_ATTRIBUTES = {"clock_khz": 13, "multiprocessors": 16, "major": 75, "minor": 76}


def devices() -> list[dict[str, Any]]:
    """Describe them in CUDA's order."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def fetch(function: str, result: Any, *args: int) -> Any:
        if status := getattr(driver, function)(ctypes.byref(result), *args):
            sys.exit(f"{function} failed with CUDA error {status}")
        return result

    count = 0
    if (status := driver.cuInit(0)) == 0:
        count = fetch("cuDeviceGetCount", ctypes.c_int()).value
    elif status not in _NOTHING_VISIBLE:
        sys.exit(f"cuInit failed with CUDA error {status}")
    found = []
    for ordinal in range(count):
        identity = fetch("cuDeviceGetUuid_v2", ctypes.create_string_buffer(16), ordinal)
        name = fetch("cuDeviceGetName", ctypes.create_string_buffer(256), 256, ordinal)
        device = {
            "uuid": str(uuid.UUID(bytes=identity.raw)),
            "name": name.value.decode(errors="replace"),
            "memory": fetch("cuDeviceTotalMem_v2", ctypes.c_size_t(), ordinal).value,
        }
        for key, attribute in _ATTRIBUTES.items():
            device[key] = fetch("cuDeviceGetAttribute", ctypes.c_int(), attribute, ordinal).value
        found.append(device)
    return found
