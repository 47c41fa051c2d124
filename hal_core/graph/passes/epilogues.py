"""A product does the bias, residual sum, activation and quantisation that follow it."""

from __future__ import annotations

from hal_core.contract._arrays import is_float
from hal_core.contract.operations.linear import LINEAR
from hal_core.graph.calls import ACTIVATIONS
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.integers import INTEGER_KINDS, PLACES, PRODUCTS, dequantized, factor
from hal_core.graph.passes.matching import (
    Absorption,
    absorptions,
    along,
    changed,
    channel_axis,
    product_inputs,
)

_PRODUCTS = (*PRODUCTS, *INTEGER_KINDS)


def fuse_epilogues(graph: Graph) -> bool:
    """The product moves to the map's place, by when its residual has been computed too."""
    has_changed = False
    for node in graph.nodes:
        if node.function in ("add", "quantize") or node.function in ACTIVATIONS:
            for found in absorptions(node, _PRODUCTS):
                if fused := _fused(node, found):
                    node.become(fused, [found.producer])
                    node.options = found.producer.options
                    has_changed = True
                    break
    return has_changed


def _fused(node: Node, found: Absorption) -> Node | None:
    product, others, layout, _ = found
    if not is_float(product.dtype):
        return None
    if node.function == "quantize":
        return _quantized(node, found)
    if product.parameters["activation"] or any(x.dtype != node.dtype for x in node.inputs):
        return None
    if not others:
        return changed(product, layout, {}, activation=node.function)
    (x, w, bias, residual), (addend,) = product_inputs(product), others
    if type(addend) is not Use or residual is not None:
        return None
    vector = along(addend, [channel_axis(product)]) if len(w.shape) > 1 else None
    if vector and bias is None:
        return changed(product, layout, {2: vector})
    if addend.compact() != addend:
        return None  # A residual that is broadcast would be copied out in full.
    if product.kind in INTEGER_KINDS and (narrow := dequantized(addend)):
        places = (PLACES[name] for name in ("residual", "residual_scale", "residual_zero"))
        return changed(product, layout, dict(zip(places, narrow, strict=True)))
    if product.kind != "matmul":
        return changed(product, layout, {3: addend})
    if len(w.shape) != 2:
        return None
    return Node("linear", layout, (x, w.permuted((1, 0)), bias, addend), LINEAR, product.parameters)


def _quantized(node: Node, found: Absorption) -> Node | None:
    scale, zero = map(factor, found.others)
    is_fit = found.producer.kind in INTEGER_KINDS and not found.place and node.dtype.itemsize == 1
    if not (is_fit and scale and zero and scale.dtype == found.producer.dtype):
        return None
    inputs = {PLACES["y_scale"]: scale, PLACES["y_zero"]: zero}
    return changed(found.producer, found.layout, inputs, y_dtype=node.dtype.name)
