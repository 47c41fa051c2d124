"""A convolution whose windows tile the image, as a vision transformer's first, is a product."""

from __future__ import annotations

import math

from hal_core.contract.operations.linear import LINEAR
from hal_core.graph.graph import Graph, layout_as, layout_for
from hal_core.graph.nodes import Node, Use
from hal_core.graph.passes.matching import conv_shapes
from hal_core.graph.strides import laid_out, plain

_FEW_CHANNELS = 8  # With fewer, no convolution's kernel has whole vectors to load.
_LARGE_WINDOW = 64


def cut_patches(graph: Graph) -> bool:
    """The copy that gathers the patches takes the place of that to channels last."""
    has_changed = False
    for node in list(graph.nodes):
        if node.kind == "conv" and node.parameters["layout"] == "channels_first":
            x, w, _, residual = node.inputs
            is_few = x.shape[1] < _FEW_CHANNELS and math.prod(w.shape[2:]) >= _LARGE_WINDOW
            if is_few and residual is None and x.size and _tiles(node):
                node.become(_product(graph, node))
                has_changed = True
    return has_changed


def _tiles(node: Node) -> bool:
    w, shapes = node.inputs[1], conv_shapes(node)
    stride, padding, dilation, _ = shapes.geometry
    is_plain = shapes.groups == 1 and not shapes.flip and set(dilation) == {1}
    return is_plain and stride == w.shape[2:] and not any(map(any, padding))


def _product(graph: Graph, node: Node) -> Node:
    x, w, bias, _ = node.inputs
    y = node.whole.permuted((0, *range(2, len(x.shape)), 1))
    shape = (*y.shape[:-1], *w.shape[1:])
    steps = (stride * taps for stride, taps in zip(x.strides[2:], w.shape[2:], strict=True))
    patches = Use(x.node, shape, plain(shape, (x.strides[0], *steps, *x.strides[1:])), x.offset)

    def rows(use: Use, leading: tuple[int, ...]) -> Use:
        copy, flat = (
            graph.map("copy", [use], layout_for(use), node),
            (*leading, w.size // w.shape[0]),
        )
        return Use(copy.node, flat, laid_out(flat, None))

    inputs = rows(patches, y.shape[:-1]), rows(w, w.shape[:1]), bias, None
    return Node(
        "linear", layout_as(y), inputs, LINEAR, {"activation": node.parameters["activation"]}
    )
