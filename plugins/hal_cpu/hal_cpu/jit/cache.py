"""Machine code is generated once: kept in memory, and on disk for later processes."""

from __future__ import annotations

import functools
import hashlib
import os
import stat
import sys
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite

from hal_core.contract import BoundedCache, HalWarning, cache_directory, write_cache_file
from hal_cpu.jit import compiler
from hal_cpu.jit.builder import Module
from hal_cpu.jit.compiler import MachineCode
from hal_cpu.jit.forms import Form

_MAGIC = b"hal-cpu code 1\n"
_MOST_FILES = 4096
_LARGEST_FILE = 64 << 20
_PACKAGE = Path(__file__).parent.parent

_loaded: BoundedCache[Hashable, MachineCode] = BoundedCache(512)
_unwritable: set[Path] = set()


def kernel(form: Form, generator: Callable[..., None], *arguments: Hashable) -> MachineCode:
    """Return the code of `generator(module, *arguments)`. The arguments' reprs must be stable."""
    key = (form, generator.__module__, generator.__name__, arguments)
    return load(key, lambda: compiler.compile_object(generate(form, generator, *arguments), form))


def generate(form: Form, generator: Callable[..., None], *arguments: Hashable) -> str:
    """Run a generator, and return its LLVM IR."""
    module = Module(form)
    generator(module, *arguments)
    return str(module.raw)


def load(key: Hashable, compile_object: Callable[[], bytes]) -> MachineCode:
    """Return the code that `key` describes, compiling it if no sound copy is stored."""
    code = _loaded.get(key)
    if code is None:
        identity = (key, generator_version(), llvmlite.__version__, sys.platform)
        path = cache_directory("cpu") / hashlib.sha256(repr(identity).encode()).hexdigest()
        object_code = _read(path)
        if object_code is None:
            object_code = compile_object()
            _write(path, object_code)
        code = _loaded.put(key, MachineCode(object_code))
    return code


@functools.cache
def generator_version() -> str:
    """Return a digest of the generators' source, so that no change can go without a new key."""
    digest = hashlib.sha256()
    for folder in ("jit", "kernels"):
        for path in sorted((_PACKAGE / folder).glob("*.py*")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _seal(path: Path, object_code: bytes) -> bytes:
    # The name is covered too, so that one kernel's file cannot pass for another's.
    return _MAGIC + hashlib.sha256(path.name.encode() + object_code).digest()


def _read(path: Path) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                return None
            data = os.read(descriptor, min(status.st_size, _LARGEST_FILE))
        finally:
            os.close(descriptor)
    except OSError:
        return None
    object_code = data[len(_seal(path, b"")) :]
    return object_code if data == _seal(path, object_code) + object_code else None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _write(path: Path, object_code: bytes) -> None:
    try:
        write_cache_file(path, _seal(path, object_code) + object_code, most_files=_MOST_FILES)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"The CPU's kernels cannot be stored in {path.parent} ({error.strerror}), so each "
                "process compiles them anew. Set HAL_CACHE_DIR to a folder that you can write.",
                HalWarning,
                stacklevel=2,
            )


# Taken now, so that a package upgraded under a running process cannot lend it the new key.
generator_version()
