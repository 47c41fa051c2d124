"""Users' flags, integers and shapes, checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from hal_core.contract._arrays import DType, np
from hal_core.contract.errors import ArgumentError

MOST_AXES = 32
MOST_BYTES = 1 << 62


def check_size(shape: tuple[int, ...], dtype: DType) -> None:
    """Raise if no memory could hold a tensor of this shape."""
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MOST_BYTES:
        raise ArgumentError(f"The shape {shape} has more elements than any memory can address.")


def as_flag(value: object, what: str) -> bool:
    """Return a true bool, or raise: the text "false" would otherwise count as true."""
    if isinstance(value, bool | np.bool_) or (type(value) is int and value in (0, 1)):
        return bool(value)
    raise ArgumentError(f"{what} is {value!r}, but must be True or False.")


def as_integer(value: Any, what: str) -> int:
    """Return a true integer, or raise."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise ArgumentError(f"{what} is {value!r}, but must be an integer.")


def as_integers(value: Any, what: str) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple."""
    listed = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    try:
        return tuple(as_integer(item, what) for item in (value if listed else (value,)))
    except ArgumentError:
        raise ArgumentError(
            f"{what} is {value!r}, but must be an integer or a sequence of integers."
        ) from None


def as_shape(value: Any, what: str = "The shape") -> tuple[int, ...]:
    """Return a valid shape, or raise."""
    shape = as_integers(value, what)
    if len(shape) > MOST_AXES or any(not 0 <= size < MOST_BYTES for size in shape):
        raise ArgumentError(
            f"{what} is {shape}, but must have at most {MOST_AXES} sizes, each from 0 to 2**62."
        )
    return shape
