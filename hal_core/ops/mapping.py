"""Running a scalar function on tensors and numbers, and the public functions made of that."""

from __future__ import annotations

import functools
import math
import textwrap
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from hal_core.contract._arrays import DType, as_dtype, is_half
from hal_core.contract._functions import FUNCTIONS
from hal_core.contract._promotion import promote
from hal_core.contract.operations.map import function_operation, map_operation, operand_type
from hal_core.ops.operands import as_tensor, category_of, fits, is_number, number_operand
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_DOCSTRING = """Return {summary}, element by element.

Args:
{operands}
    out: Where to write the result. It may be exactly an input.
    stream: Where the work is queued; by default the device's current stream.

Returns:
    `out`, or a new tensor of {result}.

Raises:
    ArgumentError: Shapes or devices disagree, a type is wrong, or a number is outside its range.
    UnsupportedError: No entry of the device can do it.
"""
_DATA = {
    "f": "Data of any type; integers and bools become float32",
    "fi": "Floating-point or integer data",
    "fib": "Data of any type",
    "ib": "Integer or bool data",
    "i": "Integer data",
}


class Unary(Protocol):
    def __call__(
        self, x: Operand, *, out: Operand | None = None, stream: Stream | None = None
    ) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self, a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
    ) -> Tensor: ...


@functools.cache
def _operator(function: str) -> Operator:
    return Operator(function_operation(function))


@functools.cache
def mapper(count: int, name: str) -> Operator:
    """Return the operator that takes this many inputs, a function of values and a type."""
    return Operator(replace(map_operation(count), name=name), "function", "dtype")


def run_function(function: str, operands: tuple[Any, ...], out: Any, stream: Any) -> Tensor:
    """Run a function of the table."""
    operator = _operator(function)
    for operand in operands:
        if type(operand) is not Tensor:
            operands = _typed(function, operator.operation.inputs, operands, stream)
            break
    return operator.run(operands, (), out, stream)


def _typed(function: str, names: Any, operands: tuple[Any, ...], stream: Any) -> tuple[Tensor, ...]:
    """Import the arrays, and give each number the type that it is computed in."""
    first = int(function == "where")
    numbers = {n: x for n, x in enumerate(operands) if n >= first and is_number(x)}
    if len(numbers) == len(operands):  # Nothing names a device, so the first stands on the CPU.
        operands = (np.asarray(numbers.pop(0)), *operands[1:])
    tensors = {
        n: as_tensor(x, f"{function}: {names[n]}", stream)
        for n, x in enumerate(operands)
        if n not in numbers
    }
    types = tuple(x.dtype for n, x in tensors.items() if n >= first)
    dtype = _number_type(function, types, max(map(category_of, numbers.values()), default=0))
    for n, number in numbers.items():
        value, own = _comparable(number, dtype) if FUNCTIONS[function].is_test else (number, dtype)
        tensors[n] = number_operand(value, own, f"{function}: {names[n]}")
    return tuple(tensors[n] for n in range(len(operands)))


def _comparable(number: Any, dtype: DType) -> tuple[Any, DType]:
    """Return what stands for a number in a comparison with this type, and its own type."""
    if dtype.kind in "iu" and not fits(number, dtype):
        return (math.inf if number > 0 else -math.inf), as_dtype("float32")
    # Rounded as the data was, so that 0.1 equals 0.1.
    if is_half(dtype) and (category_of(number) == 2 or abs(int(number)) < 2**128):
        with np.errstate(over="ignore"):
            return dtype.type(float(number)), dtype
    return number, dtype


@functools.cache
def _number_type(function: str, types: tuple[Any, ...], category: int) -> Any:
    return operand_type(function, promote(types, [category]))


def unary(name: str, summary: str) -> Unary:
    """Make the public function of one operand."""

    def function(x: Operand, *, out: Operand | None = None, stream: Stream | None = None) -> Tensor:
        return run_function(name, (x,), out, stream)

    return _described(function, name, summary, "x: {}, with any strides.")


def binary(name: str, summary: str) -> Binary:
    """Make the public function of two."""

    def function(
        a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
    ) -> Tensor:
        return run_function(name, (a, b), out, stream)

    operands = "a: {}, or a number.\nb: The same. Shapes broadcast, and types are promoted."
    return _described(function, name, summary, operands)


def _described(function: Any, name: str, summary: str, operands: str) -> Any:
    known = FUNCTIONS[name]
    function.__name__ = function.__qualname__ = name
    function.__module__ = f"{__package__}.functions"
    function.__doc__ = _DOCSTRING.format(
        summary=summary,
        operands=textwrap.indent(operands.format(_DATA[known.kinds]), "    "),
        result="bools" if known.is_test else "the operands' common type",
    )
    return function


def same(value: Any) -> Any:
    """The map that only converts."""
    return value
