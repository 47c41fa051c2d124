"""Linear layers of one input, such as attention's Q, K and V, as one wider layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hal_core.graph.graph import Graph, concatenation, layout_for, new_map
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import changed
from hal_core.graph.strides import plain

_TAKE_STRIDES = ("attention", "map", "join", "exit")


def merge_siblings(graph: Graph) -> bool:
    """Only where every user reads a slice of the columns as quickly as a whole result."""
    families: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.kind == "linear" and all(user.kind in _TAKE_STRIDES for user in node.users):
            x, w, bias, residual = node.inputs
            if residual is None and all(c is None or c.node.is_constant for c in (w, bias)):
                families[x, node.parameters["activation"], node.options].append(node)
    merged = [family for family in families.values() if len(family) > 1]
    for family in merged:
        _merge(graph, family)
    return bool(merged)


def _merge(graph: Graph, family: Sequence[Node]) -> None:
    first = family[0]
    w, bias = _joined(graph, [node.inputs[1] for node in family]), None
    if some := next((node.inputs[2] for node in family if node.inputs[2]), None):
        zero = graph.zero(some.node.layout)
        biases = [node.inputs[2] or Use(zero, node.whole.shape[-1:], (0,)) for node in family]
        bias = _joined(graph, biases)
    layout = layout_for(first.whole._replace(shape=(*first.whole.shape[:-1], w.shape[0])))
    wide = changed(first, layout, {1: w, 2: bias})
    wide.origins = tuple(origin for node in family for origin in node.origins)
    whole, start = graph.add(wide, first).whole, 0
    for node in family:
        shape = node.whole.shape
        columns = Use(whole.node, shape, plain(shape, whole.strides), start)
        node.become(new_map("copy", [columns], node.layout))
        node.origins, start = (), start + shape[-1]


def _joined(graph: Graph, parts: Sequence[Use]) -> Use:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    layout = layout_for(parts[0]._replace(shape=shape), dtype)
    return graph.add(concatenation(parts, 0, layout)).whole
