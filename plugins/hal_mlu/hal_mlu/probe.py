"""What only CNDrv and CNRT can say. A process that asks them can no longer fork, so until a
device is opened this file runs as a program: `probe.py QUESTION LIBRARY...`."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

_PATIENCE_SECONDS = 120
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


def ask(question: str, paths: Sequence[str]) -> dict[str, Any]:
    """Have a fresh process load these libraries and answer. Raise OSError if it cannot."""
    import subprocess

    try:
        ended = subprocess.run(
            [sys.executable, "-I", "-S", os.path.abspath(__file__), question, *paths],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"it did not answer in {_PATIENCE_SECONDS} s") from None
    for line in ended.stdout.splitlines():  # the libraries log there too
        if line.startswith("answer "):
            return dict(json.loads(line.removeprefix("answer ")))
    raise OSError((ended.stderr.strip() or f"exit status {ended.returncode}").splitlines()[-1])


if __name__ == "__main__":
    for path in sys.argv[2:]:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    answer = (order if sys.argv[1] == "order" else versions)(ctypes.CDLL(None))
    print(f"\nanswer {json.dumps(answer)}", flush=True)
