"""Users' kernels, from a cnfatbin."""

from __future__ import annotations

import ctypes
import functools
import os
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
)
from hal_mlu.bindings.cndrv import Attribute, JobClass, cndrv
from hal_mlu.bindings.library import POINTER
from hal_mlu.bindings.status import Status
from hal_mlu.launch import Topology

if TYPE_CHECKING:
    from hal_mlu.context import MluContext
    from hal_mlu.streams import MluStream

# The driver cannot say how many parameters a kernel has. Null pointers after the given ones make
# a missing argument a failure, instead of whatever lies next in memory.
_SPARE_PARAMETERS = 64
_SLOT_BYTES = 16
_BAD_CODE = frozenset(
    {
        Status.FILE_NOT_FOUND,
        Status.INVALID_FATBIN,
        Status.INVALID_KERNEL,
        Status.UNSUPPORTED_TOOLCHAIN,
        Status.NO_KERNEL,
        Status.BAD_IMAGE,
        Status.WRONG_ARCHITECTURE,
    }
)


class MluKernel(NativeKernel):
    """One kernel of a module that stays loaded for as long as this lives."""

    def __init__(self, context: MluContext, code: object, name: str) -> None:
        self.name = name
        self._context = context
        self._module: int | None = None
        context.release_discarded()
        try:
            self._module = self._load(code)
            self._handle = cndrv.fetch_last(
                "cnModuleGetKernel", POINTER, self._module, name.encode(errors="replace")
            )
        except BackendError as error:
            if error.code == Status.NOT_FOUND:
                advice = 'Declare it `extern "C" __mlu_global__`, or give its mangled name.'
                raise ArgumentError(f"The code has no kernel called {name!r}. {advice}") from None
            if error.code not in _BAD_CODE:
                raise
            advice = (
                f"It needs a cnfatbin built for ISA {context.optional_attribute(Attribute.ISA)}."
            )
            raise ArgumentError(f"{context.info} cannot load the code: {error} {advice}") from None

    def check(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        topology = Topology.read(self._context)
        job_class, legal = _job_class(config), topology.legal_classes()
        if not isinstance(job_class, int) or job_class not in legal:
            allowed = ", ".join(f"{one.value} ({one.name})" for one in legal)
            raise ArgumentError(
                f"{self.name}: job_class is {job_class!r}, but {self._context.info} now allows "
                f"{allowed}. Size the launch with `dev.launch_config(items)`."
            )
        cores = topology.cores(job_class)
        if config.grid[0] % cores:
            raise ArgumentError(
                f"{self.name}: the grid's x is {config.grid[0]}, but must be a multiple of the "
                f"{cores} cores of a {JobClass(job_class).name} job."
            )
        if config.cooperative and config.workers != cores:
            raise ArgumentError(
                f"{self.name}: only the tasks of one job run together, so a cooperative "
                f"{JobClass(job_class).name} launch has {cores}, not {config.workers}."
            )
        self._encode(args)

    def launch(self, stream: NativeStream, config: LaunchConfig, args: Sequence[Any]) -> None:
        values = self._encode(args)
        pointers = (ctypes.c_char_p * (len(values) + _SPARE_PARAMETERS))(*values)
        queue = cast("MluStream", stream)
        size = (*config.grid, _job_class(config))
        queue.submit(cndrv, "cnInvokeKernel", self._handle, *size, 0, queue.handle, pointers, None)

    def __del__(self) -> None:
        if self._module is not None:
            self._context.discard(functools.partial(cndrv.call, "cnModuleUnload"), self._module)

    def _load(self, code: object) -> int:
        if isinstance(code, bytes | bytearray | memoryview) and len(code):
            self._image = bytes(code)  # The driver may read it later, at the first launch.
            return cndrv.fetch_last("cnModuleLoadFatBinary", POINTER, self._image)
        if isinstance(code, str | os.PathLike) and os.path.isfile(code):
            return cndrv.fetch_last("cnModuleLoad", POINTER, os.fsencode(os.path.abspath(code)))
        raise ArgumentError(
            f"The code is {code!r:.60}, but must be the path of a cnfatbin file, or its bytes. "
            "BANG C has to be compiled with `cncc` first."
        )

    def _encode(self, args: Sequence[Any]) -> list[bytes]:
        values = []
        for place, arg in enumerate(args):
            try:
                values.append(_as_bytes(arg).ljust(_SLOT_BYTES, b"\0"))
            except OverflowError:
                kind = "a float32" if isinstance(arg, float) else "64 bits"
                raise ArgumentError(
                    f"Argument {place} of {self.name} is {arg!r}, which does not fit {kind}."
                ) from None
        return values


def _job_class(config: LaunchConfig) -> Any:
    return config.extra.get("job_class", JobClass.BLOCK)


def _as_bytes(arg: Any) -> bytes:
    """The driver takes as many bytes as the parameter has, so an int suits any width that fits."""
    if isinstance(arg, Buffer):
        arg = arg.address or 0
    if hasattr(arg, "dtype") and arg.dtype.kind not in "iu":
        return bytes(arg.tobytes())
    if isinstance(arg, float):
        return struct.pack("<f", arg)
    return int(arg).to_bytes(8, "little", signed=bool(arg < 0))
