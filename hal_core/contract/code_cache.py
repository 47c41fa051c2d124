"""Compiled code on disk. It will be run, so a file is trusted only if it is whole and the user's.

A file holds the format's line, a SHA-256 of its own name and the code, and then the code.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from pathlib import Path

from hal_core.contract.caching import cache_directory, warn_unstored, write_cache_file

_FORMAT = b"hal code 1\n"
_MOST_FILES = 4096
_LARGEST_FILE = 64 << 20


def cached_code(folder: str, key: object, compile_code: Callable[[], bytes]) -> bytes:
    """Return the code that `repr(key)` describes in full, compiling it unless it is stored."""
    path = cache_directory(folder) / f"{_digest(repr(key).encode()).hex()}.bin"
    code = _read(path)
    if code is None:
        code = compile_code()
        _write(path, code)
    return code


def _digest(data: bytes) -> bytes:
    import hashlib  # Slow to import, and most commands compile nothing.

    return hashlib.sha256(data).digest()


def _seal(path: Path, code: bytes) -> bytes:
    # The name is covered too, so that one kernel's file cannot pass for another's.
    return _FORMAT + _digest(path.name.encode() + code)


def _read(path: Path) -> bytes | None:
    posix = os.name == "posix"
    flags = os.O_NOFOLLOW | os.O_NONBLOCK if posix else 0
    try:
        with open(path, "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return None
            if posix and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
                return None
            data = file.read(min(status.st_size, _LARGEST_FILE))
    except OSError:
        return None
    code = data[len(_seal(path, b"")) :]
    return code if data.startswith(_seal(path, code)) else None


def _write(path: Path, code: bytes) -> None:
    try:
        write_cache_file(path, _seal(path, code) + code, most_files=_MOST_FILES)
    except OSError as error:
        warn_unstored("Kernels", path.parent, error)
