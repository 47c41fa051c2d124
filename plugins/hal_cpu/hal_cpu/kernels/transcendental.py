"""The C library's functions on vectors, to a few units in the last place over their whole range.

Unlike the activations' exponential, these keep subnormal numbers. None needs a fused multiply-add.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from hal_cpu.jit.builder import Code
from hal_cpu.jit.values import F32, F64, I32, I64, Value, element


class _Format(NamedTuple):
    whole: Any
    mantissa_bits: int
    bias: int
    ln2: tuple[float, float]
    """In two parts. The first has so few bits that its product with any exponent is exact."""
    exp_degree: int
    log_degree: int


_SINGLE = _Format(I32, 23, 127, (0.693359375, -2.1219444005469058e-4), 7, 4)
_DOUBLE = _Format(I64, 52, 1023, (2977044471 / 2**32, 1.9082149292705877e-10), 13, 10)
_DOUBLE_FOR_SINGLE = _DOUBLE._replace(exp_degree=9, log_degree=6)
_QUARTER_TURN = (6746518852 / 2**32, 6.077100506506192e-11)
_LARGEST_ANGLE = 2.0**20
"""Up to here, a count of quarter turns times the first part above is exact in float64."""
_ERF_REACH, _ERFC_REACH = 4.0, 10.5
"""Beyond these, a float32 erf is 1 and erfc is 0."""


def by_library(code: Code, name: str, *operands: Value) -> Value:
    """Call the C library's function of this name for each lane."""
    scalar, lanes = operands[0].scalar, operands[0].lanes
    spills = [
        code.stack(element("float32" if scalar == F32 else "float64"), lanes) for _ in operands
    ]
    for spill, operand in zip(spills, operands, strict=True):
        spill.store(operand)
    with code.loop(lanes) as lane:
        arguments = (spill[lane] for spill in spills)
        spills[0][lane] = code.call(name + "f" * (scalar == F32), *arguments, result=scalar)
    return spills[0].load(lanes)


def _format(x: Value) -> _Format:
    return _DOUBLE if x.scalar == F64 else _SINGLE


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total.fma(x, c), reversed(lower), x.like(highest))


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the coefficients of the polynomial that meets a function at Chebyshev's points."""
    import numpy as np

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """Round a small product to a whole number, and return that as a float and as an integer."""
    form = _format(x)
    shifter = x.like(1.5 * 2.0**form.mantissa_bits)  # Beside it, a float's last bit is worth 1.
    shifted = x.fma(factor, shifter)
    return shifted - shifter, shifted.cast("bitcast", form.whole) - shifter.cast(
        "bitcast", form.whole
    )


def _power_of_two(exponent: Value, like: Value) -> Value:
    form = _format(like)
    return (exponent + form.bias << form.mantissa_bits).cast("bitcast", like.scalar)


def _reduced(x: Value, form: _Format, more: Value | None = None) -> tuple[Value, Value]:
    """Return an integer n and `excess`, such that e**(x + more) is 2**n * (1 + excess)."""
    real, whole = _nearest(x if more is None else x + more, 1 / math.log(2))
    rest = real.fma(-form.ln2[0], x)
    rest = real.fma(-form.ln2[1], rest) if more is None else rest + real.fma(-form.ln2[1], more)
    series = _horner(rest, [1 / math.factorial(n) for n in range(2, form.exp_degree + 1)])
    return whole, series.fma(rest * rest, rest)


def _scaled(value: Value, exponent: Value, vanishes: Value) -> Value:
    """Multiply by a power of two in two steps, since it may be no normal number itself."""
    half = Value(exponent.builder, exponent.builder.ashr(exponent.raw, exponent.like(1).raw))
    # A product that underflows takes some processors a hundred cycles, and one with 0 does not.
    last = vanishes.select(0.0, _power_of_two(exponent - half, value))
    return value * _power_of_two(half, value) * last


def _exp(x: Value, form: _Format | None = None) -> Value:
    form = form or _format(x)
    lowest, highest = -(form.bias + form.mantissa_bits + 1), form.bias + 2
    lowest_x = lowest * math.log(2)
    exponent, excess = _reduced(x.at_least(lowest_x).at_most(highest * math.log(2)), form)
    return _scaled(excess + 1, exponent, x < lowest_x)


def _expm1(x: Value) -> Value:
    form = _format(x)
    exponent, excess = _reduced(x.at_least(-40).at_most((form.bias + 1.25) * math.log(2)), form)
    half = _power_of_two(exponent - 1, x)
    return (abs(x) < 2.0**-60).select(x, excess.fma(half, half - 0.5) * 2)


def _tanh(x: Value) -> Value:
    exponent, excess = _reduced(abs(x).at_most(20) * 2, _format(x))
    scale = _power_of_two(exponent, x)
    less_one = excess.fma(scale, scale - 1)
    return (less_one / (less_one + 2)).apply("copysign", x)


def _logarithm(x: Value, form: _Format) -> tuple[Value, Value]:
    """Return n and the logarithm of m, where a positive x is 2**n * m and m is near 1."""
    bits, tiny = form.mantissa_bits, x < 2.0 ** (1 - form.bias)
    root = x.like(math.sqrt(0.5)).cast("bitcast", form.whole)
    raw = tiny.select(x * 2.0**bits, x).cast("bitcast", form.whole)
    raw += x.like(1).cast("bitcast", form.whole) - root
    exponent = (raw >> bits).cast("trunc", I32).cast("sitofp", x.scalar)
    exponent -= tiny.select(x.like(form.bias + bits), form.bias)
    excess = ((raw & (1 << bits) - 1) + root).cast("bitcast", x.scalar) - 1
    # The series of 2 * atanh(ratio), whose first term is `excess - ratio * excess`.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    series = _horner(square, [2 / (2 * n + 3) for n in range(form.log_degree)])
    return exponent, ratio.fma(series.fma(square, -excess), excess)


def _at_the_ends(x: Value, logarithm: Value) -> Value:
    outside = x.eq(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select((x < math.inf).select(logarithm, x), outside)


def _log(x: Value, form: _Format | None = None, more: Value | None = None) -> Value:
    form = form or _format(x)
    exponent, rest = _logarithm(x, form)
    rest = exponent.fma(form.ln2[1], rest if more is None else rest + more)
    return _at_the_ends(x, exponent.fma(form.ln2[0], rest))


def _log1p(x: Value) -> Value:
    total = x + 1
    return total.eq(1).select(x, _log(total, more=(x - (total - 1)) / total))


def _log2(x: Value) -> Value:
    exponent, rest = _logarithm(x, _format(x))
    return _at_the_ends(x, rest.fma(1 / math.log(2), exponent))


def _log10(x: Value) -> Value:
    """In float64, so that powers of ten give whole numbers."""
    return (_log(x.cast("fpext", F64), _DOUBLE_FOR_SINGLE) * (1 / math.log(10))).cast(
        "fptrunc", F32
    )


def _pow(a: Value, b: Value) -> Value:
    exponent = _log(abs(a).cast("fpext", F64), _DOUBLE_FOR_SINGLE) * b.cast("fpext", F64)
    size = _exp(exponent, _DOUBLE_FOR_SINGLE).cast("fptrunc", F32)
    size = (abs(a).eq(1) | b.eq(0)).select(1.0, size)
    whole = b.apply("floor").eq(b)
    odd = whole & (b * 0.5).apply("floor").ne(b * 0.5)
    undefined = (a < 0) & (a > -math.inf) & ~whole
    return undefined.select(math.nan, odd.select(size.apply("copysign", a), size))


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log_erfc(beyond_one: float) -> float:
    return math.log(math.erfc(beyond_one + 1))


def _erf(x: Value) -> Value:
    size = abs(x).at_most(_ERF_REACH)
    near = _horner(size * size, _fit(_erf_over_root, 0, 1, 6)).fma(size, size)
    exponent, excess = _reduced(_horner(size - 1, _fit(_log_erfc, 0, _ERF_REACH - 1, 8)), _SINGLE)
    far = (excess + 1).fma(-_power_of_two(exponent, x), 1)
    return (size >= 1).select(far, near).apply("copysign", x)


def _smooth_erfc(share: float) -> float:
    """What is left of erfc(z) without its decay, as a function of z / (z + 2)."""
    z = 2 * share / (1 - share)
    return (math.erfc(z) * math.exp(z * z) * (1 + 2 * z) - 1) / share


def _erfc(x: Value) -> Value:
    z = abs(x).at_most(_ERFC_REACH)
    share = z / (z + 2)
    smooth = _horner(share, _fit(_smooth_erfc, 0, _ERFC_REACH / (_ERFC_REACH + 2), 8)).fma(share, 1)
    # The exponential would magnify the rounding of a square. That of half the bits is exact.
    high = (z.cast("bitcast", I32) & -(1 << 12)).cast("bitcast", F32)
    exponent, excess = _reduced(-high * high, _SINGLE, (high - z) * (high + z))
    tail = _scaled(excess.fma(smooth, smooth) / z.fma(2, 1), exponent, z >= _ERFC_REACH)
    return (x < 0).select(2 - tail, tail)


def _circular(name: str, code: Code, x: Value) -> Value:
    real, quarters = _nearest(x, 2 / math.pi)
    wide = real.cast("fpext", F64)
    rest = wide.fma(-_QUARTER_TURN[1], wide.fma(-_QUARTER_TURN[0], x.cast("fpext", F64)))
    angle = rest.cast("fptrunc", F32)
    square = angle * angle
    sine = _horner(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]) * angle
    cosine = _horner(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    quarters += int(name == "cos")
    odd = (quarters & 1).ne(0)
    value = odd.select(cosine, sine)
    if name == "tan":
        result = code.variable(value / odd.select(-sine, cosine))
    else:
        result = code.variable((quarters & 2).ne(0).select(-value, value))
    far = abs(x) > _LARGEST_ANGLE
    with code.when(Value(code.builder, code.builder.bitcast(far.raw, ir.IntType(x.lanes))).ne(0)):
        result.value = far.select(by_library(code, name, x), result.value)
    return result.value


_ANY_FLOAT: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "log2": _log2,
}
_FLOAT32: dict[str, Callable[..., Value]] = {
    **_ANY_FLOAT,
    "log10": _log10,
    "pow": _pow,
    "erf": _erf,
    "erfc": _erfc,
}
_CIRCULAR = ("sin", "cos", "tan")


def is_vectorised(name: str, dtype: str) -> bool:
    """Say whether `transcendental` does without the C library, for all but huge angles."""
    return name in ((*_FLOAT32, *_CIRCULAR) if dtype == "float32" else _ANY_FLOAT)


def transcendental(code: Code, name: str, *operands: Value) -> Value:
    """Return the function that the C library calls `name`."""
    if not is_vectorised(name, "float32" if operands[0].scalar == F32 else "float64"):
        return by_library(code, name, *operands)
    return _circular(name, code, *operands) if name in _CIRCULAR else _FLOAT32[name](*operands)
