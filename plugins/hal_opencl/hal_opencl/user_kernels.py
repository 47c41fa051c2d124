"""Users' kernels in OpenCL C, and the checking of their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from hal_core.contract import ArgumentError, Buffer, LaunchConfig, NativeKernel, NativeStream
from hal_opencl.context import OpenCLContext
from hal_opencl.errors import translated
from hal_opencl.launcher import Launcher
from hal_opencl.streams import OpenCLStream

_SCALARS: dict[str, Any] = {
    "char": np.int8,
    "uchar": np.uint8,
    "short": np.int16,
    "ushort": np.uint16,
    "int": np.int32,
    "uint": np.uint32,
    "long": np.int64,
    "ulong": np.uint64,
    "half": np.float16,
    "float": np.float32,
    "double": np.float64,
}


@dataclass(frozen=True)
class _Parameter:
    name: str
    type_name: str
    space: int


class UserKernel(NativeKernel):
    """A kernel whose declared parameters decide how its arguments are passed."""

    @translated
    def __init__(self, context: OpenCLContext, code: object, name: str) -> None:
        self._context, self._name = context, name
        kernel = _compile(context, code, name)
        self._launcher = Launcher(context, kernel)
        self._parameters = [_parameter(kernel, index) for index in range(kernel.num_args)]
        ask, about, device = kernel.get_work_group_info, cl.kernel_work_group_info, context.device
        self.most_workers: int = ask(about.WORK_GROUP_SIZE, device)
        x, y, z = ask(about.COMPILE_WORK_GROUP_SIZE, device)
        self.required_block = (x, y, z) if x else None
        self._spare_local_bytes = device.local_mem_size - ask(about.LOCAL_MEM_SIZE, device)

    def check(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        block = tuple(config.block)
        if self.required_block not in (None, block):
            raise ArgumentError(
                f"{self._name}: the block is {block}, but it requires {self.required_block}."
            )
        if math.prod(block) > self.most_workers:
            raise ArgumentError(
                f"{self._name}: the block is {block}, but it allows {self.most_workers} workers."
            )
        if config.cooperative and math.prod(config.grid) > 1:
            raise ArgumentError(
                f"{self._name}: the grid is {config.grid}, but a cooperative launch has one block "
                "under OpenCL."
            )
        local_bytes = sum(v.size for v in self._values(args) if isinstance(v, cl.LocalMemory))
        if local_bytes > self._spare_local_bytes:
            raise ArgumentError(
                f"{self._name} would need {local_bytes - self._spare_local_bytes} bytes more "
                f"local memory than {self._context.info} has. Use smaller local arrays."
            )

    @translated
    def launch(self, stream: NativeStream, config: LaunchConfig, args: Sequence[Any]) -> None:
        assert isinstance(stream, OpenCLStream)
        values = [_pointer(v) if isinstance(v, Buffer) else v for v in self._values(args)]
        self._launcher(stream, tuple(config.grid), tuple(config.block), values)

    def _values(self, args: Sequence[Any]) -> list[Any]:
        if len(args) != len(self._parameters):
            declared = ", ".join(f"{p.type_name} {p.name}" for p in self._parameters)
            raise ArgumentError(
                f"{self._name}({declared}) takes {len(self._parameters)} arguments, "
                f"but was given {len(args)}."
            )
        return [self._value(*pair) for pair in zip(self._parameters, args, strict=True)]

    def _value(self, parameter: _Parameter, argument: Any) -> Any:
        def refuse(wanted: str) -> ArgumentError:
            given = "a tensor" if isinstance(argument, Buffer) else repr(argument)
            return ArgumentError(
                f"{self._name}: {parameter.type_name} {parameter.name} is {given}, "
                f"but must be {wanted}."
            )

        spaces = cl.kernel_arg_address_qualifier
        is_whole = isinstance(argument, int | np.integer | np.bool_)
        if parameter.space == spaces.LOCAL:
            if not is_whole or not 0 < argument < 2**31:
                raise refuse("the size of that local array in bytes")
            return cl.LocalMemory(int(argument))
        if parameter.space != spaces.PRIVATE:
            if not isinstance(argument, Buffer):
                raise refuse("a tensor")
            if argument.offset % self._context.view_alignment:
                raise refuse(
                    f"one that starts at a multiple of {self._context.view_alignment} bytes, not "
                    f"at {argument.offset}. Pass the whole tensor and an index, or a hal.copy"
                )
            return argument
        if isinstance(argument, Buffer):
            raise refuse("a number")
        scalar = _SCALARS.get(parameter.type_name)
        if scalar is None:
            if not isinstance(argument, np.generic):
                raise refuse("a NumPy scalar of that type's size, such as numpy.int32(1)")
            return argument.tobytes()
        if issubclass(scalar, np.integer):
            bounds = np.iinfo(scalar)
            if not is_whole or not bounds.min <= int(argument) <= bounds.max:
                raise refuse(f"a whole number from {bounds.min} to {bounds.max}")
            return scalar(int(argument)).tobytes()
        try:
            with np.errstate(over="raise"):
                return scalar(argument).tobytes()
        except ArithmeticError:
            raise refuse("within that type's range") from None


def _compile(context: OpenCLContext, code: object, name: str) -> cl.Kernel:
    if not isinstance(code, str) or not code.strip():
        given = "empty" if isinstance(code, str) else f"of type {type(code).__name__}"
        raise ArgumentError(f"The code is {given}, but {context.info} takes OpenCL C as a str.")
    try:
        program = context.build(code, ["-cl-kernel-arg-info"])
    except cl.Error as error:
        if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
            raise
        raise ArgumentError(f"The code of {name!r} does not compile: {error}") from None
    names = [
        each for each in str(program.get_info(cl.program_info.KERNEL_NAMES)).split(";") if each
    ]
    if name not in names:
        raise ArgumentError(
            f"The code has no kernel called {name!r}. It has: {', '.join(names) or 'none'}."
        )
    return cl.Kernel(program, name)


def _parameter(kernel: cl.Kernel, index: int) -> _Parameter:
    about = cl.kernel_arg_info
    name, type_name, space = (
        kernel.get_arg_info(index, query)
        for query in (about.NAME, about.TYPE_NAME, about.ADDRESS_QUALIFIER)
    )
    if str(type_name).startswith(("image", "sampler_t", "queue_t")) and str(type_name)[-2:] == "_t":
        raise ArgumentError(
            f"{kernel.function_name}: {name} is of type {type_name}, but only pointers and "
            "numbers can be passed."
        )
    assert isinstance(space, int)
    return _Parameter(str(name), str(type_name).replace("unsigned ", "u"), space)


def _pointer(buffer: Buffer) -> Any:
    memory = buffer.handle
    if buffer.offset == 0:
        return memory
    return memory.get_sub_region(buffer.offset, memory.size - buffer.offset)
