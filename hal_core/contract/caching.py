"""What the core and the plugins need in order to remember things, within bounds."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def cache_directory(name: str) -> Path:
    """Return the folder for one kind of cached data. It may not exist yet, or be writable."""
    root = os.environ.get("HAL_CACHE_DIR")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("hal", appauthor=False)
    return Path(root).expanduser() / name


def write_cache_file(path: Path, data: bytes, *, most_files: int) -> None:
    """Write a file that only this user can read, whole or not at all; may raise OSError.

    The folder's oldest files are then removed until it holds `most_files`.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    names = os.listdir(path.parent)
    if len(names) <= most_files:
        return
    # Another process may be removing the same files.
    with contextlib.suppress(FileNotFoundError):
        files = sorted((path.parent / name for name in names), key=lambda f: f.lstat().st_mtime_ns)
        for oldest in files[: len(files) - most_files]:
            oldest.unlink()


class BoundedCache(dict[_Key, _Value]):
    """A dict that forgets its oldest key when `put` overfills it. Reading costs nothing extra."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: _Key, value: _Value) -> _Value:
        """Store `value` and return it. Any thread may call this."""
        with _cache_lock:
            self[key] = value
            # Held until the lock is released, since dropping a value may run any finaliser.
            evicted = self.pop(next(iter(self))) if len(self) > self.capacity else None
        del evicted
        return value


def _renew_lock() -> None:
    global _cache_lock
    _cache_lock = threading.RLock()


_cache_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
