"""Operands that may be numbers. A number travels with each run, so it is no part of a plan."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, Buffer, NumberSpec
from hal_core.contract._arrays import DType, is_float
from hal_core.contract._promotion import computed_in
from hal_core.contract._recovery import recovering
from hal_core.planning.dispatch import PLAN_ONLY
from hal_core.runtime.engine.ordering import AccessRecord
from hal_core.runtime.interop.importing import as_view
from hal_core.runtime.stream import stream_state
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.tensor import Tensor
from hal_core.runtime.tensors.view import View


def is_number(value: object) -> bool:
    """Say whether it is a real number of Python's or NumPy's."""
    if isinstance(value, numbers.Real | np.bool_):
        return True
    return isinstance(value, np.generic) and value.dtype.name == "bfloat16"


def category_of(number: object) -> int:
    """Return 0 for a bool, 1 for an integer and 2 for any other number."""
    return 0 if isinstance(number, bool | np.bool_) else 2 - isinstance(number, numbers.Integral)


def fits(number: Any, dtype: DType) -> bool:
    """Say whether a type that is no floating-point one holds a number's whole part."""
    low, high = _limits(dtype)
    return low - 1 < (int(number) if category_of(number) < 2 else float(number)) < high + 1


def number_operand(number: Any, dtype: DType, what: str) -> Tensor:
    """Return a number as an operand that is computed with tensors of this type."""
    if not is_number(number):
        raise ArgumentError(f"{what} is {number!r}, but must be a number.")
    layout = number_layout(dtype)
    try:
        if not (is_float(dtype) or dtype.kind == "b" or fits(number, dtype)):
            raise OverflowError
        if is_float(dtype) and abs(float(number)) > 3e38:
            with np.errstate(over="ignore"):
                value = layout.spec.dtype.type(number)
        else:
            value = layout.spec.dtype.type(number)
    except OverflowError:
        shown = "a number that is" if isinstance(number, int) and number >> 256 else f"{number},"
        raise ArgumentError(f"{what} is {shown} outside the range of {dtype}.") from None
    return Tensor(View(layout, Buffer(handle=value), AccessRecord(), readonly=True))


def as_tensor(operand: Any, what: str, stream: Any) -> Tensor:
    """Return a tensor, or another library's array as one, for one operation on `stream`."""
    return operand if type(operand) is Tensor else _imported(operand, what, stream)


def as_tensors(operands: Any, name: str, stream: Any) -> Sequence[Tensor]:
    """Do the same for a list of one or more."""
    if not isinstance(operands, list | tuple) or not operands:
        raise ArgumentError(f"{name}: the tensors must be a list or a tuple of at least one.")
    return [as_tensor(x, f"{name}: tensor {place}", stream) for place, x in enumerate(operands)]


@recovering
def _imported(operand: Any, what: str, stream: Any) -> Tensor:
    return Tensor(as_view(operand, what, None if stream is PLAN_ONLY else stream_state(stream)))


@functools.cache
def number_layout(dtype: DType) -> Layout:
    """Return the layout of a number that is computed with tensors of this type."""
    no_device: Any = None
    return Layout(no_device, NumberSpec(dtype=computed_in(dtype)))


@functools.cache
def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
