"""Running a float32 graph in half precision.

The caller's data and the weights of layers are narrowed, and so is whatever meets them. Shapes,
positions and masks stay float32 until then, since half precision would round or overflow them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from hal_core.integrations.onnx.graph import DType, Graph, Node, Operator, Place, Value
from hal_core.integrations.onnx.namespaces import HOST

_FLOAT32 = np.dtype("float32")
_LAYERS = frozenset(["Conv", "ConvTranspose", "Gather", "Gemm", "MatMul"])
_NORMS = frozenset(f"{n}Normalization" for n in ("Batch", "Group", "Instance", "Layer", "RMS"))


def _narrow(xp: Any, node: Node, x: Any) -> Any:
    """Convert so that a mask's lowest float stays finite, and a small epsilon above zero."""
    if x is None:
        return None
    dtype = node["dtype"]
    limits = ml_dtypes.finfo(dtype)
    if xp is HOST:
        x = np.where(
            x == 0, x, np.copysign(np.maximum(abs(x), float(limits.smallest_subnormal)), x)
        )
    bounded = xp.clip(x, float(limits.min), float(limits.max))
    return xp.astype(xp.where(xp.isinf(x), x, bounded), dtype)


# None is what a branch that was not taken leaves.
_NARROW = Operator(_narrow)
_CONVERT = Operator(lambda xp, node, x: None if x is None else xp.astype(x, node["dtype"]))


def in_half_precision(graph: Graph, dtype: DType) -> Graph:
    """Return a graph with the same inputs, and with outputs of the same types."""
    nodes: list[Node] = []
    data = {value for value in graph.inputs if value.dtype == _FLOAT32 and value.array is None}
    halves: dict[Value | None, Value] = {}
    converted: dict[tuple[Value, DType, Value | None], Value] = {}

    def convert(value: Value, wanted: DType, operator: Operator, user: Node | None) -> Value:
        guard = user.guard if user and value.array is None else None
        if (key := (value, wanted, guard)) not in converted:
            converted[key] = y = Value(wanted)
            name = user.name if user else "output"
            nodes.append(Node("Cast", name, operator, [value], [y], {"dtype": wanted}, guard=guard))
        return converted[key]

    def narrow(value: Value, user: Node) -> Value:
        return halves.get(value) or convert(
            value, dtype, _CONVERT if value in data else _NARROW, user
        )

    def wide(value: Value, user: Node | None) -> Value:
        return convert(halves[value], _FLOAT32, _CONVERT, user) if value in halves else value

    for node in graph.nodes:
        operator = node.operator
        floats = [n for n, v in enumerate(node.inputs) if v and v.dtype == _FLOAT32]
        read = [n for n in floats if n not in operator.host and n not in operator.unread]
        inputs: list[Any] = list(node.inputs)
        is_half = any(inputs[n] in halves or inputs[n] in data for n in read) or (
            node.kind in _LAYERS and any(_is_weight(inputs[n]) for n in read)
        )
        is_half &= _can_narrow(node)
        for n in floats:
            if is_half and n in read and not (n and node.kind in _NORMS):
                inputs[n] = narrow(inputs[n], node)
            elif node.kind in ("Shape", "Size"):
                inputs[n] = halves.get(inputs[n], inputs[n])
            else:
                inputs[n] = wide(inputs[n], node)
        if is_half and node.kind in ("Cast", "CastLike") and _makes_float32(node):
            halves[node.outputs[0]] = inputs[0]
            continue
        outputs, attributes = list(node.outputs), dict(node.attributes)
        if node["body"]:
            attributes["body"] = in_half_precision(node["body"], dtype)
        for n, value in enumerate(outputs):
            if is_half and value and value.dtype == _FLOAT32:
                outputs[n] = halves[value] = Value(dtype)
        nodes.append(replace(node, inputs=inputs, outputs=outputs, attributes=attributes))
    return Graph(graph.inputs, [wide(value, None) for value in graph.outputs], nodes)


def _makes_float32(node: Node) -> bool:
    return any(value and value.dtype == _FLOAT32 for value in node.outputs)


def _is_weight(value: Value) -> bool:
    return value.array is not None and value.array.ndim > 1 and min(value.array.shape[:2]) > 1


def _can_narrow(node: Node) -> bool:
    """Leave out what runs on the host, takes coordinates, or names its own types."""
    on_device = node.operator.place in (Place.ANYWHERE, Place.DEVICE)
    return on_device and not any(word in node.kind for word in ("Quantize", "Dequantize", "Grid"))
