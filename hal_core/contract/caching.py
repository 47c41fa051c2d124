"""What the core and the plugins need in order to remember things, within bounds."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any, Self, TypeVar

from hal_core.contract._recovery import new_lock
from hal_core.contract.errors import HalWarning

# The standard mark by which backup tools skip a folder, with a line that makes it ours.
_TAG_NAME = "CACHEDIR.TAG"
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# `hal cache --clear` empties this folder.\n"
_DIGEST_NAME = r"[0-9a-f]{64}\.bin|[0-9a-f]{40}\.json"

NO_HOME = "there is no home folder, and HAL_CACHE_DIR names no other"

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_warned: set[Path | None] = set()


def cache_root() -> Path | None:
    """Return the folder of all cached data; None if that needs a home, and the user has none."""
    root = os.environ.get("HAL_CACHE_DIR")
    try:
        if not root:
            import platformdirs

            root = platformdirs.user_cache_dir("hal", appauthor=False)
        return Path(root).expanduser()
    except RuntimeError:
        return None


def cache_directory(name: str) -> Path:
    """Return the folder for one kind of cached data. It may not exist yet, or be writable."""
    # Nothing can lie under the null device, so callers meet an OSError, which they expect.
    return (cache_root() or Path(os.devnull)) / name


def warn_unstored(what: str, folder: Path, error: Exception) -> None:
    """Say that a write failed: once for each folder, or once in all if there is no folder."""
    place = folder if cache_root() else None
    if place not in _warned:
        _warned.add(place)
        fault = f"{what} cannot be stored in {folder} ({error})"
        warnings.warn(
            f"{fault if place else f'Nothing is cached on disk ({NO_HOME})'}, so each process does "
            "that work anew. Set HAL_CACHE_DIR to a folder that you can write.",
            HalWarning,
            stacklevel=3,
        )


def write_cache_file(path: Path, data: bytes, *, most_files: int) -> None:
    """Write a file that only this user can read, whole or not at all; may raise OSError.

    The folder's oldest files are then removed until it holds `most_files`.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    tag = path.parent / _TAG_NAME
    if not tag.exists() or (tag.stat().st_size < len(_TAG) and _TAG.startswith(_read_tag(tag))):
        _write_whole(tag, _TAG, 0o666)
    _write_whole(path, data, 0o600)
    names = [name for name in os.listdir(path.parent) if name != _TAG_NAME]
    if len(names) <= most_files:
        return
    # Another process may be removing the same files.
    with contextlib.suppress(FileNotFoundError):
        files = sorted((path.parent / name for name in names), key=lambda f: f.lstat().st_mtime_ns)
        for oldest in files[: len(files) - most_files]:
            oldest.unlink()


def _write_whole(path: Path, data: bytes, mode: int) -> None:
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read_tag(tag: Path) -> bytes:
    return tag.read_bytes() if tag.is_file() else b"not a file"


def cache_files() -> list[Path]:
    """List what `write_cache_file` wrote, and nothing else that HAL_CACHE_DIR may hold."""
    root, files = cache_directory(""), []
    for tag in (tag for depth in ("*", "*/*") for tag in root.glob(f"{depth}/{_TAG_NAME}")):
        mark = _read_tag(tag)
        if _TAG.startswith(mark):
            # One that a full disk cut short looks like another program's, so names must tell.
            ours = re.compile(".*" if mark == _TAG else _DIGEST_NAME, re.DOTALL)
            files += [file for file in tag.parent.iterdir() if ours.fullmatch(file.name)]
    return sorted(file for file in files if file.name != _TAG_NAME and not file.is_dir())


class BoundedCache(dict[_Key, _Value]):
    """A dict that forgets its oldest keys when it is overfilled. Reading costs nothing extra."""

    capacity = sys.maxsize  # Unpickling stores the items before the attributes.

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: _Key, value: _Value) -> _Value:
        """Store `value` and return it. Any thread may call this."""
        self[key] = value
        return value

    def __setitem__(self, key: _Key, value: _Value) -> None:
        self._store(dict.__setitem__, key, value)

    def setdefault(self, key: _Key, default: Any = None, /) -> Any:
        return self._store(dict.setdefault, key, default)

    def update(self, other: Any = (), /, **named: Any) -> None:
        self._store(dict.update, dict(other, **named))

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def _store(self, method: Any, *arguments: object) -> Any:
        # Held until the lock is released, since dropping a value may run any finaliser.
        evicted = []
        with _cache_lock:
            result = method(self, *arguments)
            while self and len(self) > self.capacity:
                evicted.append(self.pop(next(iter(self)), None))
        return result


def _renew_lock() -> None:
    global _cache_lock
    _cache_lock = new_lock()


_cache_lock = new_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
