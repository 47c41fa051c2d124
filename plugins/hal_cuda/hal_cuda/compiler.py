"""CUDA C++ to machine code through NVRTC, remembered on disk."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence

from hal_core.contract import ArgumentError, BackendError, cached_code
from hal_cuda import libraries, packages

_COMPILATION_FAILED = 6


def compile_cached(source: str, name: str, options: Sequence[str]) -> bytes:
    """Return a cubin, from disk if it has been compiled before. `source` may include no files."""
    key = (source, tuple(options), libraries.nvrtc_version())
    return cached_code("cuda", key, lambda: compile_source(source, name, options))


def compile_source(source: str, name: str, options: Sequence[str]) -> bytes:
    """Return a cubin, or raise ArgumentError with the compiler's messages."""
    return compile_with_symbol(source, name, options, None)[0]


def compile_kernel(source: str, name: str, capability: tuple[int, int]) -> tuple[bytes, str | None]:
    """Return the cubin and the symbol of a user's kernel, which may include CUDA's headers."""
    options = ["-arch=sm_{}{}".format(*capability), "-std=c++17"]
    options += [f"-I{folder}" for folder in libraries.header_folders()]
    return compile_with_symbol(source, "kernel.cu", options, name)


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
            if "open source file" in log:
                log += f"\n{packages.header_advice(libraries.nvrtc_version())}"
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
