"""The element types of tensors."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from hal_core.contract import ArgumentError

DType: TypeAlias = np.dtype[Any]

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
HALVES = (np.dtype(np.float16), bfloat16)
FLOATS = (*HALVES, FLOAT32, np.dtype(np.float64))
_INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
_KNOWN = {dtype: dtype for dtype in (*FLOATS, *_INTEGERS, np.dtype(np.bool_))}


def as_dtype(value: Any) -> DType:
    """Return the supported type that `value` names, in the machine's byte order."""
    try:
        dtype = None if value is None else np.dtype(value)
        found = (
            None if dtype is None else _KNOWN.get(dtype if dtype.isnative else dtype.newbyteorder())
        )
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None:
        names = ", ".join(known.name for known in _KNOWN)
        raise ArgumentError(f"The type {value!r} is not supported. Use one of: {names}.")
    return found
