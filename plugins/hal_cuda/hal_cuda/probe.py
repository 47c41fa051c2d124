"""A program that prints, as JSON, the devices that the CUDA driver shows to this environment.

Asking starts CUDA, after which a process cannot fork, so this runs as a process of its own. It
needs nothing but the standard library.
"""

from __future__ import annotations

import ctypes
import json
import sys
import uuid
from typing import Any

_NOTHING_VISIBLE = (100, 101)  # no device; a device named twice
_ATTRIBUTES = {"clock_khz": 13, "multiprocessors": 16, "major": 75, "minor": 76}


def _main() -> None:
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
    devices = []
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
        devices.append(device)
    json.dump(devices, sys.stdout)


if __name__ == "__main__":
    _main()
