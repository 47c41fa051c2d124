"""One way, and the cheapest, to say what can be said in several."""

from __future__ import annotations

from typing import Any

from hal_core.contract._arrays import is_float
from hal_core.contract.operations.linear import LINEAR
from hal_core.contract.operations.quantized_linear import QUANTIZED_LINEAR
from hal_core.graph.graph import Graph, concatenation, new_map
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.passes.matching import cut_in_two
from hal_core.graph.strides import plain

_LINEAR = {"matmul": LINEAR, "quantized_matmul": QUANTIZED_LINEAR}
_POWERS: dict[float, Any] = {1: "copy", 2: "square", 3: lambda x: x * x * x, -1: "reciprocal"}


def respell(graph: Graph) -> bool:
    """Powers, products by constant matrices, and concatenations that could copy less."""
    has_changed = False
    joins: dict[tuple[Any, ...], Node] = {}
    for node in graph.nodes:
        other = None
        if node.function in ("pow", "multiply") and is_float(node.dtype):
            other = _power(node)
        elif node.kind in _LINEAR:
            other = _linear(node)
        elif node.kind == "join" and len(node.inputs) == 1:
            other = new_map("copy", node.inputs, node.layout)
        elif node.kind == "join" and not node.in_place:
            key = node.parameters["axis"], node.dtype, *node.inputs
            other, joins[key] = _extension(node, joins.get(key[:-1])) or _reunion(node), node
        if other is not None:
            node.become(other)
            has_changed = True
    return has_changed


def _power(node: Node) -> Node | None:
    x, exponent = node.inputs
    if node.function == "multiply":
        function = "square" if x == exponent else None
    else:
        function = _POWERS.get(float(exponent.value)) if type(exponent) is Number else None
    return new_map(function, [x], node.layout) if function and x.dtype == node.dtype else None


def _linear(node: Node) -> Node | None:
    x, w, bias, *rest = node.inputs
    rank = len(w.shape)
    is_one_matrix = 2 <= rank <= len(x.shape) and x.shape[:-1] == node.whole.shape[:-1]
    if not (w.node.is_constant and is_one_matrix and w.size) or any(w.strides[:-2]):
        return None
    inputs = x, w.permuted((rank - 1, rank - 2)), bias, *(rest or [None])
    operation = _LINEAR[node.kind]
    return Node(operation.name, node.layout, inputs, operation, node.parameters)


def _extension(node: Node, earlier: Node | None) -> Node | None:
    """The earlier one can then lie inside it, as in a DenseNet, and nothing is copied twice."""
    if earlier is None or len(node.inputs) < 3:
        return None
    start: Use = earlier.whole
    windows = (
        (start.shape, plain(start.shape, node.whole.strides), 0),
        node.parameters["windows"][-1],
    )
    parameters = node.parameters | {"windows": windows}
    return Node("join", node.layout, (start, node.inputs[-1]), parameters=parameters)


def _reunion(node: Node) -> Node | None:
    """Join slices that were neighbours, as in YOLO, so that their source can lie inside it."""
    axis, parts = node.parameters["axis"], node.inputs[:1]
    for use in node.inputs[1:]:
        last = parts[-1]
        shape = (*use.shape[:axis], last.shape[axis] + use.shape[axis], *use.shape[axis + 1 :])
        both = last._replace(shape=shape)
        if use.node is last.node and cut_in_two(both, axis, last.shape[axis]) == (last, use):
            parts[-1] = both
        else:
            parts.append(use)
    if len(parts) == len(node.inputs):
        return None
    if len(parts) == 1:
        return new_map("copy", parts, node.layout)
    return concatenation(parts, axis, node.layout)
