"""Two views of one tensor that are joined, as in a rotary embedding, read as a single view."""

from __future__ import annotations

import numpy as np

from hal_core.graph.graph import Graph, layout_as, new_map
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import operands_of, seen_from
from hal_core.graph.strides import plain


def read_halves_together(graph: Graph) -> bool:
    """The join becomes a map with an axis of size 2, and the maps after it take on that shape."""
    split: set[Node] = set()
    for node in graph.nodes:
        other = None
        if node.kind == "join" and len(node.inputs) == 2 and not node.in_place:
            other = _as_map(graph, node)
        elif node.kind == "map" and split:
            other = _in_shape_of(node, split)
        if other is not None:
            node.become(other)
            split.add(node)
    return bool(split)


def _as_map(graph: Graph, node: Node) -> Node | None:
    negated = [operands_of(use, "negative") for use in node.inputs]
    first, second = ((*found, use)[0] for found, use in zip(negated, node.inputs, strict=True))
    if first[:3] != second[:3] or first.dtype != node.dtype or node.dtype.kind in "ub":
        return None
    if any(user.kind != "map" for user in node.users):
        return None
    axis, whole = node.parameters["axis"], node.whole
    shape = (*first.shape[:axis], 2, *first.shape[axis:])

    def halves(use: Use, distance: int) -> Use:
        strides = (*use.strides[:axis], distance, *use.strides[axis:])
        return Use(use.node, shape, plain(shape, strides), use.offset)

    signs = np.array([-1 if found else 1 for found in negated], node.dtype)
    constant = graph.keep(graph.constants.array(node.layout.device, signs, node.dtype))
    factor = halves(Use(constant, first.shape, (0,) * len(first.shape)), 1)
    layout = layout_as(halves(whole, first.shape[axis] * whole.strides[axis]))
    return new_map("multiply", [halves(first, second.offset - first.offset), factor], layout)


def _in_shape_of(node: Node, split: set[Node]) -> Node | None:
    for place, use in enumerate(node.inputs):
        if type(use) is Use and use.node in split and (found := seen_from(node, place)):
            inputs = [*found.others[:place], use.node.whole, *found.others[place:]]
            return Node("map", found.layout, inputs, function=node.function, formula=node.formula)
    return None
