"""What one kernel is to do for a problem, in any dialect."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from hal_core.contract._arrays import DType, as_dtype, is_float
from hal_core.contract._promotion import computed_in
from hal_core.contract._rounding import pad_up
from hal_core.contract.expression import Expression
from hal_core.contract.problem import Problem
from hal_core.contract.specs import TensorSpec

Fields: TypeAlias = Mapping[str, int | Sequence[int]]

_AXES_AT_A_TIME = 4  # A kernel has room for a multiple of this, so few shapes need another.


class Operand(NamedTuple):
    """A kernel's view of one of its problem's buffers."""

    buffer: int
    spec: TensorSpec | None
    start: int = 0
    """The element, counted from the buffer, that the kernel knows as the first."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A kernel with its arguments.

    Attributes:
        kernel: Its file in `kernels/`.
        scalar: The type that it computes in, from `scalar_type`.
        operands: By the kernel's names. An expression's inputs come first.
        rows: How many pieces of work there are, each for one worker.
        fields: Its other arguments, which it reads as `f->name`.
        expression: What stands for `$expression`.
        terms: The length of a row, if several workers may share one.
        terms_adjoin: The terms are neighbours in memory, and may be taken in any order.
        writes_terms: It has a result for each term, not one for each row.
    """

    kernel: str
    scalar: str
    operands: Mapping[str, Operand]
    rows: int
    fields: Fields = field(default_factory=dict)
    expression: Expression | None = None
    terms: int = 0
    terms_adjoin: bool = False
    writes_terms: bool = False


def operands_of(problem: Problem) -> dict[str, Operand]:
    """Return a problem's operands by its own names."""
    return {name: Operand(n, getattr(problem, name)) for n, name in enumerate(problem.roles)}


def scalar_type(dtype: DType | str) -> str:
    """Return the one of float32, float64, int64 and uint64 that holds every value of a type."""
    dtype = as_dtype(dtype)
    if is_float(dtype):
        return computed_in(dtype).name
    return "uint64" if dtype.name == "uint64" else "int64"


def as_bits(spec: TensorSpec) -> TensorSpec:
    """Return the view as integers, which move every bit of a NaN and need no float64."""
    return replace(spec, dtype=as_dtype(f"int{8 * spec.dtype.itemsize}"))


def walk(
    specs: Sequence[TensorSpec], axes: slice = slice(None), least: int = 1
) -> dict[str, list[int]]:
    """Return the fields by which `locate` walks some axes of operands, with room for `least`."""
    sizes = specs[0].shape[axes]
    spare = pad_up(max(len(sizes), least), _AXES_AT_A_TIME) - len(sizes)
    return {
        "sizes": [*sizes, *[1] * spare],
        "strides": [stride for spec in specs for stride in (*spec.strides[axes], *[0] * spare)],
    }


def number_bits(number: Any) -> int:
    """Return the field that stands for a NumPy scalar: an integer's value, or a float's bits."""
    is_signed = number.dtype.kind != "u" or number.itemsize == 8
    return int.from_bytes(number.tobytes(), sys.byteorder, signed=is_signed)
