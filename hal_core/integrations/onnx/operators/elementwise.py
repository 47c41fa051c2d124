"""Arithmetic, logic, conversions and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.files import element_type
from hal_core.integrations.onnx.graph import Node, Operator, Place, words
from hal_core.integrations.onnx.namespaces import is_float, rounded_once

_RENAMED = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "bitwise_invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
} | {
    kind: kind.lower()
    for kind in words(
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN "
        "Less Log Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Where"
    )
}


def _plain(name: str) -> Operator:
    return Operator(lambda xp, node, *operands: getattr(xp, name)(*operands))


def _folded(name: str) -> Callable[..., Any]:
    return lambda xp, node, *operands: functools.reduce(getattr(xp, name), operands)


def _total(xp: Any, node: Node, *terms: Any) -> Any:
    total = functools.reduce(xp.add, terms)
    return total / len(terms) if node.kind == "Mean" else total


def _sum(xp: Any, node: Node, *terms: Any) -> Any:
    return (rounded_once(_total) if len(terms) > 2 else _total)(xp, node, *terms)


def divide(xp: Any, a: Any, b: Any) -> Any:
    """Divide. Integers round towards zero."""
    if is_float(a):
        return xp.divide(a, b)
    floor = a // b
    return xp.where((floor < 0) & (floor * b != a), floor + 1, floor)


def _mod(xp: Any, node: Node, a: Any, b: Any) -> Any:
    if not node["fmod"]:
        return a % b
    if is_float(a):
        return xp.copysign(xp.abs(a) % xp.abs(b), a)
    rest = a % b
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _pow(xp: Any, node: Node, x: Any, exponent: Any) -> Any:
    if is_float(exponent) and not is_float(x):
        return xp.astype(xp.pow(xp.astype(x, "float64"), exponent), x.dtype)
    if not is_float(x):
        exponent = xp.astype(exponent, x.dtype)
    return xp.astype(xp.pow(x, exponent), x.dtype)


def _shift(xp: Any, node: Node, x: Any, places: Any) -> Any:
    shifts = {"LEFT": xp.bitwise_left_shift, "RIGHT": xp.bitwise_right_shift}
    return shifts[node["direction"]](x, places)


def _is_inf(xp: Any, node: Node, x: Any) -> Any:
    above, below = node["detect_positive"], node["detect_negative"]
    if above and below:
        return xp.isinf(x)
    return x == (math.inf if above else -math.inf if below else math.nan)


def _clip(xp: Any, node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    if node.opset < 11:
        low, high = node["min"], node["max"]
    return x if low is None and high is None else xp.clip(x, low, high)


def _activation(name: str) -> Operator:
    return Operator(lambda xp, node, x: hal.activate(x, name), Place.DEVICE)


def _relu(xp: Any, node: Node, x: Any) -> Any:
    return hal.activate(x, "relu") if is_float(x) else xp.maximum(x, 0)


def _gelu(xp: Any, node: Node, x: Any) -> Any:
    return hal.activate(x, {"none": "gelu", "tanh": "gelu_tanh"}[node["approximate"]])


def _composed(function: Callable[..., Any]) -> Operator:
    return Operator(rounded_once(function), Place.DEVICE)


def _is_training(node: Node) -> str | None:
    mode = node.input(2)
    if mode and (mode.array is None or mode.array.any()):
        return "it may be in training mode. Export the model for inference"
    return None


def _dropout(xp: Any, node: Node, x: Any, *unused: Any) -> Any:
    mask = node.outputs[-1] if len(node.outputs) > 1 else None
    return (x, xp.full(x.shape, 1, mask.dtype)) if mask else x


TABLE = {
    **{kind: _plain(name) for kind, name in _RENAMED.items()},
    "BitShift": Operator(_shift),
    "Cast": Operator(lambda xp, node, x: xp.astype(x, element_type(node["to"]))),
    "CastLike": Operator(lambda xp, node, x, like: xp.astype(x, like.dtype), unread=[1]),
    "Clip": Operator(_clip),
    "Div": Operator(lambda xp, node, a, b: divide(xp, a, b)),
    "Dropout": Operator(_dropout, unread=[1, 2], obstacle=_is_training),
    "Elu": _composed(lambda xp, node, x: xp.where(x < 0, xp.expm1(x) * node["alpha"], x)),
    "Erf": Operator(lambda xp, node, x: xp.astype(hal.erf(x), x.dtype), Place.DEVICE),
    "Gelu": Operator(_gelu, Place.DEVICE),
    "HardSigmoid": _composed(lambda xp, node, x: xp.clip(x * node["alpha"] + node["beta"], 0, 1)),
    "HardSwish": _activation("hardswish"),
    "IsInf": Operator(_is_inf),
    "LeakyRelu": Operator(lambda xp, node, x: xp.where(x < 0, x * node["alpha"], x), Place.DEVICE),
    "Max": Operator(_folded("maximum")),
    "Mean": Operator(rounded_once(_total)),
    "Min": Operator(_folded("minimum")),
    "Mod": Operator(_mod),
    "PRelu": Operator(lambda xp, node, x, slope: xp.where(x < 0, x * slope, x)),
    "Pow": Operator(_pow),
    "Relu": Operator(_relu, Place.DEVICE),
    "Sigmoid": _activation("sigmoid"),
    "Softplus": Operator(lambda xp, node, x: xp.logaddexp(x, 0), Place.DEVICE),
    "Sum": Operator(_sum),
    "Swish": Operator(
        lambda xp, node, x: hal.activate(x, "silu"),
        Place.DEVICE,
        obstacle=lambda node: node["alpha"] != 1,
    ),
    "Tanh": _activation("tanh"),
}
