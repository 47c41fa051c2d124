"""Attention that arrives as two products and a softmax, or with its key heads repeated."""

from __future__ import annotations

import math
from typing import Any

from hal_core.contract._promotion import computed_in
from hal_core.contract.operations.attention import ATTENTION
from hal_core.graph.graph import Graph, layout_as, layout_for
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.passes.matching import factor_of, operands_of, reshaped
from hal_core.graph.strides import Sizes

_HIDES = -1e9  # A score that is replaced by this has no weight beside any that is not.
SWAMPS = -1e30  # Adding this to a score leaves nothing of the score, as putting it there does.

_Mask = tuple[Use, Any, Any]
"""An addend with None twice; or a condition with what it picks, of which None is the score."""


def find_attention(graph: Graph) -> bool:
    """A row whose scores are all -inf then gives zeros, where the softmax gave NaN."""
    has_changed = False
    for node in list(graph.nodes):
        if node.kind == "matmul" and node.inputs[2] is None and not node.parameters["activation"]:
            has_changed |= _recognise(graph, node)
        if node.kind == "attention":
            has_changed |= _share_heads(node)
    return has_changed


def _is_reshape(use: Any) -> bool:
    """Say whether a view shows its node's matrices in order, whatever its batch axes."""
    if type(use) is not Use or use.node.is_constant or use.shape[-2:] != use.node.whole.shape[-2:]:
        return False
    return use == use.node.whole or reshaped(use.node.whole, use.shape) == use


def _softmax_behind(use: Any) -> Node | None:
    while _is_reshape(use):
        node: Node = use.node
        if node.kind == "softmax":
            is_last = int(node.parameters["axis"]) in (-1, len(node.whole.shape) - 1)
            return node if is_last else None
        if node.function == "copy" and node.dtype.kind not in "iub":
            use = node.inputs[0]
        elif node.function == "where":  # How exporters give zeros for a row that is all masked.
            test, zero, use = node.inputs
            if operands_of(test, "isnan") != [use] or type(zero) is not Number or zero.value:
                return None
        else:
            return None
    return None


def _product_behind(use: Any, masks: list[_Mask], depth: int = 8) -> tuple[Node, float] | None:
    """Return the product that scores come from, and their factor. Add their masks, in order."""
    if not (depth and _is_reshape(use)) or use.dtype.kind in "iub":
        return None
    node, inputs = use.node, use.node.inputs
    if node.kind == "matmul":
        return (node, 1.0) if inputs[2] is None and not node.parameters["activation"] else None
    if node.function == "copy":
        return _product_behind(inputs[0], masks, depth - 1)
    if scaled := factor_of(node.whole):
        found = _product_behind(scaled[0], masks, depth - 1)
        return (found[0], found[1] * scaled[1]) if found and not masks else None
    choices: list[tuple[Any, Any]]
    if node.function == "add":
        choices = [(a, (b, None, None)) for a, b in (inputs, inputs[::-1])]
    elif node.function == "where":
        choices = [(inputs[1], (inputs[0], None, inputs[2])), (inputs[2], (*inputs[:2], None))]
    else:
        return None
    for scores, mask in choices:
        fills = [x for x in mask[1:] if x is not None]
        if type(mask[0]) is Use and all(type(x) is Number and x.value <= _HIDES for x in fills):
            earlier: list[_Mask] = []
            if found := _product_behind(scores, earlier, depth - 1):
                masks += [*earlier, mask]
                return found
    return None


def _recognise(graph: Graph, node: Node) -> bool:
    masks: list[_Mask] = []
    softmax = _softmax_behind(node.inputs[0])
    found = softmax and _product_behind(softmax.inputs[0], masks)
    if not (softmax and found) or len(node.inputs[0].node.users) > 1:
        return False
    product, scale = found
    # A lone fill may be lowered until it swamps, but beside other masks its size counts.
    fills = [x.value for mask in masks for x in mask[1:] if x]
    if product.options != node.options or (len(masks) > 1 and any(x > SWAMPS for x in fills)):
        return False
    shapes = [softmax.whole.shape, product.whole.shape, *(mask[0].shape for mask in masks)]
    frame = max([(1, *shapes[0][-2:]), *shapes], key=lambda shape: (math.prod(shape), len(shape)))
    (q, k), v = product.inputs[:2], node.inputs[1]
    if min(len(x.shape) for x in (q, k, v, node.inputs[0])) < 2 or q.dtype != v.dtype:
        return False
    operands: list[Any] = []
    for x, owner in ((q, product), (k, product), (v, node), (node.whole, node)):
        while owner is product and (scaled := factor_of(x)):
            x, scale = scaled[0], scale * scaled[1]
        x = x.broadcast((*owner.whole.shape[:-2], *x.shape[-2:]))
        operands.append(reshaped(x, (*frame[:-2], *x.shape[-2:])))
    masks = [(reshaped(mask[0], frame), *mask[1:]) for mask in masks]  # type: ignore[misc]
    if None in (*operands, *(mask[0] for mask in masks)) or not (q.size and math.isfinite(scale)):
        return False
    q, k, v, y = operands
    k = k.permuted((*range(len(frame) - 2), -1, -2))
    inputs = q, k, v, _merged(graph, masks, node)
    parameters = {"scale": scale, "causal": False}
    node.become(Node("attention", layout_as(y), inputs, ATTENTION, parameters))
    node.origins = (("attention", softmax.origins[-1][1]),)
    return True


def _merged(graph: Graph, masks: list[_Mask], node: Node) -> Use | None:
    """Return one mask for several, made no larger than they are."""
    if not masks:
        return None
    dtype, (first, *fills) = computed_in(node.dtype), masks[0]
    if len(masks) == 1:
        if fills == [None, None] and first.dtype in (node.dtype, dtype):
            return first
        if fills[0] is None and fills[1] and fills[1].value == -math.inf:
            return first
    total: Any = Number.of(0, dtype)
    shape: Sizes = (1,) * len(first.shape)
    for mask, *fills in masks:
        mask = mask.compact()
        shape = tuple(map(max, shape, mask.shape))
        layout = layout_for(mask.broadcast(shape), dtype)
        if fills == [None, None]:
            total = graph.map("add", [total, mask], layout, node)
        else:
            picks = (Number.of(min(x.value, SWAMPS), x.dtype) if x else total for x in fills)
            total = graph.map("where", [mask, *picks], layout, node)
    return total  # type: ignore[no-any-return]


def _share_heads(node: Node) -> bool:
    """Read keys and values from before they were copied for each query head of a group."""
    shared = []
    for use in node.inputs[1:3]:
        if use.node.is_constant or not use.node.is_copy or not use.strides[-3]:
            return False
        source = use.node.inputs[0]
        repeats = source.size // source.compact().size
        *batch, heads, length, size = use.shape
        if repeats == 1 or heads % repeats:
            return False
        split = reshaped(use, (*batch, heads // repeats, repeats, length, size))
        source = split and split.through(source)
        if not source or source.strides[-3]:
            return False
        shared.append(source.permuted((*range(len(batch) + 1), -2, -1)))
    if shared[0].shape[-3] != shared[1].shape[-3]:
        return False
    node.inputs[1:3] = shared
    return True
