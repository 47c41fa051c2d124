"""Running a float32 graph in half precision.

The caller's data and the weights of layers are narrowed, and so is whatever meets them. Shapes,
positions and masks stay float32 until then, since half precision would round or overflow them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from hal_core.integrations.onnx.graph import DType, Graph, Node, Operator, Place, Value, words
from hal_core.integrations.onnx.namespaces import HALVES, HOST

_FLOAT32 = np.dtype("float32")
_LAYERS = words("Conv ConvTranspose Gather Gemm MatMul")
_NORMS = frozenset(f"{n}Normalization" for n in ("Batch", "Group", "Instance", "Layer", "RMS"))
_SUMS = words("ReduceL1 ReduceSum ReduceSumSquare")
_ARITHMETIC = words("Add Clip Div Log Max Mul Neg Pow Reciprocal Sqrt Sub")


def _narrow(xp: Any, node: Node, x: Any) -> Any:
    """Convert so that a mask's lowest float stays finite, and a small epsilon above zero."""
    dtype = node["dtype"]
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call, unused-ignore]
    if xp is HOST:
        x = np.where(
            x == 0, x, np.copysign(np.maximum(abs(x), float(limits.smallest_subnormal)), x)
        )
    bounded = xp.clip(x, float(limits.min), float(limits.max))
    return xp.astype(xp.where(xp.isinf(x), x, bounded), dtype)


_NARROW = Operator(_narrow)
_CONVERT = Operator(lambda xp, node, x: xp.astype(x, node["dtype"]))


def _cast(operator: Operator, x: Value, y: Value, name: str, guard: Value | None) -> Node:
    return Node("Convert", name, operator, [x], [y], {"dtype": y.dtype}, guard=guard)


def in_half_precision(graph: Graph, dtype: DType) -> Graph:
    """Return a graph with the same inputs, and with outputs of the same types."""
    nodes: list[Node] = []
    data = {value for value in graph.inputs if value.dtype == _FLOAT32 and value.array is None}
    halves: dict[Value | None, Value] = {}
    converted: dict[Value, Value] = {}
    makers = {value: node for node in graph.nodes for value in node.outputs}
    exact = _leading_to_shapes(graph)

    def convert(x: Value, wanted: DType, operator: Operator, name: str) -> Value:
        if x not in converted:
            converted[x], guard = Value(wanted), makers[x].guard if x in makers else None
            nodes.append(_cast(operator, x, converted[x], name, guard))
        return converted[x]

    def narrow(x: Value, user: Node) -> Value:
        operator = _CONVERT if x in data or user.kind in _LAYERS else _NARROW
        return halves.get(x) or convert(x, dtype, operator, user.name)

    def wide(x: Value) -> Value:
        return convert(halves[x], _FLOAT32, _CONVERT, makers[x].name) if x in halves else x

    for node in graph.nodes:
        operator = node.operator
        floats = [n for n, v in enumerate(node.inputs) if v and v.dtype == _FLOAT32]
        read = [n for n in floats if n not in operator.host and n not in operator.unread]
        inputs: list[Any] = list(node.inputs)
        is_half = any(inputs[n] in halves or inputs[n] in data for n in read) or (
            node.kind in _LAYERS and any(_is_weight(inputs[n]) for n in read)
        )
        is_half &= _can_narrow(node) and exact.isdisjoint(node.outputs)
        for n in floats:
            if is_half and n in read and not (n and node.kind in _NORMS):
                inputs[n] = narrow(inputs[n], node)
            elif node.kind in ("Shape", "Size"):
                inputs[n] = halves.get(inputs[n], inputs[n])
            else:
                inputs[n] = wide(inputs[n])
        if is_half and node.kind in ("Cast", "CastLike") and _makes_float32(node):
            halves[node.outputs[0]] = inputs[0]
            continue
        outputs, attributes = list(node.outputs), dict(node.attributes)
        if node["body"]:
            attributes["body"] = in_half_precision(node["body"], dtype)
        for n, value in enumerate(outputs):
            if is_half and value and value.dtype == _FLOAT32:
                outputs[n] = halves[value] = Value(dtype)
                makers[outputs[n]] = node
        nodes.append(replace(node, inputs=inputs, outputs=outputs, attributes=attributes))
    return Graph(graph.inputs, [*map(wide, graph.outputs)], nodes)


def with_wide_sums(graph: Graph) -> Graph:
    """Keep a half-precision sum, and the arithmetic on it, in float32 as ONNX Runtime does.

    Such a sum may overflow or lose its small terms, although its root, quotient or logarithm fits.
    """
    nodes: list[Node] = []
    wide: dict[Value | None, Value] = {}

    def cast(x: Value, y: Value, node: Node) -> Value:
        nodes.append(_cast(_CONVERT, x, y, node.name, node.guard))
        return y

    for node in graph.nodes:
        y = node.outputs[0]
        follows = node.kind in _ARITHMETIC and not wide.keys().isdisjoint(node.inputs)
        if y and y.dtype in HALVES and (follows or node.kind in _SUMS):
            inputs = [
                wide.get(x) or cast(x, Value(_FLOAT32), node) if x and x.dtype in HALVES else x
                for x in node.inputs
            ]
            wide[y] = Value(_FLOAT32)
            nodes.append(replace(node, inputs=inputs, outputs=[wide[y]]))
            cast(wide[y], y, node)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def _leading_to_shapes(graph: Graph) -> set[Value]:
    """Return the results of the plain arithmetic that sizes and scales come from."""
    wanted: set[Value | None] = set()
    exact: set[Value] = set()
    for node in reversed(graph.nodes):
        operator, inputs = node.operator, list(enumerate(node.inputs))
        if operator.place is Place.ANYWHERE and not wanted.isdisjoint(node.outputs):
            exact.update(filter(None, node.outputs))
            wanted.update(x for n, x in inputs if x and n not in operator.unread)
        wanted.update(x for n, x in inputs if x and n in operator.host)
    return exact


def _makes_float32(node: Node) -> bool:
    return any(value and value.dtype == _FLOAT32 for value in node.outputs)


def _is_weight(value: Value) -> bool:
    return value.array is not None and value.array.ndim > 1 and min(value.array.shape[:2]) > 1


def _can_narrow(node: Node) -> bool:
    """Leave out what runs on the host, takes coordinates, or names its own types."""
    on_device = node.operator.place in (Place.ANYWHERE, Place.DEVICE)
    return on_device and not any(word in node.kind for word in ("Quantize", "Dequantize", "Grid"))
