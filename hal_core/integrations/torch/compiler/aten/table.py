"""What a row of the table is."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

import hal_core as hal

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Row:
    """How one ATen operator is done.

    Attributes:
        function: Takes as many of the operator's arguments as it needs, in the schema's order.
            Parameters named `out_shape`, `out_dtype` and `device` get the result's instead, and
            `x_strides` the first argument's in torch. Its result is converted to the promised type.
            One of several results may be a function that gives it, called only if it is needed.
        when: Says, from examples of the arguments by their names, whether the row applies.
        operands: The type to which tensors are converted first: the result's, or their common one.
        is_view: The result shares the first argument's memory.
        results: How many of several results it gives, if not all.
    """

    function: Callable[..., Any]
    when: Callable[[dict[str, Any]], Any] | None = None
    operands: Literal["result", "common"] | None = None
    is_view: bool = False
    results: int | None = None

    @functools.cached_property
    def parameters(self) -> list[str]:
        """The function's positional parameters."""
        found = inspect.signature(self.function).parameters.values()
        return [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]


TABLE: dict[Any, Row] = {}


def row(names: str, **traits: Any) -> Callable[[_Function], _Function]:
    """Enter a function for operators such as "add.Tensor mm prims:iota"."""

    def enter(function: _Function) -> _Function:
        for operator in overloads(names):
            TABLE[operator] = Row(function, **traits)
        return function

    return enter


def overloads(names: str) -> list[Any]:
    """Return the operators of these names that this version of torch has."""
    found = []
    for name in names.split():
        space, _, rest = name.rpartition(":")
        packet, _, overload = rest.partition(".")
        known = getattr(getattr(torch.ops, space or "aten"), packet, None)
        found.append(getattr(known, overload or "default", None))
    return [operator for operator in found if operator is not None]


def is_floating(arguments: dict[str, Any]) -> bool:
    """Say whether an operator's first argument is of a floating-point type."""
    return bool(next(iter(arguments.values())).is_floating_point())


def cast(x: hal.Tensor, dtype: Any) -> hal.Tensor:
    """Return x in a type, with no copy if it has it."""
    return x if x.dtype == dtype else hal.astype(x, dtype)


def widened(x: hal.Tensor) -> hal.Tensor:
    """Return half precision as float32, so that work of several steps is rounded once."""
    return hal.astype(x, "float32") if x.dtype.itemsize == 2 and x.dtype.kind in "fV" else x


def with_axis(x: hal.Tensor) -> hal.Tensor:
    """Give a tensor without axes the one that torch lets operators name."""
    return x if x.ndim else x[None]


def along(x: hal.Tensor, axis: int, index: Any) -> tuple[Any, ...]:
    """Return the subscript that applies an index to one axis."""
    return (*[slice(None)] * (axis % x.ndim), index)
