"""Machine code is generated once: kept in memory, and on disk for later processes."""

from __future__ import annotations

import functools
import hashlib
import sys
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite

from hal_core.contract import BoundedCache, cached_code
from hal_cpu.jit.builder import Module
from hal_cpu.jit.forms import Form
from hal_cpu.jit.linker import MachineCode

_PACKAGE = Path(__file__).parent.parent

_loaded: BoundedCache[Hashable, MachineCode] = BoundedCache(512)


def kernel(form: Form, generator: Callable[..., None], *arguments: Hashable) -> MachineCode:
    """Return the code of `generator(module, *arguments)`. The arguments' reprs must be stable."""

    def compile_object() -> bytes:
        from hal_cpu.jit import compiler

        return compiler.compile_object(generate(form, generator, *arguments), form)

    return load((form, generator.__module__, generator.__name__, arguments), compile_object)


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
        code = _loaded.put(key, MachineCode(cached_code("cpu", identity, compile_object)))
    return code


@functools.cache
def generator_version() -> str:
    """Return a digest of the generators' source, so that no change can go without a new key."""
    digest = hashlib.sha256()
    for folder in ("jit", "kernels"):
        for path in sorted((_PACKAGE / folder).glob("*.py*")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken now, so that a package upgraded under a running process cannot lend it the new key.
generator_version()
