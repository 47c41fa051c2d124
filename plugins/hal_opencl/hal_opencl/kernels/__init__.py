"""Compiles and launches the portable kernels, and this plugin's own.

The latter take a pointer and a byte offset for each operand, and then one struct of `long`s, whose
fields the entry lists in the same order. Each is compiled at most twice: for float, and for double.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

import pyopencl as cl

from hal_core.contract import BackendError, Buffer, Run, TensorSpec, UnsupportedError, ceil_div
from hal_core.contract.toolkit.portable import Dialect, Launch, PortableKernels, Spelling, prelude
from hal_opencl.context import OpenCLContext
from hal_opencl.devices import GROUP_SIZE
from hal_opencl.errors import translated
from hal_opencl.launcher import SMALL_GRID, Launcher
from hal_opencl.streams import OpenCLStream

_TYPES = {
    "bool": "bool",
    "float32": "float",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
}
_FLOAT64 = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n"
_WORKERS_A_GPU_UNIT, _WORKERS_A_CORE = 1024, 256
_NULL = struct.pack("P", 0)  # PyOpenCL 2025.1 refuses None for a buffer.
_LONG = struct.Struct("q")


class Kernel:
    """The kernel `name` of a source, built for one device. Its `constants` become macros."""

    @translated
    def __init__(self, context: OpenCLContext, source: str, name: str, **constants: int) -> None:
        constants |= {"GROUP_SIZE": GROUP_SIZE}
        options = [f"-D{key}={value}" for key, value in constants.items()]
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

    @translated
    def launch(self, stream: OpenCLStream, groups: int, arguments: Sequence[Any]) -> None:
        """Queue `groups` groups, or a few more."""
        # Over two short axes: every driver takes that, and PoCL compiles one variant.
        layers = ceil_div(groups, SMALL_GRID)
        self._launcher(stream, (1, ceil_div(groups, layers), layers), (GROUP_SIZE, 1, 1), arguments)

    def bind(self, groups: int, fields: Iterable[int]) -> Run:
        """Return the `run` of one of this plugin's own kernels."""
        packed = b"".join(map(_LONG.pack, fields))

        def run(stream: OpenCLStream, buffers: Sequence[Buffer | None], workspace: object) -> None:
            arguments: list[Any] = []
            for buffer in buffers:
                memory, offset = (_NULL, 0) if buffer is None else (buffer.handle, buffer.offset)
                arguments += memory, _LONG.pack(offset)
            self.launch(stream, groups, [*arguments, packed])

        return run


def load(context: OpenCLContext, name: str, y: TensorSpec, **constants: int) -> Kernel:
    """Return the kernel of `name.cl` for this output, built at its first use."""
    double = y.dtype.name == "float64"
    scalar = "float64" if double else "float32"
    if (name, scalar) not in context.kernels:
        source = prelude(_dialect(context.has_float64), scalar) + _source(f"{name}.cl")
        context.kernels[name, scalar] = Kernel(context, source, name, DOUBLE=+double, **constants)
    return context.kernels[name, scalar]


def portable(context: OpenCLContext) -> PortableKernels:
    """Return a device's portable kernels."""
    if context.portable is None:
        is_card = context.info.is_accelerator
        each = _WORKERS_A_GPU_UNIT if is_card else _WORKERS_A_CORE
        context.portable = PortableKernels(
            _dialect(context.has_float64),
            functools.partial(_compile, context),
            workers=context.device.max_compute_units * each,
            lockstep=is_card,
            rank=0,  # The kernels here take any layout, so copies would gain nothing.
        )
    return context.portable


@functools.cache
def _dialect(has_float64: bool) -> Dialect:
    types = _TYPES | ({"float64": "double"} if has_float64 else {})
    return Dialect(
        spelling=Spelling(types=types, float_suffix=""),
        preamble=_FLOAT64 * has_float64 + _source("preamble.cl"),
        address_space="global",
        kernel="KERNEL $name($parameters, Fields f) { work(worker_number(), &f, $arguments); }",
    )


def _compile(context: OpenCLContext, source: str, name: str) -> Launch:
    kernel = Kernel(context, source, name)

    def launch(stream: OpenCLStream, workers: int, handles: Sequence[Any], fields: bytes) -> None:
        kernel.launch(stream, ceil_div(workers, GROUP_SIZE), [*handles, fields])

    return launch


def _source(file: str) -> str:
    # Included here: drivers mishandle paths with spaces, and their caches miss a header's changes.
    text = resources.files(__name__).joinpath(file).read_text()
    return re.sub(r'#include "(.+)"', lambda match: _source(match[1]), text)
