"""The task that calls a user's kernel with its own C signature."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from hal_cpu.jit.builder import Module, Word
from hal_cpu.jit.values import F32, F64, I32, Value


class Call(NamedTuple):
    """One word for each of the user's arguments follows. A float is the bits of a float64."""

    function: Word = 0
    items_per_worker: Word = 1
    items: Word = 0


def trampoline(module: Module, parameters: tuple[str, ...]) -> None:
    """Emit the task for a kernel with these types after `begin` and `end`."""
    with module.function("main", 4) as code:
        call, worker = code.read(Call, code.arguments[0]), code.arguments[2]
        words = code.pointer(code.arguments[0]) + len(call)
        # Clamped before it is multiplied, so that no configuration can overflow.
        has_items = worker <= call.items // call.items_per_worker
        begin = has_items.select(worker * call.items_per_worker, call.items)
        end = begin + call.items_per_worker.at_most(call.items - begin)
        arguments = [_passed_as(words[index], kind) for index, kind in enumerate(parameters)]
        code.call(call.function, begin, end, *arguments, result=ir.VoidType())


def _passed_as(word: Value, kind: str) -> Value:
    if kind.startswith("float"):
        return word.cast("bitcast", F64).cast("fptrunc", F32 if kind == "float32" else F64)
    return word if kind == "pointer" or kind.endswith("64") else word.cast("trunc", I32)
