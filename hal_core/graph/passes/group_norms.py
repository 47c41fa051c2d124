"""A group norm that arrives as exporters write it: on flattened groups, and then scaled."""

from __future__ import annotations

from typing import Any

from hal_core.contract._promotion import computed_in
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import along, changed, reshaped


def restore_group_norms(graph: Graph) -> bool:
    """The norm then sees the images, which can stay channels last, and takes its gain and shift."""
    has_changed = False
    for node in graph.nodes:
        if node.function in ("multiply", "add"):
            for use, other in (node.inputs, node.inputs[::-1]):
                if found := _on_images(graph, node, use, other):
                    node.become(found, [use.node])
                    has_changed = True
                    break
    return has_changed


def _on_images(graph: Graph, node: Node, use: Any, other: Any) -> Node | None:
    if type(use) is not Use or use.node.kind != "group_norm" or not 2 < len(use.shape) < 6:
        return None
    if not (use.size and (vector := along(other, [1]))):
        return None
    norm, (x, gain, shift) = use.node, use.node.inputs
    is_fit = (
        not norm.is_constant
        and len(norm.users) == 1
        and norm.parameters["layout"] == "channels_first"
        and node.dtype == norm.dtype
        and vector.dtype in (norm.dtype, computed_in(norm.dtype))
        and use.shape[0] == x.shape[0]
        and use == reshaped(norm.whole, use.shape)
        and use.shape[1] % int(norm.parameters["groups"]) == 0
        and _is_all(graph, shift, 0)
    )
    if not (is_fit and (images := reshaped(x, use.shape))):
        return None
    if node.function == "add" and (gain is None or gain.shape == vector.shape):
        return changed(norm, node.layout, {0: images, 2: vector})
    if node.function == "multiply" and _is_all(graph, gain, 1):
        return changed(norm, node.layout, {0: images, 1: vector, 2: None})
    return None


def _is_all(graph: Graph, use: Use | None, value: int) -> bool:
    if use is None or not use.node.is_constant:
        return use is None
    key = "all", value, use[1:]
    return graph.constants.fact(use.node, key, lambda: all(graph.constants.read(use) == value))
