"""The padding of convolutions: what can join it, and what need not be multiplied by it."""

from __future__ import annotations

import numpy as np

from hal_core.contract import ceil_div
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Number, view
from hal_core.graph.passes.matching import conv_shapes


def fold_padding(graph: Graph) -> bool:
    """Take in zeros put round the input, as ports from TensorFlow do. Other users keep them."""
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


def drop_idle_taps(graph: Graph) -> bool:
    """Leave out taps that meet only padding, as a wide dilation's do on a small image."""
    has_changed = False
    for node in graph.nodes:
        if node.kind == "conv" and node.parameters["padding"] != 0 and node.size:
            has_changed |= node.inputs[1].node.is_constant and _crop_window(node)
    return has_changed


def _crop_window(node: Node) -> bool:
    (x, w, *_), shapes = node.inputs, conv_shapes(node)
    axes = shapes.axes.inner_shape(tuple(range(len(x.shape))))[2:]
    shape, offset, padding = list(w.shape), w.offset, []
    for axis, stride, (before, after), gap, outputs in zip(axes, *shapes.geometry, strict=True):
        taps = w.shape[axis]
        early = ceil_div(max(before - (outputs - 1) * stride, 0), gap)
        late = max(taps - ceil_div(before + x.shape[axis], gap), 0)
        # Each dropped tap takes its share of the padding along, which cannot become negative.
        early = min(early, before // gap, taps - 1)
        late = min(late, after // gap, taps - 1 - early)
        shape[axis] -= early + late
        offset += (late if shapes.flip else early) * w.strides[axis]
        padding.append((before - early * gap, after - late * gap))
    if tuple(shape) == w.shape:
        return False
    node.inputs[1] = view(w.node, tuple(shape), w.strides, offset)
    node.parameters = node.parameters | {"padding": tuple(padding)}
    return True
