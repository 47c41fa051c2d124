"""The winners of tuning, on disk.

Each is one small file, named by the hash of its key and replaced whole, so writers cannot lose
each other's results. Whatever cannot be read is a miss, and no fault here fails a call.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import weakref
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from hal_core.contract import BoundedCache, HalError, Problem, cache_directory, write_cache_file
from hal_core.contract.caching import warn_unstored
from hal_core.discovery.registry import registry
from hal_core.runtime.engine.device_state import DeviceState

FORMAT_VERSION = 1
MOST_WINNERS = 4096
_MOST_BYTES = 1 << 16

_environments: weakref.WeakKeyDictionary[DeviceState, dict[str, Any]] = weakref.WeakKeyDictionary()
_unstored: BoundedCache[Path, str] = BoundedCache(MOST_WINNERS)


@dataclass(frozen=True, kw_only=True)
class Winner:
    """One stored result."""

    device: str
    problem: str
    entry: str
    seconds: float


def directory() -> Path:
    """Return the store's folder."""
    return cache_directory("tuning")


def winner(device: DeviceState, problem: Problem) -> str | None:
    """Return the name of the entry that won for exactly this problem and software."""
    try:
        # Spares those who never tune the loading of libraries.
        if not (_unstored or directory().is_dir()):
            return None
        path = _path(device, problem)
    except (OSError, RuntimeError, HalError):
        return None
    found = _read(path)
    return _unstored.get(path) or (found.entry if found else None)


def remember(device: DeviceState, problem: Problem, entry: str, seconds: float) -> None:
    """Store a winner, or warn once that it stays in this process."""
    record = {
        "version": FORMAT_VERSION,
        "device": device.info.name,
        "problem": _summary(problem),
        "entry": entry,
        "seconds": seconds,
    }
    try:
        data = json.dumps(record).encode()
        path = _path(device, problem)
        _unstored.put(path, entry)
        write_cache_file(path, data, most_files=MOST_WINNERS)
        _unstored.pop(path, None)
    except (OSError, RuntimeError, HalError) as error:
        warn_unstored("Tuning results", directory(), error)


def winners() -> list[Winner]:
    """List what is stored."""
    found = (_read(path) for path in sorted(directory().glob("*.json")))
    return sorted(filter(None, found), key=lambda stored: (stored.device, stored.problem))


def _read(path: Path) -> Winner | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)  # A FIFO there must not hang a call.
        with open(os.open(path, flags), "rb") as file:
            record = json.loads(file.read(_MOST_BYTES))
        texts = {name: record[name] for name in ("device", "problem", "entry")}
        if record["version"] == FORMAT_VERSION and all(type(t) is str for t in texts.values()):
            return Winner(**texts, seconds=float(record["seconds"]))
    return None


def _path(device: DeviceState, problem: Problem) -> Path:
    options = replace(problem.options, tune=False, host_fallback=False)
    key = [type(problem).__name__, _plain(replace(problem, options=options)), _environment(device)]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return directory() / f"{digest[:40]}.json"


def _plain(value: Any) -> Any:
    """Return every field as JSON data. Those at their defaults are left out, so that a field
    which a later contract adds leaves the stored keys as they are."""
    if isinstance(value, int | str):
        return value
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if is_dataclass(value):
        stated = ((field, getattr(value, field.name)) for field in fields(value))
        return {f.name: _plain(item) for f, item in stated if not _is_default(item, f.default)}
    return getattr(value, "name", None) or repr(value)


def _is_default(item: object, default: object) -> bool:
    return type(item) is type(default) and item == default


def _environment(device: DeviceState) -> dict[str, Any]:
    if device not in _environments:
        info = device.info
        plugins = [
            plugin
            for plugin in registry().plugins
            if plugin is device.plugin or not plugin.is_backend
        ]
        _environments[device] = {
            "model": [info.backend, info.name, info.capability, info.compute_units, info.cores],
            "plugins": {plugin.name: plugin.version for plugin in registry().plugins},
            "libraries": {
                f"{plugin.name}:{library.name}": library.version
                for plugin in plugins
                for library in plugin.libraries()
            },
        }
    return _environments[device]


def _summary(problem: Problem) -> str:
    specs = [spec for spec in problem.operands if spec is not None]
    shapes = " ".join("x".join(map(str, spec.shape)) for spec in specs)
    return f"{problem.label} {specs[0].dtype.name} {shapes}"
