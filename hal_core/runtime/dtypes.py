"""The element types of tensors."""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

import numpy as np

from hal_core.contract import ArgumentError

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
_NAMES = (
    "float16",
    "bfloat16",
    "float32",
    "float64",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "bool",
)
_known: dict[DType, DType] = {np.dtype(n): np.dtype(n) for n in _NAMES if n != "bfloat16"}


def as_dtype(value: Any) -> DType:
    """Return the supported type that `value` names, in the machine's byte order."""
    found = _look_up(value)
    if found is None:
        from hal_core.runtime.bfloat import bfloat16  # Also teaches NumPy the name.

        _known[bfloat16] = bfloat16
        found = _look_up(value)
    if found is None:
        raise ArgumentError(
            f"The type {value!r} is not supported. Use one of: {', '.join(_NAMES)}."
        )
    return found


def is_float(dtype: DType) -> bool:
    """Say whether a supported type is a floating-point one."""
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    """Say whether a supported type is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def _look_up(value: Any) -> DType | None:
    if value is not None:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            dtype = np.dtype(value)
            return _known.get(dtype if dtype.isnative else dtype.newbyteorder())
    return None
