"""Users' kernels: `void kernel(int64_t begin, int64_t end, ...)`, called once for each worker."""

from __future__ import annotations

import ctypes
import numbers
import struct
from collections.abc import Sequence
from typing import Any

from hal_core.contract import (
    ArgumentError,
    Buffer,
    LaunchConfig,
    LaunchLimits,
    LaunchRequest,
    NativeKernel,
    ceil_div,
    pad_up,
)
from hal_cpu import libc, tuning
from hal_cpu.context import CpuContext
from hal_cpu.jit import cache
from hal_cpu.jit.forms import GENERIC
from hal_cpu.kernels.trampoline import Call, trampoline
from hal_cpu.programs import Program, kernel_step

_MOST_WORKERS = 2**31 - 1
_MOST_ITEMS = 2**63 - 1
_ITEMS_PER_LINE = 16
_ASSUMED_ITEM_BYTES = 16
_NEEDS_THE_GIL = ctypes.PYFUNCTYPE(None)._flags_ & ~ctypes.CFUNCTYPE(None)._flags_
_INTEGERS = {"bool": range(2)} | {
    f"{sign}{bits}": range(-(low << bits - 1), high << bits - 1)
    for bits in (8, 16, 32, 64)
    for sign, low, high in (("int", 1, 1), ("uint", 0, 2), ("bits", 1, 2))
}
_SIGNATURE = "void kernel(int64_t begin, int64_t end, ...)"


def limits(context: CpuContext) -> LaunchLimits:
    """A worker is one call, so there are no blocks."""
    return LaunchLimits(
        max_grid=(_MOST_WORKERS, 1, 1),
        max_block=(1, 1, 1),
        max_block_workers=1,
        alignment=context.alignment,
        max_cooperative_workers=context.threads,
        extra={"threads": context.threads, "l2_bytes": context.l2_bytes},
    )


def configure(context: CpuContext, request: LaunchRequest) -> LaunchConfig:
    """Give each thread a few runs of items, each small enough for its cache."""
    items, threads = request.items, context.threads
    if request.cooperative:
        each = ceil_div(items, threads)
    else:
        each = ceil_div(items, threads * tuning.TILES_PER_THREAD)
        each = min(each, context.l2_bytes // _ASSUMED_ITEM_BYTES)
        each = max(each, ceil_div(items, _MOST_WORKERS))
        if each > 4 * _ITEMS_PER_LINE:
            each = pad_up(each, _ITEMS_PER_LINE)
    return LaunchConfig(
        grid=(ceil_div(items, each), 1, 1),
        items_per_worker=each,
        cooperative=request.cooperative,
        extra={"items": items},
    )


def load(context: CpuContext, code: object, name: str) -> NativeKernel:
    """Load LLVM IR text, a ctypes function, or the function `name` of a ctypes library."""
    if isinstance(code, str):
        from hal_cpu.jit import user_code  # loads LLVM

        types = user_code.parameter_types(code, name)
        _check_signature(name, types)
        compiled = user_code.load(code, context.machine.form)
        return UserKernel(name, compiled.find(name), types[2:], compiled)
    function: Any = getattr(code, name, code) if isinstance(code, ctypes.CDLL) else code
    if not isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        raise ArgumentError(
            f"A CPU kernel is LLVM IR text, a ctypes function or a ctypes library that has "
            f"{name!r}, but this is {type(code).__name__}."
        )
    address = ctypes.cast(function, ctypes.c_void_p).value or 0
    if not libc.is_mapped(address, 1):
        raise ArgumentError(f"{name} points to {address:#x}, where this process has no code.")
    if function._flags_ & _NEEDS_THE_GIL:
        raise ArgumentError(f"{name} needs the GIL, which kernels run without. Use CFUNCTYPE.")
    if function.restype not in (None, ctypes.c_int):
        raise ArgumentError(f"{name} returns {function.restype}, but must be `{_SIGNATURE}`.")
    if function.argtypes is None:
        raise ArgumentError(f"Set the `argtypes` of {name}, so that its arguments can be checked.")
    types = [_ctypes_name(kind) for kind in function.argtypes]
    _check_signature(name, types)
    return UserKernel(name, address, types[2:], function)


def _ctypes_name(kind: Any) -> str:
    letter = getattr(kind, "_type_", None)
    if letter in ("P", "z") or (isinstance(kind, type) and issubclass(kind, ctypes._Pointer)):
        return "pointer"
    if isinstance(letter, str) and letter in "bhilqBHILQ":
        return f"{'u' * letter.isupper()}int{8 * ctypes.sizeof(kind)}"
    return {"f": "float32", "d": "float64", "?": "bool"}.get(str(letter), repr(kind))


def _check_signature(name: str, types: Sequence[str]) -> None:
    if len(types) < 2 or not set(types[:2]) <= {"int64", "uint64", "bits64"}:
        raise ArgumentError(f"{name} takes ({', '.join(types)}), but must be `{_SIGNATURE}`.")
    for kind in types:
        if kind not in _INTEGERS and kind not in ("pointer", "float32", "float64"):
            raise ArgumentError(
                f"{name} takes a {kind}, but a kernel may take only pointers, integers and floats."
            )


class UserKernel(NativeKernel):
    """A native function, and the types of its parameters after `begin` and `end`."""

    def __init__(self, name: str, address: int, types: Sequence[str], owner: object) -> None:
        self._name, self._address, self._types, self._owner = name, address, tuple(types), owner
        self._task = cache.kernel(GENERIC, trampoline, self._types)

    def check(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        self._words(args)
        self._items(config)

    def launch(self, stream: Any, config: LaunchConfig, args: Sequence[Any]) -> None:
        call = Call(self._address, min(config.items_per_worker, _MOST_ITEMS), self._items(config))
        if call.items_per_worker < 1:
            return
        step = kernel_step(self._task, (call, *self._words(args)), config.workers, (), [self])
        program = Program([step], cooperative=config.cooperative)
        try:
            program.launch(stream)
        finally:
            stream.keep(program)

    def _items(self, config: LaunchConfig) -> int:
        covered = min(config.workers * config.items_per_worker, _MOST_ITEMS)
        items = config.extra.get("items", covered)
        if not isinstance(items, numbers.Integral) or int(items) < 0:
            raise ArgumentError(f'The config\'s extra["items"] is {items!r}, but must be a count.')
        return min(int(items), covered)

    def _words(self, args: Sequence[Any]) -> list[int]:
        if len(args) != len(self._types):
            raise ArgumentError(
                f"{self._name} takes {len(self._types)} arguments after begin and end "
                f"({', '.join(self._types)}), but got {len(args)}."
            )
        words = []
        for position, (kind, value) in enumerate(zip(self._types, args, strict=True), 1):
            word = _as_word(kind, value)
            if word is None:
                given = "a tensor" if isinstance(value, Buffer) else repr(value)
                wanted = "a tensor" if kind == "pointer" else f"a number that fits {kind}"
                raise ArgumentError(
                    f"Argument {position} of {self._name} is {given}, but must be {wanted}."
                )
            words.append(word)
        return words


def _as_word(kind: str, value: Any) -> int | None:
    if kind == "pointer" or isinstance(value, Buffer):
        return (value.address or 0) if kind == "pointer" and isinstance(value, Buffer) else None
    number = value.item() if hasattr(value, "item") else value
    if kind in _INTEGERS:
        if not isinstance(number, int) or number not in _INTEGERS[kind]:
            return None
        return int(number - 2**64 if number > _MOST_ITEMS else number)
    try:
        return int(struct.unpack("q", struct.pack("d", number))[0])
    except (struct.error, OverflowError):
        return None
