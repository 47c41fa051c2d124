"""A product does the bias, residual sum and activation that follow it."""

from __future__ import annotations

from hal_core.contract.operations.linear import LINEAR
from hal_core.graph.calls import ACTIVATIONS
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import Absorption, absorptions, along, changed, channel_axis

_PRODUCTS = ("conv", "linear", "matmul")


def fuse_epilogues(graph: Graph) -> bool:
    """The product moves to the map's place, by when its residual has been computed too."""
    has_changed = False
    for node in graph.nodes:
        if node.function == "add" or node.function in ACTIVATIONS:
            for found in absorptions(node, _PRODUCTS):
                if fused := _fused(node, found):
                    node.become(fused, [found.producer])
                    has_changed = True
                    break
    return has_changed


def _fused(node: Node, found: Absorption) -> Node | None:
    product, others, layout, _ = found
    if product.parameters["activation"] or any(x.dtype != node.dtype for x in node.inputs):
        return None
    if not others:
        return changed(product, layout, {}, activation=node.function)
    (x, w, bias, *residual), (addend,) = product.inputs, others
    if type(addend) is not Use or any(residual):
        return None
    vector = along(addend, [channel_axis(product)]) if len(w.shape) > 1 else None
    if vector and bias is None:
        return changed(product, layout, {2: vector})
    if addend.compact() != addend:
        return None  # A residual that is broadcast would be copied out in full.
    if product.kind != "matmul":
        return changed(product, layout, {3: addend})
    if len(w.shape) != 2:
        return None
    return Node("linear", layout, (x, w.permuted((1, 0)), bias, addend), LINEAR, product.parameters)
