"""Users' flags, integers, shapes and arrays, checked."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Sequence
from typing import Any

from hal_core.contract._arrays import Array, DType, as_dtype, np
from hal_core.contract.errors import ArgumentError, OutOfMemoryError

MOST_AXES = 32
MOST_BYTES = 1 << 62
_TEXT_AND_BYTES = (str, bytes, bytearray, memoryview)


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


def is_sequence(value: object) -> bool:
    """Say whether it lists items. Text and bytes do not, though b"1" would pass for [49]."""
    listed = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return listed and not isinstance(value, _TEXT_AND_BYTES)


def as_integers(value: Any, what: str) -> tuple[int, ...]:
    """Return one integer, or a sequence of them, as a tuple."""
    listed = is_sequence(value) and getattr(value, "ndim", 1) == 1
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


def refuse_masked(value: object, what: str) -> None:
    """Raise if it is a masked array, or lists one: its hidden values would be used."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)  # Slow to import.
    if masked is None:
        return
    if isinstance(value, masked):
        raise ArgumentError(
            f"{what} is or holds a masked array, but tensors have no masks. Pass "
            "`array.filled(value)`, or `array.data` to ignore the mask."
        )
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))  # Spares a long row of numbers the calls below.
        if any(issubclass(kind, (masked, list, tuple)) for kind in kinds):
            for item in value:
                refuse_masked(item, what)


def read_array(source: Any, what: str) -> Array:
    """Return what NumPy can read as a plain array, with no copy if it is one."""
    try:
        if isinstance(source, list | tuple | range):
            require_host_room(_least_bytes(source))
        array = np.asanyarray(source)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"{what} cannot be read as numbers: {error}") from error
    except MemoryError as error:
        raise OutOfMemoryError(f"{what} must be copied, but the host has no room.") from error
    if array is not source:
        refuse_masked(source, what)
    refuse_masked(array, what)
    return np.asarray(array)


def native_copy(array: Array, what: str) -> Array:
    """Return an aligned copy in the machine's byte order. What is broadcast is copied once."""
    refuse_masked(array, what)
    once = np.asarray(array)[..., *(slice(None if stride else 1) for stride in array.strides)]
    try:
        require_host_room(once.nbytes)
        return np.broadcast_to(np.array(once, as_dtype(array.dtype)), array.shape)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{what} is not aligned or not in the machine's byte order, and the host has no room "
            f"for a copy of shape {once.shape}."
        ) from error


def require_host_room(nbytes: int) -> None:
    """Raise MemoryError for more than the host has: it may promise that, and kill us later."""
    if hasattr(os, "sysconf") and nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(f"{nbytes} bytes are more than the host has")


def _least_bytes(nested: Any) -> int:
    """Return the size of nested sequences as an array, going by their first items."""
    count = 1
    for _ in range(MOST_AXES):
        if isinstance(nested, list | tuple | range) and nested:
            count, nested = count * len(nested), nested[0]
    return count * (nested.nbytes if isinstance(nested, np.ndarray) else 1)
