"""Reading a copy's source instead of the copy."""

from __future__ import annotations

from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Use
from hal_core.graph.strides import dense_size


def skip_copies(graph: Graph) -> bool:
    """A copy stays where its user's view cannot be had of the source, or serves many better."""
    has_changed = False
    for node in graph.nodes:
        if node.kind == "exit":
            continue
        for place, use in enumerate(node.inputs):
            if type(use) is not Use or use.node.function != "copy" or use.node.is_constant:
                continue
            if not use.node.is_copy or (node.in_place and not place):
                continue
            source = use.through(use.node.inputs[0])
            takes_strides = node.kind in ("map", "join", "attention") or len(use.node.users) == 1
            if source and (takes_strides or dense_size(source.shape, source.strides)):
                node.inputs[place], has_changed = source, True
    return has_changed
