"""What only CNDrv and CNRT can say. A process that asks them can no longer fork, so until a
device is opened this runs in a helper process, and imports the standard library only."""

from __future__ import annotations

import ctypes
from typing import Any

_VERSION_FUNCTIONS = {"cndrv": "cnGetLibVersion", "cnrt": "cnrtGetLibVersion"}


def order(cndrv: ctypes.CDLL) -> dict[str, Any]:
    """Return the `uuids` of the visible cards by ordinal, or the `call` and `code` that failed."""
    count, device, text = ctypes.c_int(), ctypes.c_uint64(), ctypes.create_string_buffer(64)
    if code := cndrv.cnInit(0):
        return {"call": "cnInit", "code": code}
    if code := cndrv.cnDeviceGetCount(ctypes.byref(count)):
        return {"call": "cnDeviceGetCount", "code": code}
    uuids = []
    for ordinal in range(count.value):
        if code := cndrv.cnDeviceGet(ctypes.byref(device), ordinal):
            return {"call": "cnDeviceGet", "code": code}
        if code := cndrv.cnDeviceGetUuidStr(text, len(text), device):
            return {"call": "cnDeviceGetUuidStr", "code": code}
        uuids.append(text.value.decode(errors="replace"))
    return {"uuids": uuids}


def versions(library: ctypes.CDLL) -> dict[str, str]:
    """Return the versions of CNDrv and CNRT, as far as they can be reached from `library`."""
    found = {}
    for name, function in _VERSION_FUNCTIONS.items():
        parts = [ctypes.c_int() for _ in range(3)]
        if hasattr(library, function) and not library[function](*map(ctypes.byref, parts)):
            found[name] = ".".join(str(part.value) for part in parts)
    return found


def ask(question: str, *paths: str) -> Any:
    """Load these libraries, and answer "order" or "versions"."""
    for path in paths:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    return {"order": order, "versions": versions}[question](ctypes.CDLL(None))
