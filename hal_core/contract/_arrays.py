"""Element types and the arithmetic of references, for modules that must import without NumPy."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any, TypeAlias

from hal_core.contract._lazy import LazyModule
from hal_core.contract.errors import ArgumentError

if TYPE_CHECKING:
    import numpy

    np = numpy
    Array: TypeAlias = numpy.typing.NDArray[Any]
    DType: TypeAlias = numpy.dtype[Any]
else:
    np, Array, DType = LazyModule("numpy"), Any, Any  # Every plugin imports problems.

FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")
OTHER_TYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))

TOLERANCE = {"float64": 1e-11, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
"""The greatest `relative_error` of one operation whose output has this type."""
REDUCED_PRECISION_TOLERANCE = 5e-3
"""The same for an entry that rounds float32 operands."""


def as_dtype(value: Any) -> DType:
    """Return the supported type that `value` names, in the machine's byte order."""
    found = _known().get(value) if isinstance(value, np.dtype) else None
    found = _look_up(value) if found is None else found
    if found is None:
        from hal_core.contract._bfloat import bfloat16  # Also teaches NumPy the name.

        _known()[bfloat16] = bfloat16
        found = _look_up(value)
    if found is None:
        names = ", ".join(FLOAT_TYPES + OTHER_TYPES)
        raise ArgumentError(f"The type {value!r} is not supported. Use one of: {names}.")
    return found


def is_float(dtype: DType) -> bool:
    """Say whether a supported type is a floating-point one."""
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    """Say whether a supported type is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def wide(array: Any) -> Array:
    """Return the values as float64."""
    return np.asarray(array).astype(np.float64, copy=False)


def relative_error(result: Array, expected: Array) -> float:
    """Return the greatest difference over the greatest expected magnitude.

    It is infinite if the shapes differ, or if NaN or an infinity is not where it is expected.
    """
    result, expected = wide(result), wide(expected)
    if result.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return math.inf
        result, expected = result[finite], expected[finite]
    difference = float(np.abs(result - expected).max(initial=0))
    if math.isnan(difference):
        return math.inf
    return difference / (float(np.abs(expected).max(initial=0)) or 1.0)


@functools.cache
def _known() -> dict[DType, DType]:
    return {np.dtype(n): np.dtype(n) for n in FLOAT_TYPES + OTHER_TYPES if n != "bfloat16"}


def _look_up(value: Any) -> DType | None:
    if value is not None:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            dtype = np.dtype(value)
            return _known().get(dtype if dtype.isnative else dtype.newbyteorder())
    return None
