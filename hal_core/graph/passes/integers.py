"""Work between a `dequantize` and a `quantize`, done on the 8-bit integers themselves."""

from __future__ import annotations

import math
from typing import Any

from hal_core.contract._arrays import as_dtype
from hal_core.contract.operations._quantized import INPUTS
from hal_core.contract.operations.quantized_conv import QUANTIZED_CONV
from hal_core.contract.operations.quantized_linear import QUANTIZED_LINEAR
from hal_core.contract.operations.quantized_matmul import QUANTIZED_MATMUL
from hal_core.graph.graph import Graph, layout_for, new_map
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.passes.matching import along, changed, channel_axis, product_inputs, seen_from

PRODUCTS = {"conv": QUANTIZED_CONV, "linear": QUANTIZED_LINEAR, "matmul": QUANTIZED_MATMUL}
INTEGER_KINDS = tuple(operation.name for operation in PRODUCTS.values())
PLACES = {name: place for place, name in enumerate(INPUTS)}

_FLOAT32 = as_dtype("float32")
_MOST_TERMS = 2**31 // 255**2  # A longer sum might overflow int32.


def find_integer_work(graph: Graph) -> bool:
    """Products, max pools, and the scaling of a product's int32 sums. Epilogues come later."""
    has_changed = False
    for node in list(graph.nodes):
        other, absorbed = None, list[Node]()
        if node.kind in PRODUCTS:
            other = _product(node)
        elif node.kind == "max_pool":
            other = _pool(graph, node)
        elif node.function == "quantize":
            other = _round_trip(node)
        elif node.function == "multiply" and node.dtype == _FLOAT32:
            other, absorbed = _scaled_sums(node)
        if other is not None:
            node.become(other, absorbed)
            has_changed = True
        if node.kind in INTEGER_KINDS:
            node.inputs[4:] = [_plain(graph, x) for x in node.inputs[4:]]
    return has_changed


def dequantized(use: Any, axes: tuple[int, ...] = ()) -> tuple[Use, Any, Any] | None:
    """Return the 8-bit integers behind a view, with a scale and zero point along these axes."""
    if type(use) is not Use or use.node.function != "dequantize" or use.dtype != _FLOAT32:
        return None
    q, *factors = map(use.through, use.node.inputs)
    scale, zero = (factor(x, axes) for x in factors)
    is_fit = type(q) is Use and q.dtype.itemsize == 1 and scale and scale.dtype == _FLOAT32
    return (q, scale, zero) if is_fit and zero else None


def factor(operand: Any, axes: tuple[int, ...] = ()) -> Use | Number | None:
    """Return a map's operand as one number, or as one for each place on an axis; else None."""
    return operand if type(operand) is Number else along(operand, ()) or along(operand, axes)


def _plain(graph: Graph, operand: Any) -> Any:
    """Entries are faster for a number than for a tensor, and faster yet without a zero point."""
    if type(operand) is Use and operand.node.is_constant:
        use = operand

        def uniform() -> Number | None:
            values = graph.constants.read(use).ravel()
            return Number.of(values[0], use.dtype) if (values == values[0]).all() else None

        operand = use.node.number or graph.constants.fact(use.node, use[1:], uniform) or use
    is_zero = type(operand) is Number and operand.dtype.kind in "iu" and not operand.value
    return None if is_zero else operand


def _product(node: Node) -> Node | None:
    x, w, bias, residual = product_inputs(node)
    is_matmul = node.kind == "matmul"
    if is_matmul and min(len(x.shape), len(w.shape)) < 2:
        return None
    terms = w.shape[-2] if is_matmul else math.prod(w.shape[1:])
    data, weights = dequantized(x), dequantized(w, (len(w.shape) - 1 if is_matmul else 0,))
    if not (data and weights and terms <= _MOST_TERMS):
        return None
    inputs = data[0], weights[0], bias, residual, *data[1:], *weights[1:], *[None] * 4
    operation, parameters = PRODUCTS[node.kind], node.parameters | {"y_dtype": "int8"}
    return Node(operation.name, node.layout, inputs, operation, parameters)


def _is_positive(scale: Use | Number) -> bool:
    """Say whether a scale is known to keep its integers apart, and in their order."""
    return type(scale) is Number and bool(1e-30 < scale.value < 1e30)


def _pool(graph: Graph, node: Node) -> Node | None:
    found = dequantized(node.inputs[0])
    if not (found and _is_positive(found[1])):
        return None
    layout = layout_for(node.whole, found[0].dtype, node.layout.order)
    pooled = changed(node, layout, {0: found[0]})
    pooled.origins, node.origins = node.origins, (("dequantize", node.origins[-1][1]),)
    other = new_map("copy", [graph.add(pooled, node).whole], node.layout)
    other.inputs += [x if type(x) is Number else x.broadcast(node.whole.shape) for x in found[1:]]
    other.function, other.formula = "dequantize", node.inputs[0].node.formula
    return other


def _round_trip(node: Node) -> Node | None:
    found = dequantized(node.inputs[0])
    is_same = found and found[1:] == tuple(map(factor, node.inputs[1:]))
    if found and is_same and _is_positive(found[1]):
        return new_map("copy", [found[0]], node.layout)
    return None


def _scaled_sums(node: Node) -> tuple[Node | None, list[Node]]:
    """Dynamic quantisation converts the sums to float32, and then multiplies by both scales."""
    for place, use in enumerate(node.inputs):
        outer = type(use) is Use and use.node.function == "copy" and seen_from(node, place)
        inner = outer and use.node.inputs[0].dtype.name == "int32" and seen_from(use.node, 0)
        if not (outer and inner and inner.producer.kind in INTEGER_KINDS):
            continue
        product, sums, (scale,) = inner.producer, use.node.inputs[0], outer.others
        if sums != product.whole or use.dtype != _FLOAT32 or scale.dtype != _FLOAT32:
            continue
        axes = (channel_axis(product),) if len(product.inputs[1].shape) > 1 else ()
        pairs = [(Number.of(1, _FLOAT32), scale)]
        if type(scale) is Use and scale.node.function == "multiply":
            both = [scale.through(x) for x in scale.node.inputs]
            is_fit = all(x and x.dtype == _FLOAT32 for x in both)
            # The weights' own scale is a constant, which lets their layers be merged.
            both.sort(key=lambda x: type(x) is not Use or x.node.is_constant)
            pairs[:0] = [(both[0], both[1])] * is_fit
        for first, second in pairs:
            if (of_x := factor(first)) and (of_w := factor(second, axes)):
                scales = {PLACES["x_scale"]: of_x, PLACES["w_scale"]: of_w}
                return changed(product, outer.layout, scales), [product, use.node]
    return None, []
