"""The exponential and the activations, on vectors of float32 or float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from hal_cpu.jit.values import F64, I32, I64, Value

_LN2_HIGH = 0.693359375
"""So few bits that its product with any exponent is exact."""
_LN2_LOW = -2.1219444005469058e-4
_ERFC_REACH = 26.0
"""Beyond this, erfc is below the smallest float64."""


def exp(x: Value, *, may_be_positive: bool = False) -> Value:
    """Return e**x. What would be subnormal becomes 0."""
    lowest, highest = (-708.0, 709.4) if x.scalar == F64 else (-87.0, 88.37)
    scale, excess = _split_exponential(x)
    result = (x < lowest).select(0.0, excess.fma(scale, scale))
    return (x > highest).select(math.inf, result) if may_be_positive else result


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """Return a power of two `scale`, and `excess`, such that e**x is scale * (1 + excess)."""
    whole, mantissa_bits, bias, degree = (
        (I64, 52, 1023, 12) if x.scalar == F64 else (I32, 23, 127, 6)
    )
    # Adding this leaves the rounded, biased exponent in the sum's lowest bits.
    shifter = 1.5 * 2.0**mantissa_bits + bias
    shifted = x.fma(1 / math.log(2), shifter)
    exponent = shifted - shifter
    rest = exponent.fma(-_LN2_LOW, exponent.fma(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(1, degree + 1)])
    scale = (shifted.cast("bitcast", whole) << mantissa_bits).cast("bitcast", x.scalar)
    return scale, series * rest


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def activate(x: Value, name: str | None) -> Value:
    """Apply an activation; None leaves the value as it is. NaN stays NaN."""
    match name:
        case None:
            return x
        case "relu":
            return x.at_least(0)
        case "relu6":
            return x.at_least(0).at_most(6)
        case "sigmoid":
            return 1 / _one_plus_exp(-x)
        case "silu":
            return x / _one_plus_exp(-x)
        case "tanh":
            scale, excess = _split_exponential((abs(x) * -2).at_least(-80))
            less_one = excess.fma(scale, scale - 1)
            return (less_one / (less_one + 2)).apply("copysign", x)
        case "gelu":
            tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
            return x * (x < 0).select(tail, 1 - tail)
        case "gelu_tanh":
            # (1 + tanh(z)) / 2 is sigmoid(2 * z), which does not cancel where z is negative.
            slope = math.sqrt(8 / math.pi)
            return x / _one_plus_exp(x * (x * x).fma(-0.044715 * slope, -slope))
        case "hardswish":
            return x * ((x + 3).at_least(0).at_most(6) * (1 / 6))
    raise ValueError(f"There is no activation called {name!r}.")


def _one_plus_exp(x: Value) -> Value:
    """The lower bound is lost beside the 1, and at the upper one the scale is infinite."""
    scale, excess = _split_exponential(x.at_least(-40).at_most(710 if x.scalar == F64 else 88.9))
    return (excess + 1).fma(scale, 1)


def _erfc(z: Value) -> Value:
    """For z >= 0: erfc(z) * e**(z*z) / t is smooth in t = 2 / (2 + z), so a polynomial fits it."""
    t = 2 / (z + 2)
    fitted = _polynomial(t.fma(2, -1), _erfc_coefficients(22 if z.scalar == F64 else 9))
    return fitted * t * exp(-(z * z))


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    import numpy as np

    least = 2 / (2 + _ERFC_REACH)
    t = least + (1 - least) * (np.polynomial.chebyshev.chebpts1(200) + 1) / 2
    scaled = [math.erfc(z) * math.exp(z * z) for z in 2 / t - 2] / t
    series = np.polynomial.chebyshev.chebfit(2 * t - 1, scaled, degree)
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)]
