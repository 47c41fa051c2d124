"""Exporters' usual runs of nodes as one node each, so that a new length has fewer to trace.

Only the time of a trace depends on this: `hal.jit` fuses these and other spellings by itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hal_core.integrations.onnx.graph import Graph, Node, Operator, Value
from hal_core.integrations.onnx.namespaces import axis_of
from hal_core.integrations.onnx.operators import TABLE

_Test = Callable[[Any], bool]


class _Weight(NamedTuple):
    name: str
    ndim: int
    test: _Test = lambda array: True


class _Made(NamedTuple):
    """A node's output. Each input is one too, or a weight, or the name of any value."""

    kind: str
    inputs: tuple[Any, ...]
    test: _Test = lambda node: True


class _Idiom(NamedTuple):
    pattern: _Made
    kind: str
    inputs: str
    attributes: Callable[[dict[str, Any]], dict[str, Any]]
    """Of the new node, given the weights' arrays by name."""


def _made(kind: str, *inputs: Any) -> _Made:
    return _Made(kind, inputs)


def _number(wanted: float) -> _Weight:
    return _Weight("", 0, lambda array: bool(array == np.float32(wanted)))


def _row_mean(x: Any) -> _Made:
    return _Made("ReduceMean", (x,), lambda node: node["axes"] == (-1,) and node["keepdims"])


def _one_size(xp: Any, node: Node, x: Any) -> Any:
    return np.array([x.shape[axis_of(node["axis"], x.ndim)]], np.int64)


def _axis(found: dict[str, Any]) -> dict[str, Any]:
    return {"axis": int(found["axis"])}


_OPERATORS = TABLE | {"Shape": Operator(_one_size, unread=[0])}

_DISTANCE = _made("Sub", "x", _row_mean("x"))
_VARIANCE = _row_mean(_made("Pow", _DISTANCE, _number(2)))
_EPSILON = _Weight("epsilon", 0, lambda array: bool(0 <= array < math.inf))
_NORMALISED = _made("Div", _DISTANCE, _made("Sqrt", _made("Add", _VARIANCE, _EPSILON)))
_ONE_PLUS_ERF = _made("Add", _made("Erf", _made("Div", "x", _number(2**0.5))), _number(1))
_SHAPE = _Made("Shape", ("x",), lambda node: not node["start"] and node["end"] is None)
_SIZE = _made("Gather", _SHAPE, _Weight("axis", 0))
_FIRST_AXIS = _Weight("", 1, lambda array: array.tolist() == [0])

_IDIOMS = (
    _Idiom(
        _made("Add", _made("Mul", _NORMALISED, _Weight("gain", 1)), _Weight("bias", 1)),
        "LayerNormalization",
        "x gain bias",
        lambda found: {"axis": -1, "epsilon": float(found["epsilon"])},
    ),
    _Idiom(
        _made("Mul", _made("Mul", "x", _ONE_PLUS_ERF), _number(0.5)),
        "Gelu",
        "x",
        lambda found: {"approximate": "none"},
    ),
    _Idiom(
        _made("Add", _made("MatMul", "x", _Weight("w", 2)), _Weight("bias", 1)),
        "Gemm",
        "x w bias",
        lambda found: {"alpha": 1.0, "beta": 1.0},
    ),
    _Idiom(_Made("Unsqueeze", (_SIZE,), lambda node: node["axes"] == (0,)), "Shape", "x", _axis),
    _Idiom(_made("Unsqueeze", _SIZE, _FIRST_AXIS), "Shape", "x", _axis),
)


def with_idioms_joined(graph: Graph) -> Graph:
    """Return an equal graph. The nodes that nothing needs any more are left for the schedule."""
    matcher = _Matcher(graph)
    return replace(graph, nodes=[matcher.joined(node) for node in graph.nodes])


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._fed = set(graph.inputs)
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        self._users = Counter([*graph.outputs, *(x for n in graph.nodes for x in n.inputs)])

    def joined(self, node: Node) -> Node:
        y = node.outputs[0]
        # A half type is rounded after each node, and integers have no such operators.
        if y is None or (y.dtype != "float32" and node.kind != "Unsqueeze"):
            return node
        for pattern, kind, inputs, attributes in _IDIOMS:
            found: dict[str, Value] = {}
            if self._matches(y, pattern, found):
                return replace(
                    node,
                    kind=kind,
                    name=self._makers[found.get("product", y)].name,  # Where the time goes.
                    operator=_OPERATORS[kind],
                    inputs=[found[name] for name in inputs.split()],
                    attributes=attributes({name: x.array for name, x in found.items()}),
                )
        return node

    def _matches(self, value: Any, pattern: Any, found: dict[str, Value]) -> bool:
        if type(pattern) is str:
            return found.setdefault(pattern, value) is value
        if type(pattern) is _Weight:
            found[pattern.name], array = value, None if value in self._fed else value.array
            return array is not None and array.ndim == pattern.ndim and pattern.test(array)
        node = self._makers.get(value)
        if node is None or node.kind != pattern.kind or not pattern.test(node):
            return False
        if len(node.inputs) != len(pattern.inputs) or None in node.inputs:
            return False
        if node.kind == "MatMul":
            if self._users[value] > 1:
                return False  # It would be computed twice.
            found["product"] = value
        for inputs in [node.inputs, node.inputs[::-1]][: 1 + (node.kind in ("Add", "Mul"))]:
            trial = found.copy()
            if all(map(self._matches, inputs, pattern.inputs, [trial] * len(inputs))):
                found.update(trial)
                return True
        return False
