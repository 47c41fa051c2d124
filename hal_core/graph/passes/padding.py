"""Zeros put round a convolution's input, as ports from TensorFlow do, become its own padding."""

from __future__ import annotations

import numpy as np

from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Number
from hal_core.graph.passes.matching import conv_shapes


def fold_padding(graph: Graph) -> bool:
    """Other users of the padded image keep it."""
    has_changed = False
    for node in graph.nodes:
        if node.kind != "conv" or not _pads_with_zeros(pad := node.inputs[0].node):
            continue
        x, shapes = pad.inputs[0], conv_shapes(node)
        widths = np.broadcast_to(np.asarray(pad.parameters["widths"], int), (len(x.shape), 2))
        if node.inputs[0] != pad.whole or not x.size:
            continue
        widths = widths[list(shapes.axes.inner_shape(tuple(range(len(x.shape)))))]
        if not widths[:2].any():
            padding = tuple(map(tuple, (widths[2:] + shapes.geometry.padding).tolist()))
            node.inputs[0], node.parameters = x, node.parameters | {"padding": padding}
            has_changed = True
    return has_changed


def _pads_with_zeros(node: Node) -> bool:
    if node.kind != "pad" or node.is_constant or node.parameters["mode"] != "constant":
        return False
    value = node.inputs[1]
    return value is None or (type(value) is Number and not value.value)
