"""What the core and the plugins need in order to remember things, within bounds."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import TypeVar

# The standard mark by which backup tools skip a folder, with a line that makes it ours.
_TAG_NAME = "CACHEDIR.TAG"
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# `hal cache --clear` empties this folder.\n"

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
    tag = path.parent / _TAG_NAME
    if not tag.exists():
        tag.write_bytes(_TAG)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    names = [name for name in os.listdir(path.parent) if name != _TAG_NAME]
    if len(names) <= most_files:
        return
    # Another process may be removing the same files.
    with contextlib.suppress(FileNotFoundError):
        files = sorted((path.parent / name for name in names), key=lambda f: f.lstat().st_mtime_ns)
        for oldest in files[: len(files) - most_files]:
            oldest.unlink()


def cache_files() -> list[Path]:
    """List what `write_cache_file` wrote, and nothing else that HAL_CACHE_DIR may hold."""
    root = cache_directory("")
    tags = [tag for depth in ("*", "*/*") for tag in root.glob(f"{depth}/{_TAG_NAME}")]
    folders = [tag.parent for tag in tags if tag.is_file() and tag.read_bytes() == _TAG]
    files = (file for folder in folders for file in folder.iterdir())
    return sorted(file for file in files if file.name != _TAG_NAME and not file.is_dir())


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
