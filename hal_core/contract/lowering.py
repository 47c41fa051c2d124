"""Every scalar function in terms of a few, so that all backends agree on the awkward cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from hal_core.contract._arrays import DType, as_dtype, np
from hal_core.contract._functions import kind_of
from hal_core.contract.expression import Expression, Node, Value, expression_of

BASIC = {
    "fib": "input constant position convert where equal not_equal less less_equal",
    "fi": "add subtract multiply negative fmod",
    "ib": "bitwise_and bitwise_or bitwise_xor bitwise_invert",
    "i": "quotient shift_left shift_right",
    "f": """divide abs sqrt exp expm1 log log1p log2 log10 erf erfc sin cos tan asin acos atan atan2
        sinh cosh tanh asinh acosh atanh floor ceil trunc round pow hypot copysign""",
}
"""What a lowered expression holds, by the kinds of its operands: f(loat), i(nteger) and b(ool).

Each means what it does in C, but that integers wrap, `round` goes to even, and `bitwise_invert` of
a bool is its opposite. Nothing that C leaves undefined is asked: an integer `quotient` or `fmod`
never divides by 0 or -1, a shift's count is within the type's bits, and `convert` gets only floats
that fit, and never makes a bool.
"""


def _bits(x: Value) -> int:
    return 8 * x.dtype.itemsize


def _truth(x: Value) -> Value:
    return x if kind_of(x.dtype) == "b" else x.not_equal(0)


def _cast(x: Value, dtype: DType) -> Value:
    def converted(value: Value) -> Value:
        return Value(x.nodes, Node("convert", dtype.name, (value.place,)))

    if kind_of(dtype) == "b":
        return _truth(x)
    if kind_of(x.dtype) != "f" or kind_of(dtype) == "f":
        return converted(x)
    limits = np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max + 1)  # Both are powers of two, or 0.
    inside = converted((low | high | x.isnan()).where(0, x))
    return high.where(limits.max, low.where(limits.min, inside))


def _safe_divisor(b: Value) -> Value:
    return (b.equal(0) | b.equal(-1) if b.dtype.kind == "i" else b.equal(0)).where(1, b)


def _crosses_zero(rest: Value, b: Value) -> Value:
    """Say whether a truncated division's remainder has the other sign than the divisor."""
    return rest.not_equal(0) & ((rest < 0) ^ (b < 0))


def _integer_floor_divide(a: Value, b: Value) -> Value:
    safe = _safe_divisor(b)
    result = a.quotient(safe)
    if b.dtype.kind == "i":
        result = b.equal(-1).where(-a, _crosses_zero(a.fmod(safe), b).where(result - 1, result))
    return b.equal(0).where(0, result)


def _integer_remainder(a: Value, b: Value) -> Value:
    rest = a.fmod(_safe_divisor(b))
    return _crosses_zero(rest, b).where(rest + b, rest) if b.dtype.kind == "i" else rest


def _float_floor_divide(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    whole = ((a - rest) / b).round()
    whole = _crosses_zero(rest, b).where(whole - 1, whole)
    return b.equal(0).where(a / b, whole.equal(0).where(whole.copysign(a / b), whole))


def _float_remainder(a: Value, b: Value) -> Value:
    rest = a.fmod(b)
    return _crosses_zero(rest, b).where(rest + b, rest.equal(0).where(rest.copysign(b), rest))


def _integer_pow(a: Value, b: Value) -> Value:
    result, square = a.constant(1), a
    for bit in range(_bits(a) - (a.dtype.kind == "i")):
        result = (b & (1 << bit)).equal(0).where(result, result * square)
        square = square * square
    return ((b < 0) & a.abs().not_equal(1)).where(0, result) if a.dtype.kind == "i" else result


def _shift(a: Value, count: Value, shifted: Callable[[Value], Value], gone: Value | int) -> Value:
    fits = (count >= 0) & (count < _bits(a))
    return fits.where(shifted(fits.where(count, 0)), gone)


def _gelu_tanh(x: Value) -> Value:
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


def _same(x: Value) -> Value:
    return x


_RULES: dict[str, dict[str, Callable[..., Value]]] = {
    "fib": {
        "greater": lambda a, b: b < a,
        "greater_equal": lambda a, b: b <= a,
        "maximum": lambda a, b: ((a > b) | a.isnan()).where(a, b),
        "minimum": lambda a, b: ((a < b) | a.isnan()).where(a, b),
        "clip": lambda x, low, high: x.maximum(low).minimum(high),
        "logical_not": lambda x: ~_truth(x),
        "logical_and": lambda a, b: _truth(a) & _truth(b),
        "logical_or": lambda a, b: _truth(a) | _truth(b),
        "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
        "positive": _same,
        "square": lambda x: x * x,
        "sign": lambda x: (x > 0).where(1, (x < 0).where(-x.constant(1), x.abs())),
    },
    "f": {
        "rsqrt": lambda x: 1 / x.sqrt(),
        "reciprocal": lambda x: 1 / x,
        "isnan": lambda x: x.not_equal(x),
        "isinf": lambda x: x.abs().equal(math.inf),
        "isfinite": lambda x: x.abs() < math.inf,
        "signbit": lambda x: x.constant(1).copysign(x) < 0,
        "floor_divide": _float_floor_divide,
        "remainder": _float_remainder,
        "logaddexp": lambda a, b: a.equal(b).where(
            a + math.log(2), a.maximum(b) + (-(a - b).abs()).exp().log1p()
        ),
        "relu": lambda x: (x < 0).where(0, x),
        "relu6": lambda x: (x > 6).where(6, x.relu()),
        "sigmoid": lambda x: 1 / (1 + (-x).exp()),
        "silu": lambda x: x / (1 + (-x).exp()),
        "gelu": lambda x: 0.5 * x * (x * -math.sqrt(0.5)).erfc(),
        "gelu_tanh": _gelu_tanh,
        "hardswish": lambda x: x * ((x + 3).relu6() * (1 / 6)),
    },
    "ib": {
        **dict.fromkeys(("floor", "ceil", "round", "trunc"), _same),
        **dict.fromkeys(("isnan", "isinf"), lambda x: x.constant(False, as_dtype("bool"))),
        "isfinite": lambda x: x.constant(True, as_dtype("bool")),
        "signbit": lambda x: x < 0,
    },
    "i": {
        "abs": lambda x: (x < 0).where(-x, x),
        "floor_divide": _integer_floor_divide,
        "remainder": _integer_remainder,
        "pow": _integer_pow,
        "bitwise_left_shift": lambda a, n: _shift(a, n, a.shift_left, 0),
        "bitwise_right_shift": lambda a, n: _shift(
            a, n, a.shift_right, (a < 0).where(-a.constant(1), 0)
        ),
    },
    "b": {"add": lambda a, b: a | b, "multiply": lambda a, b: a & b},
}


def lower(expression: Expression, keep: Collection[str] = ()) -> Expression:
    """Apply the rules until none is left to apply."""
    nodes: dict[Node, int] = {}
    values: list[Value] = []
    for node in expression.nodes:
        operands = [values[number] for number in node.operands]
        kind = kind_of(operands[-1].dtype) if operands and node.function not in keep else "none"
        rules = [
            of[node.function]
            for kinds, of in _RULES.items()
            if kind in kinds and node.function in of
        ]
        if node.function == "cast" and "cast" not in keep:
            values.append(_cast(operands[0], as_dtype(node.dtype)))
        elif rules:
            values.append(rules[0](*operands))
        else:
            values.append(Value(nodes, node._replace(operands=tuple(x.place for x in operands))))
    result = expression_of([values[number] for number in expression.results])
    return result if result == expression else lower(result, keep)
