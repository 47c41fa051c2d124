"""Users' kernels, from CUDA C++ or from a cubin."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from hal_core.contract import (
    ArgumentError,
    BackendError,
    Buffer,
    LaunchConfig,
    NativeKernel,
    NativeStream,
    UnsupportedError,
)
from hal_cuda import compiler
from hal_cuda.bindings import driver
from hal_cuda.bindings.driver import FunctionAttribute, LaunchAttribute, Status
from hal_cuda.modules import Function

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext
    from hal_cuda.streams import CudaStream

_ELF_MAGIC = b"\x7fELF"
_ELF_HEADER = struct.Struct("<18xH12xQQ6xHHHH2x")
_ELF_SECTION = struct.Struct("<4xI16xQ")
_ELF_MACHINE_CUDA = 190
_ELF_SECTION_WITHOUT_DATA = 8
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_COOPERATIVE = driver.launch_attributes({LaunchAttribute.COOPERATIVE: 1})


def load(context: CudaContext, code: object, name: str) -> CudaKernel:
    """Load the kernel `name` from source text, or from the bytes of a cubin."""
    symbol: str | None = name
    if isinstance(code, str):
        if "\0" in code + name or not name.strip():
            raise ArgumentError(f"{name!r} is no kernel's name, or its source holds a NUL.")
        image, symbol = compiler.compile_kernel(code, name, context.capability)
    elif isinstance(code, bytes | bytearray | memoryview) and _is_whole_cubin(bytes(code)):
        image = bytes(code)
    else:
        raise ArgumentError(
            f"The code is {code!r:.40}, but must be CUDA C++ (a str) or a whole cubin (bytes, from "
            "`nvcc -cubin`)."
        )
    try:
        return CudaKernel(Function(context, image, symbol or name), name)
    except BackendError as error:
        if error.code == Status.NOT_FOUND:
            advice = 'Declare it `extern "C" __global__`, or give its mangled name.'
            raise ArgumentError(f"The code has no kernel called {name!r}. {advice}") from None
        advice = "Build it with `nvcc -cubin -arch=sm_{}{}`.".format(*context.capability)
        raise ArgumentError(f"{context.info} cannot load the code: {error} {advice}") from None


class CudaKernel(NativeKernel):
    """A user's kernel. The driver knows the sizes of its parameters, but not their types."""

    def __init__(self, function: Function, name: str) -> None:
        self.name = name
        self.max_threads = function.attribute(FunctionAttribute.MAX_BLOCK_THREADS)
        self.resident_blocks = functools.lru_cache(64)(function.resident_blocks)
        self._function = function
        self._sizes = _parameter_sizes(function)

    def check(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        threads, blocks = math.prod(config.block), math.prod(config.grid)
        if threads > self.max_threads:
            raise ArgumentError(
                f"{self.name} takes at most {self.max_threads} threads in a block, not {threads}. "
                "Size the launch with `dev.launch_config(items, kernel=kernel)`."
            )
        shared, most = config.extra.get("shared_memory", 0), self._function.max_shared_bytes
        if not isinstance(shared, int) or not 0 <= shared <= most:
            raise ArgumentError(f"shared_memory is {shared!r}, but must be from 0 to {most} bytes.")
        if config.cooperative and blocks > self.resident_blocks(threads, shared):
            raise ArgumentError(
                f"A cooperative launch of {self.name} holds at most "
                f"{self.resident_blocks(threads, shared)} such blocks, not {blocks}. Size it with "
                "`dev.launch_config(items, kernel=kernel, cooperative=True)`."
            )
        self._encode(args)

    def launch(self, stream: NativeStream, config: LaunchConfig, args: Sequence[Any]) -> None:
        values = self._encode(args)
        launch = driver.LAUNCH_CONFIG.pack(
            *config.grid,
            *config.block,
            config.extra.get("shared_memory", 0),
            cast("CudaStream", stream).handle,
            ctypes.addressof(_COOPERATIVE),
            int(config.cooperative),
        )
        pointers = (ctypes.c_char_p * len(values))(*values)
        driver.call("cuLaunchKernelEx", launch, self._function.handle, pointers, None)

    def _encode(self, args: Sequence[Any]) -> list[bytes]:
        if len(args) != len(self._sizes):
            raise ArgumentError(f"{self.name} takes {len(self._sizes)} arguments, not {len(args)}.")
        values = []
        for place, (arg, size) in enumerate(zip(args, self._sizes, strict=True)):
            value = _as_bytes(arg, size)
            if value is None or len(value) != size:
                given = "a tensor" if isinstance(arg, Buffer) else repr(arg)
                raise ArgumentError(
                    f"Argument {place} of {self.name} is {given}, which does not fit its parameter "
                    f"of {size} bytes. Check the order of the arguments, and their types."
                )
            values.append(value)
        return values


def _as_bytes(arg: Any, size: int) -> bytes | None:
    """Python's numbers take their parameter's size; pointers and NumPy's scalars keep their own."""
    if isinstance(arg, Buffer):
        return (arg.address or 0).to_bytes(8, "little")
    if hasattr(arg, "tobytes"):
        return bytes(arg.tobytes())
    try:
        if isinstance(arg, int) and size <= 8:
            return arg.to_bytes(size, "little", signed=arg < 0)
        if isinstance(arg, float) and size in _FLOAT_FORMATS:
            return struct.pack(_FLOAT_FORMATS[size], arg)
    except OverflowError:
        pass
    return None


def _parameter_sizes(function: Function) -> list[int]:
    describe = getattr(driver.library(), "cuFuncGetParamInfo", None)
    if describe is None:
        raise UnsupportedError("Checking a kernel's arguments needs NVIDIA driver 550 or newer.")
    sizes: list[int] = []
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    while True:
        index = ctypes.c_size_t(len(sizes))
        status = describe(function.handle, index, ctypes.byref(offset), ctypes.byref(size))
        if status == Status.INVALID_VALUE:
            return sizes
        if status:
            raise driver.error("cuFuncGetParamInfo", status)
        sizes.append(size.value)


def _is_whole_cubin(image: bytes) -> bool:
    """The driver is not told an image's length, so it would read past the end of a cut one."""
    if not image.startswith(_ELF_MAGIC) or len(image) < _ELF_HEADER.size:
        return False
    machine, segments_at, sections_at, segment_size, segments, section_size, sections = (
        _ELF_HEADER.unpack_from(image)
    )
    end = max(segments_at + segments * segment_size, sections_at + sections * section_size)
    if machine != _ELF_MACHINE_CUDA or section_size < _ELF_SECTION.size or end > len(image):
        return False
    places = range(sections_at, sections_at + sections * section_size, section_size)
    return all(
        kind == _ELF_SECTION_WITHOUT_DATA or offset <= len(image)
        for kind, offset in (_ELF_SECTION.unpack_from(image, place) for place in places)
    )
