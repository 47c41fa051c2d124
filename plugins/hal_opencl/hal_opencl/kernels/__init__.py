"""Compiles and launches this plugin's own kernels.

Shapes, strides, storage types and activations are arguments, so each kernel is compiled at most
twice: to compute in float, and in double. Every kernel takes a pointer and a byte offset for each
operand, and then one struct of `long`s, whose fields the entry lists in the same order.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import pyopencl as cl

from hal_core.contract import (
    Activation,
    BackendError,
    Buffer,
    Run,
    TensorSpec,
    UnsupportedError,
    ceil_div,
)
from hal_opencl.context import OpenCLContext
from hal_opencl.devices import GROUP_SIZE
from hal_opencl.errors import translated
from hal_opencl.launcher import SMALL_GRID, Launcher
from hal_opencl.streams import OpenCLStream

TYPES = (
    *("float32", "float16", "bfloat16", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_ACTIVATIONS = (None, *Activation)
_NULL = struct.pack("P", 0)  # PyOpenCL 2025.1 refuses None for a buffer.
_LONG = struct.Struct("q")


def type_code(spec: TensorSpec | None) -> int:
    """Return the number by which kernels know an operand's type; -1 for an absent operand."""
    return -1 if spec is None else TYPES.index(spec.dtype.name)


def activation_code(activation: Activation | None) -> int:
    """Return the number by which kernels know an activation."""
    return _ACTIVATIONS.index(activation)


def pack(fields: Iterable[int]) -> bytes:
    """Return a kernel's struct."""
    return b"".join(map(_LONG.pack, fields))


def in_3d(values: Sequence[int], filler: int) -> tuple[int, ...]:
    """Extend the values of one to three spatial axes to three."""
    return (*[filler] * (3 - len(values)), *values)


class Kernel:
    """The kernel `name` of the file `name.cl`, built for one device."""

    @translated
    def __init__(self, context: OpenCLContext, name: str, double: bool, **constants: int) -> None:
        constants |= {"GROUP_SIZE": GROUP_SIZE, "DOUBLE": int(double)}
        constants |= {f"TYPE_{each.upper()}": code for code, each in enumerate(TYPES)}
        constants |= {each.name: activation_code(each) for each in Activation}
        options = [f"-D{key}={value}" for key, value in constants.items()]
        source = _source("common.cl") + _source(f"{name}.cl")
        try:
            program = context.build(source, options)
        except cl.RuntimeError as error:
            message = f"{context.info} cannot build the kernel {name}: {error}"
            raise BackendError(message, call=error.routine, code=error.code) from None
        kernel = cl.Kernel(program, name)
        self._launcher = Launcher(context, kernel)
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, context.device)
        if most < GROUP_SIZE:
            raise UnsupportedError(
                f"{context.info} runs {name} in groups of {most}, but it needs {GROUP_SIZE}."
            )

    def bind(self, groups: int, *constants: bytes) -> Run:
        """Return a `run` that launches `groups` groups or a few more, with these last arguments."""
        # Over two short axes: every driver takes that, and PoCL compiles one variant.
        layers = ceil_div(groups, SMALL_GRID)
        if layers > SMALL_GRID:
            raise UnsupportedError(f"{groups} groups are too many for one OpenCL launch.")
        grid, block = (1, ceil_div(groups, layers), layers), (GROUP_SIZE, 1, 1)

        @translated
        def run(stream: OpenCLStream, buffers: Sequence[Buffer | None], workspace: object) -> None:
            arguments: list[Any] = []
            for buffer in buffers:
                memory, offset = (_NULL, 0) if buffer is None else (buffer.handle, buffer.offset)
                arguments += memory, _LONG.pack(offset)
            self._launcher(stream, grid, block, [*arguments, *constants])

        return run


def load(context: OpenCLContext, name: str, double: bool, **constants: int) -> Kernel:
    """Return a kernel, built at its first use. Its `constants` become macros, and never vary."""
    if (name, double) not in context.kernels:
        context.kernels[name, double] = Kernel(context, name, double, **constants)
    return context.kernels[name, double]


def _source(file: str) -> str:
    # Included here: drivers mishandle paths with spaces, and their caches miss a header's changes.
    text = resources.files(__name__).joinpath(file).read_text()
    return re.sub(r'#include "(.+)"', lambda match: _source(match[1]), text)
