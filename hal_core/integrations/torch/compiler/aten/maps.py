"""Elementwise operators."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import hal_core as hal
from hal_core import Tensor
from hal_core.integrations.torch.compiler.aten.table import cast, is_floating, row, widened

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 hypot log log10 log1p log2 "
    "logaddexp maximum minimum reciprocal rsqrt sin sinh sqrt tan tanh"
)
_FUNCTIONS = {
    **{name: getattr(hal, name) for name in _SAME_NAME.split()},
    "neg": hal.negative,
    "div.Tensor div.Scalar true_divide.Tensor": hal.divide,
    "floor_divide floor_divide.Scalar": hal.floor_divide,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": hal.remainder,
    "pow.Tensor_Tensor pow.Scalar": hal.pow,
    "copysign.Tensor copysign.Scalar": hal.copysign,
    "bitwise_not": hal.bitwise_invert,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": hal.bitwise_left_shift,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": hal.bitwise_right_shift,
    "__lshift__.Tensor __lshift__.Scalar": hal.bitwise_left_shift,
    "__rshift__.Tensor __rshift__.Scalar": hal.bitwise_right_shift,
}
_COMPARISONS = {
    "eq": hal.equal,
    "ne": hal.not_equal,
    "lt": hal.less,
    "le": hal.less_equal,
    "gt": hal.greater,
    "ge": hal.greater_equal,
}
_TESTS = "isnan isinf signbit logical_and logical_or logical_xor logical_not"
_POWERS = {2: hal.square, 0.5: hal.sqrt, -0.5: hal.rsqrt, -1: hal.reciprocal}


def _is_floating(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.kind in "fV")


def _rounding(function: Any) -> Any:
    return lambda x: function(x) if _is_floating(x) else x


def _activation(name: str) -> Any:
    return lambda x: hal.activate(x, name)


for _names, _function in _FUNCTIONS.items():
    row(_names, operands="result")(_function)
for _name, _function in _COMPARISONS.items():
    row(f"{_name}.Tensor {_name}.Scalar", operands="common")(_function)
for _name in _TESTS.split():
    row(_name)(getattr(hal, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    row(_name)(_rounding(getattr(hal, _name)))
for _name in ("sigmoid", "silu", "hardswish"):
    row(_name, operands="result")(_activation(_name))


def _wrapping(function: Any, a: Tensor, b: Any) -> Any:
    """Torch wraps a number that an integer type cannot hold."""
    if isinstance(b, int) and isinstance(a, Tensor) and a.dtype.kind in "iu":
        b = int(np.array(b).astype(a.dtype))
    return function(a, b)


def _combined(function: Any, a: Tensor, b: Any, alpha: Any) -> Any:
    if alpha != 1:
        b = _wrapping(hal.multiply, widened(b), alpha) if isinstance(b, Tensor) else b * alpha
    return _wrapping(function, a, b)


for _name, _function in {
    "add": functools.partial(_combined, hal.add),
    "sub": functools.partial(_combined, hal.subtract),
    "mul": functools.partial(_wrapping, hal.multiply),
    "bitwise_and": functools.partial(_wrapping, hal.bitwise_and),
    "bitwise_or": functools.partial(_wrapping, hal.bitwise_or),
    "bitwise_xor": functools.partial(_wrapping, hal.bitwise_xor),
}.items():
    row(f"{_name}.Tensor {_name}.Scalar", operands="result")(_function)


@row("abs")
def _abs(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "b" else hal.abs(x)


@row("sign")
def _sign(x: Tensor) -> Tensor:
    if _is_floating(x):
        return hal.where(hal.isnan(x), 0, hal.sign(x))
    return x if x.dtype.kind == "b" else hal.sign(x)


@row("fmod.Tensor fmod.Scalar", operands="result")
def _fmod(a: Tensor, b: Any) -> Any:
    if _is_floating(a):
        return hal.copysign(hal.remainder(abs(a), abs(b)), a)
    rest = hal.remainder(a, b)
    return hal.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@row("div.Tensor_mode div.Scalar_mode", operands="result")
def _divide(a: Tensor, b: Any, mode: str | None) -> Tensor:
    if mode is None:
        return hal.divide(a, b)
    if mode == "floor":
        return hal.floor_divide(a, b)
    return hal.trunc(a / b) if _is_floating(a) else hal.floor_divide(a - _fmod(a, b), b)


@row("pow.Tensor_Scalar", operands="result")
def _power(x: Tensor, exponent: float) -> Any:
    if exponent == 3:
        x = widened(x)
        return x * x * x
    is_simple = exponent in _POWERS and _is_floating(x)
    return _POWERS[exponent](x) if is_simple else hal.pow(x, exponent)


@row("where.self")
def _where(condition: Tensor, a: Tensor, b: Tensor, out_dtype: Any) -> Tensor:
    return hal.where(cast(condition, np.bool_), cast(a, out_dtype), cast(b, out_dtype))


@row("clamp clamp.Tensor", operands="result")
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if x.dtype.kind in "iu":  # Torch takes bounds that the type cannot hold.
        limits = np.iinfo(x.dtype)
        low = max(low, limits.min) if isinstance(low, int) else low
        high = min(high, limits.max) if isinstance(high, int) else high
    x = x if low is None else hal.maximum(x, low)
    return x if high is None else hal.minimum(x, high)


@row("hardtanh")
def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    if not _is_floating(x):
        return _clamp(x, int(low), int(high))
    return hal.activate(x, "relu6") if (low, high) == (0, 6) else _clamp(x, low, high)


@row("relu")
def _relu(x: Tensor) -> Tensor:
    return hal.activate(x, "relu") if _is_floating(x) else hal.maximum(x, 0)


@row("gelu", when=is_floating)
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return hal.activate(x, "gelu_tanh" if approximate == "tanh" else "gelu")


@row("exp2", operands="result")
def _exp2(x: Tensor) -> Tensor:
    return hal.pow(2, x)


@row("_to_copy prims:convert_element_type")
def converted(x: Tensor, out_dtype: Any) -> Tensor:
    """Convert as torch does, where a negative float wraps into uint8."""
    is_wrapped = out_dtype == np.uint8 and _is_floating(x)
    return cast(cast(x, np.int32) if is_wrapped else x, out_dtype)


def as_element(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return a number as torch stores it in a type."""
    if dtype.kind in "iu" and math.isfinite(value):
        return int(value) % (1 << 8 * dtype.itemsize) if dtype.kind == "u" else int(value)
    return bool(value) if dtype.kind == "b" else value
