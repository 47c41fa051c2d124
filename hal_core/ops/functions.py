"""The elementwise functions of the array API standard."""

from __future__ import annotations

from typing import Any

from hal_core.contract._arrays import as_dtype, is_float
from hal_core.contract._functions import kind_of
from hal_core.ops import elementwise
from hal_core.ops.mapping import binary, mapper, run_function, same, unary
from hal_core.ops.operands import as_tensor
from hal_core.planning.dispatch import PLAN_ONLY, Operand
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

abs = unary("abs", "the absolute value")
acos = unary("acos", "the inverse cosine")
acosh = unary("acosh", "the inverse hyperbolic cosine")
asin = unary("asin", "the inverse sine")
asinh = unary("asinh", "the inverse hyperbolic sine")
atan = unary("atan", "the inverse tangent")
atanh = unary("atanh", "the inverse hyperbolic tangent")
bitwise_invert = unary("bitwise_invert", "`~x`")
ceil = unary("ceil", "the least whole number that is not below x")
cos = unary("cos", "the cosine")
cosh = unary("cosh", "the hyperbolic cosine")
erf = unary("erf", "the error function")
exp = unary("exp", "e to the power of x")
expm1 = unary("expm1", "`exp(x) - 1`, accurate near 0")
floor = unary("floor", "the greatest whole number that is not above x")
isfinite = unary("isfinite", "whether x is neither infinite nor NaN")
isinf = unary("isinf", "whether x is infinite")
isnan = unary("isnan", "whether x is NaN")
log = unary("log", "the natural logarithm")
log10 = unary("log10", "the logarithm to base 10")
log1p = unary("log1p", "`log(1 + x)`, accurate near 0")
log2 = unary("log2", "the logarithm to base 2")
logical_not = unary("logical_not", "whether x is 0")
negative = unary("negative", "`-x`")
positive = unary("positive", "`+x`")
reciprocal = unary("reciprocal", "`1 / x`")
round = unary("round", "the nearest whole number, with ties to even")
rsqrt = unary("rsqrt", "`1 / sqrt(x)`")
sign = unary("sign", "-1, 0 or 1 by the sign, and NaN for NaN")
signbit = unary("signbit", "whether the sign bit is set")
sin = unary("sin", "the sine")
sinh = unary("sinh", "the hyperbolic sine")
sqrt = unary("sqrt", "the square root")
square = unary("square", "`x * x`")
tan = unary("tan", "the tangent")
tanh = unary("tanh", "the hyperbolic tangent")
trunc = unary("trunc", "the whole part")

atan2 = binary("atan2", "the angle of the point (b, a)")
bitwise_and = binary("bitwise_and", "`a & b`")
bitwise_left_shift = binary(
    "bitwise_left_shift", "`a << b`, or 0 for a count outside the type's bits"
)
bitwise_or = binary("bitwise_or", "`a | b`")
bitwise_right_shift = binary("bitwise_right_shift", "`a >> b`, with the sign shifted in")
bitwise_xor = binary("bitwise_xor", "`a ^ b`")
copysign = binary("copysign", "a's magnitude with b's sign")
divide = binary("divide", "`a / b`")
equal = binary("equal", "`a == b`")
floor_divide = binary("floor_divide", "`a // b`, which for integers is 0 where b is")
greater = binary("greater", "`a > b`")
greater_equal = binary("greater_equal", "`a >= b`")
hypot = binary("hypot", "`sqrt(a * a + b * b)`, without overflow")
less = binary("less", "`a < b`")
less_equal = binary("less_equal", "`a <= b`")
logaddexp = binary("logaddexp", "`log(exp(a) + exp(b))`, without overflow")
logical_and = binary("logical_and", "whether neither is 0")
logical_or = binary("logical_or", "whether either is not 0")
logical_xor = binary("logical_xor", "whether exactly one is 0")
maximum = binary("maximum", "the greater, or NaN if either is")
minimum = binary("minimum", "the lesser, or NaN if either is")
not_equal = binary("not_equal", "`a != b`")
pow = binary("pow", "`a ** b`, which for integers is the whole part")
remainder = binary("remainder", "`a % b`, with b's sign; for integers, 0 where b is")
subtract = binary("subtract", "`a - b`")


def where(
    condition: Operand,
    a: Operand,
    b: Operand,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return a where the condition holds, and b elsewhere.

    Args:
        condition: Bools. All three shapes broadcast.
        a: Data of any type, or a number.
        b: The same. The two types are promoted.
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: Shapes or devices disagree, or the condition is not bool.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> x = np.float32([-1, 2])
        >>> hal.where(x > 0, x, 0).numpy().tolist()
        [0.0, 2.0]
    """
    return run_function("where", (condition, a, b), out, stream)


def clip(
    x: Operand,
    min: Operand | None = None,
    max: Operand | None = None,
    *,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `minimum(maximum(x, min), max)`.

    Args:
        x: Data of any type.
        min: Data or a number; None is no limit. Shapes broadcast, and types are promoted.
        max: The same.
        out: Where to write the result. It may be exactly an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor.

    Raises:
        ArgumentError: Shapes or devices disagree, or a number is outside the type's range.
        UnsupportedError: No entry of the device can do it.
    """
    if min is not None and max is not None:
        return run_function("clip", (x, min, max), out, stream)
    if min is None and max is None:
        return elementwise.copy(x, out=out, stream=stream)
    return run_function(
        *(("minimum", (x, max)) if min is None else ("maximum", (x, min))), out, stream
    )


def astype(
    x: Operand,
    dtype: Any,
    *,
    copy: bool = True,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Convert to another type. A float saturates on its way to an integer, and NaN becomes 0.

    Args:
        x: Data of any type. An integer wraps on its way to a narrower one.
        dtype: The new type.
        copy: With False, a tensor that has the type already is returned itself.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a tensor of that type.

    Raises:
        ArgumentError: The type is unknown.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.astype(np.float32([-1.5, 300, np.nan]), "int8").numpy().tolist()
        [-1, 127, 0]
    """
    x, dtype = as_tensor(x, "astype: x", stream), as_dtype(dtype)
    if not copy and x.dtype == dtype and out is None and stream is not PLAN_ONLY:
        return x
    if is_float(x.dtype) and kind_of(dtype) == "i":
        return mapper(1, "astype").run((x,), (same, dtype), out, stream)
    return elementwise.copy(x, dtype, out=out, stream=stream)
