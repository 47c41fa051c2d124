"""Scalar functions in terms of those that CNNL has, which take float32 and in part int32.

Beside the core's nodes there are "part", some of an element's bytes as another type, and "join",
an int64 of two int32. Conversions between integers are made of these, so that they wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from hal_core.contract.expression import Node, Value

_Rules = dict[str, Any]
_LEAST = -(2**31)
_WHOLE = 2.0**23
"""From here on, every float32 is a whole number."""


def _node(function: str, dtype: str, *operands: Value, value: int = 0) -> Value:
    return Value(operands[0].nodes, Node(function, dtype, tuple(x.place for x in operands), value))


def _exp(x: Value) -> Value:
    """CNNL's is recommended within ±10. Beyond ±110, float32 has only 0 and infinity."""
    root = _node("limited_exp", "float32", x.clip(-110, 110) * (1 / 16))
    return root.square().square().square().square()


def _log(x: Value) -> Any:
    inside = _node("limited_log", "float32", (x > 0).where(x, 1))
    return (x > 0).where(inside, x.equal(0).where(-math.inf, x.constant(math.nan)))


def _pow(a: Value, b: Value) -> Value:
    is_one = b.equal(0) | a.equal(1)
    return _node("limited_pow", "float32", is_one.where(1, a), is_one.where(1, b))


def _trunc(x: Value) -> Any:
    small = x.abs() < _WHOLE
    whole = _node("convert", "int32", small.where(x, 0)).astype("float32")
    return small.where(whole.copysign(x), x)


def _copysign(a: Value, b: Value) -> Any:
    return (_node("part", "int32", b) < 0).where(-a.abs(), a.abs())


def _nonzero(x: Value) -> Value:
    return _node("convert", "bool", x)


def _select(condition: Value, a: Value, b: Value) -> Any:
    taken = condition.astype("int32")
    return taken * a + (1 - taken) * b


def _words(x: Value) -> tuple[Value, Value]:
    return _node("part", "int32", x), _node("part", "int32", x, value=1)


def _below(a: Value, b: Value) -> Any:
    """Compare two words as unsigned."""
    return a + _LEAST < b + _LEAST


def _upper(x: Value) -> Any:
    """Return a word's upper 16 bits, as unsigned."""
    signed = _node("part", "int16", x, value=1).astype("int32")
    return signed - signed.clip(-1, 0) * 65536


def _carry_of_product(a: Value, b: Value) -> Any:
    """Return the upper word of the product of two unsigned words."""
    a1, b1 = _upper(a), _upper(b)
    a0, b0 = a - a1 * 65536, b - b1 * 65536
    middle = a1 * b0 + _upper(a0 * b0)
    return a1 * b1 + _upper(middle) + _upper(a0 * b1 + middle - _upper(middle) * 65536)


def _by_words(rule: Callable[..., Any]) -> Callable[..., Value]:
    """Give a rule the low and the high word of each int64, and join the two that it may return."""

    def on_words(*operands: Value) -> Value:
        split = (_words(x) if x.dtype.name == "int64" else (x,) for x in operands)
        result = rule(*(word for words in split for word in words))
        return result if isinstance(result, Value) else _node("join", "int64", *result)

    return on_words


_INTEGERS: _Rules = {
    "equal": lambda a, b: ~a.not_equal(b),
    "less_equal": lambda a, b: ~(b < a),
    "bitwise_invert": lambda x: -1 - x,
}
_WORDS: _Rules = {
    "add": lambda a0, a1, b0, b1: (a0 + b0, a1 + b1 + _below(a0 + b0, a0)),
    "subtract": lambda a0, a1, b0, b1: (a0 - b0, a1 - b1 - _below(a0, b0)),
    "multiply": lambda a0, a1, b0, b1: (a0 * b0, a0 * b1 + a1 * b0 + _carry_of_product(a0, b0)),
    "not_equal": lambda a0, a1, b0, b1: a0.not_equal(b0) | a1.not_equal(b1),
    "less": lambda a0, a1, b0, b1: (a1 < b1) | (a1.equal(b1) & _below(a0, b0)),
    "where": lambda condition, a0, a1, b0, b1: (condition.where(a0, b0), condition.where(a1, b1)),
}
RULES: dict[str, _Rules] = {
    "float32": {
        "exp": _exp,
        "log": _log,
        "log2": lambda x: x.log() * (1 / math.log(2)),
        "log10": lambda x: x.log() * (1 / math.log(10)),
        "pow": _pow,
        "copysign": _copysign,
        "trunc": _trunc,
        "floor": lambda x: (x < x.trunc()).where(x.trunc() - 1, x.trunc()),
        "ceil": lambda x: -(-x).floor(),
        "round": lambda x: (x.abs() < _WHOLE).where((x.abs() + _WHOLE - _WHOLE).copysign(x), x),
    },
    "int32": {
        **_INTEGERS,
        "not_equal": lambda a, b: _nonzero(a - b),
        "less": lambda a, b: _nonzero(a.maximum(b) - a),
        "where": _select,
    },
    "int64": {
        **_INTEGERS,
        **{function: _by_words(rule) for function, rule in _WORDS.items()},
        "negative": lambda x: 0 - x,
    },
    "bool": {
        "bitwise_and": lambda a, b: _nonzero(a.astype("int32").minimum(b)),
        "bitwise_or": lambda a, b: _nonzero(a.astype("int32").maximum(b)),
        "bitwise_xor": lambda a, b: a.not_equal(b),
        "bitwise_invert": lambda x: _nonzero(1 - x.astype("int32")),
    },
}
"""By the type of the last operand."""
