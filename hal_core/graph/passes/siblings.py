"""Linear layers of one input, such as attention's Q, K and V, as one wider layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hal_core.graph.graph import Graph, concatenation, layout_for, new_map
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.integers import PLACES
from hal_core.graph.passes.matching import changed
from hal_core.graph.strides import plain

_TAKE_STRIDES = ("attention", "map", "join", "exit")
_BY_OUTPUT = {"linear": (1, 2), "quantized_linear": (1, 2, PLACES["w_scale"], PLACES["w_zero"])}
"""The inputs that have a row or a value for each output."""


def merge_siblings(graph: Graph) -> bool:
    """Only where every user reads a slice of the columns as quickly as a whole result."""
    families: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        places = _BY_OUTPUT.get(node.kind)
        if not places or node.inputs[3] or any(x.kind not in _TAKE_STRIDES for x in node.users):
            continue
        own = [node.inputs[place] for place in places]
        if all(type(x) is not Use or x.node.is_constant for x in own):
            common = [x for place, x in enumerate(node.inputs) if place not in places]
            # Biases may be joined only if they count in the same unit.
            types = own[0].dtype, node.dtype, own[1] is not None and own[1].dtype.kind == "i"
            # Maps that follow can do the activations, so a gate joins the values that it gates.
            is_left = node.kind == "linear" and all(user.kind == "map" for user in node.users)
            activation = None if is_left else node.parameters["activation"]
            families[*common, *types, activation, node.options].append(node)
    merged = [family for family in families.values() if len(family) > 1]
    for family in merged:
        _merge(graph, family)
    return bool(merged)


def _merge(graph: Graph, family: Sequence[Node]) -> None:
    first = family[0]
    inputs = {place: _joined(graph, family, place) for place in _BY_OUTPUT[first.kind]}
    width = sum(node.whole.shape[-1] for node in family)
    layout = layout_for(first.whole._replace(shape=(*first.whole.shape[:-1], width)))
    activations = [node.parameters["activation"] for node in family]
    is_common = len(set(activations)) == 1
    wide = changed(first, layout, inputs, activation=activations[0] if is_common else None)
    wide.origins = tuple(origin for node in family for origin in node.origins)
    whole, start = graph.add(wide, first).whole, 0
    for node, activation in zip(family, activations, strict=True):
        shape = node.whole.shape
        columns = Use(whole.node, shape, plain(shape, whole.strides), start)
        function = "copy" if is_common or not activation else str(activation).lower()
        node.become(new_map(function, [columns], node.layout))
        node.origins, start = ((function, None),) * (function != "copy"), start + shape[-1]


def _joined(graph: Graph, family: Sequence[Node], place: int) -> Any:
    operands = [node.inputs[place] for node in family]
    if Use not in map(type, operands) and len(set(operands)) == 1:
        return operands[0]
    dtype = max((x.dtype for x in operands if x), key=lambda dtype: dtype.itemsize)
    parts = []
    for node, x in zip(family, operands, strict=True):
        if type(x) is not Use:
            x = graph.scalar(node.layout.device, x.value if x else 0, dtype).whole
        parts.append(
            x if place == 1 else Use(x.node, node.whole.shape[-1:], (*x.strides, 0)[:1], x.offset)
        )
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    layout = layout_for(parts[0]._replace(shape=shape), dtype)
    return graph.add(concatenation(parts, 0, layout)).whole
