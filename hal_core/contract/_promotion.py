"""The type of a result: by the array API standard, and by PyTorch where that is silent."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from hal_core.contract._arrays import DType, as_dtype, is_float, is_half, np
from hal_core.contract.errors import ArgumentError


def category(dtype: DType) -> int:
    """Return 0 for bool, 1 for an integer type and 2 for a floating-point one."""
    return 2 if is_float(dtype) else int(dtype.kind != "b")


def computed_in(dtype: DType) -> DType:
    """Return the type in which values of this type are computed."""
    return as_dtype("float32") if is_half(dtype) else dtype


def promote(dtypes: Iterable[DType], numbers: Iterable[int] = ()) -> DType:
    """Return the common type of tensors, and of numbers, which count by their categories alone."""
    common = functools.reduce(_pair, dtypes, as_dtype("bool"))
    highest = max(numbers, default=0)
    return as_dtype(("int64", "float32")[highest - 1]) if highest > category(common) else common


def _pair(a: DType, b: DType) -> DType:
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    if is_float(a):
        return as_dtype(f"float{8 * max(a.itemsize, b.itemsize, 4)}")
    common = np.promote_types(a, b)
    if is_float(common):
        raise ArgumentError(f"No type holds both {a} and {b}. Convert one with `astype`.")
    return common
