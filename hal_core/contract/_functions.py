"""Each scalar function: what it takes, and its meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hal_core.contract._arrays import Array, DType, is_float, np
from hal_core.contract.operations._epilogue import Activation, activate


class Function(NamedTuple):
    """Its operands have one type, whose kind is in `kinds`: f(loat), i(nteger) or b(ool)."""

    arity: int
    kinds: str
    is_test: bool
    """It gives bool, not its operands' type."""
    meaning: Callable[..., Any]


def kind_of(dtype: DType) -> str:
    """Return a type's letter in `Function.kinds`."""
    return "f" if is_float(dtype) else "b" if dtype.kind == "b" else "i"


def cast(x: Array, dtype: DType) -> Array:
    """Convert. A float saturates on its way to an integer, and NaN becomes 0."""
    if not is_float(x.dtype) or kind_of(dtype) != "i":
        return x.astype(dtype)
    x, limits = np.nan_to_num(x.astype(np.float64)), np.iinfo(dtype)
    too_high = x >= float(limits.max + 1)
    inside = np.where(too_high, 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(too_high, dtype.type(limits.max), inside)


def _power(a: Array, b: Array) -> Any:
    if kind_of(a.dtype) == "f":
        return np.power(a, b)
    whole = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (abs(a) != 1), 0, whole)


def _quotient(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _by_element(function: Callable[[float], float], x: Array) -> Any:
    return np.vectorize(function, otypes=[np.float64])(x)


def _numpy(name: str, *operands: Array) -> Any:
    return getattr(np, name)(*operands)


_OWN: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": partial(_by_element, math.erf),
    "erfc": partial(_by_element, math.erfc),
    "pow": _power,
    "quotient": _quotient,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "shift_left": partial(_numpy, "left_shift"),
    "shift_right": partial(_numpy, "right_shift"),
    **{str(name): partial(activate, activation=name) for name in Activation},
}
_ROWS = (
    (1, "f", False, "sqrt rsqrt reciprocal exp expm1 log log1p log2 log10 erf erfc sin cos tan"),
    (1, "f", False, f"asin acos atan sinh cosh asinh acosh atanh {' '.join(Activation)}"),
    (1, "fi", False, "abs negative positive sign square floor ceil round trunc"),
    (1, "fib", True, "isnan isinf isfinite signbit logical_not"),
    (1, "ib", False, "bitwise_invert"),
    (2, "f", False, "divide atan2 hypot logaddexp copysign"),
    (2, "fi", False, "subtract floor_divide remainder fmod pow"),
    (2, "fib", False, "add multiply maximum minimum"),
    (2, "fib", True, "equal not_equal less less_equal greater greater_equal"),
    (2, "fib", True, "logical_and logical_or logical_xor"),
    (2, "ib", False, "bitwise_and bitwise_or bitwise_xor"),
    (2, "i", False, "bitwise_left_shift bitwise_right_shift quotient shift_left shift_right"),
    (3, "fib", False, "where clip"),
)
FUNCTIONS = {
    name: Function(arity, kinds, is_test, _OWN.get(name) or partial(_numpy, name))
    for arity, kinds, is_test, names in _ROWS
    for name in names.split()
}
