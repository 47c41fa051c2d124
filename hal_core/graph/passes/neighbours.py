"""The same map of neighbouring slices, such as the rotation of queries and of keys, as one map."""

from __future__ import annotations

from typing import Any

from hal_core.graph.graph import Graph, layout_for, new_map
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import cut_in_two


def merge_neighbours(graph: Graph) -> bool:
    """Only for attention and copies, which read a slice as quickly as a whole result."""
    earlier: dict[Any, Node] = {}
    has_changed = False
    for node in list(graph.nodes):
        if node.kind == "map" and all(x.kind in ("attention", "join", "exit") for x in node.users):
            sources = [x.node if type(x) is Use else x for x in node.inputs]
            first = earlier.setdefault((node.dtype, len(node.whole.shape), *sources), node)
            if first is not node and first.formula == node.formula and not node.is_copy:
                has_changed |= any(
                    _merge(graph, first, node, n) for n in range(len(node.whole.shape))
                )
    return has_changed


def _merge(graph: Graph, first: Node, second: Node, axis: int) -> bool:
    shape = list(first.whole.shape)
    length, shape[axis] = shape[axis], shape[axis] + second.whole.shape[axis]
    inputs = []
    for a, b in zip(first.inputs, second.inputs, strict=True):
        if type(a) is Use:
            both = Use(a.node, tuple(shape), a.strides, a.offset)
            if cut_in_two(both, axis, length) != (a, b):
                return False
        inputs.append(both if type(a) is Use else a)
    layout = layout_for(first.whole._replace(shape=tuple(shape)), order=first.layout.order)
    merged = Node("map", layout, inputs, function=first.function, formula=first.formula)
    merged.options, merged.origins = first.options, first.origins + second.origins
    parts = cut_in_two(graph.add(merged, first).whole, axis, length)
    for node, part in zip((first, second), parts, strict=True):
        node.become(new_map("copy", [part], node.layout))
        node.origins = ()
    return True
