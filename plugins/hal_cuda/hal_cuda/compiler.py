"""CUDA C++ to machine code through NVRTC, remembered on disk."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from hal_core.contract import ArgumentError, BackendError, cache_directory, write_cache_file
from hal_cuda import libraries

_FORMAT = b"hal-cubin-1\n"
_MOST_FILES = 4096
_COMPILATION_FAILED = 6


def compile_cached(source: str, name: str, options: Sequence[str]) -> bytes:
    """Return a cubin, from disk if it has been compiled before. `source` may include no files."""
    key = hashlib.sha256(repr((source, tuple(options), libraries.nvrtc_version())).encode())
    path = cache_directory("cuda") / f"{key.hexdigest()[:40]}.cubin"
    cubin = _read(path)
    if cubin is None:
        cubin = compile_source(source, name, options)
        with contextlib.suppress(OSError):  # without a cache, each process compiles for itself
            write_cache_file(path, _heading(path, cubin) + cubin, most_files=_MOST_FILES)
    return cubin


def compile_source(source: str, name: str, options: Sequence[str]) -> bytes:
    """Return a cubin, or raise ArgumentError with the compiler's messages."""
    return compile_with_symbol(source, name, options, None)[0]


def compile_with_symbol(
    source: str, name: str, options: Sequence[str], expression: str | None
) -> tuple[bytes, str | None]:
    """Return a cubin, and the symbol in it of the kernel that a C++ expression names."""
    nvrtc, program = libraries.load("nvrtc"), ctypes.c_void_p()
    _call(
        "nvrtcCreateProgram", ctypes.byref(program), source.encode(), name.encode(), 0, None, None
    )
    try:
        if expression:
            _call("nvrtcAddNameExpression", program, expression.encode())
        flags = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        if status := nvrtc.nvrtcCompileProgram(program, len(options), flags):
            log = _output(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            if status == _COMPILATION_FAILED:
                raise ArgumentError(f"{name} does not compile:\n{log}")
            message = f"NVRTC {libraries.nvrtc_version()} cannot compile for this GPU: {log}"
            raise BackendError(message, call="nvrtcCompileProgram", code=status)
        symbol = ctypes.c_char_p()
        if expression:
            _call("nvrtcGetLoweredName", program, expression.encode(), ctypes.byref(symbol))
        return _output(program, "CUBIN"), symbol.value.decode() if symbol.value else None
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, data)
    return data.raw


def _call(function: str, *args: object) -> None:
    if status := getattr(libraries.load("nvrtc"), function)(*args):
        raise BackendError(f"{function} failed with status {status}.", call=function, code=status)


def _heading(path: Path, cubin: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(path.name.encode() + cubin).digest()


def _read(path: Path) -> bytes | None:
    """Return a stored cubin, unless it is damaged or another user could have written it."""
    try:
        with open(path, "rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    cubin = data[len(_heading(path, b"")) :]
    return cubin if data.startswith(_heading(path, cubin)) else None
