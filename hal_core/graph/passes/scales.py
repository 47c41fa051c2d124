"""Folding constant scales and shifts, such as a batch norm's, into the product before them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hal_core.contract._arrays import Array, is_float, is_half, wide
from hal_core.contract._promotion import computed_in
from hal_core.graph.graph import Graph, layout_as, layout_for
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.passes.matching import along, changed, channel_axis

_CHANGES = {
    "add": lambda scale, shift, by: (scale, shift + by),
    "subtract": lambda scale, shift, by: (scale, shift - by),
    "multiply": lambda scale, shift, by: (scale * by, shift * by),
    "divide": lambda scale, shift, by: (scale / by, shift / by),
    "copy": lambda scale, shift, by: (scale, shift),
}
_LARGEST_HALF_SHIFT = 32  # A larger one cancels a sum so large that the weights' rounding shows.


def fold_scales(graph: Graph) -> bool:
    """Follow each convolution and linear layer of constant weights through its only users."""
    has_changed = False
    for node in list(graph.nodes):
        if node.kind in ("conv", "linear") and not node.parameters["activation"]:
            _, w, bias, residual = node.inputs
            if residual is None and all(x is None or x.node.is_constant for x in (w, bias)):
                has_changed |= _fold(graph, node)
    return has_changed


def _chain(product: Node) -> list[tuple[Node, Use, Any]]:
    """Return the maps that follow, each with its memory and its constant in the product's shape."""
    chain, seen = [], product.whole
    while len(seen.node.users) == 1:
        user = seen.node.users[0]
        if user.kind != "map" or user.function not in _CHANGES or not is_float(user.dtype):
            break
        if user.dtype != product.dtype and user.dtype.itemsize <= product.dtype.itemsize:
            break  # A conversion to a narrower type is meant to round.
        place = int(type(user.inputs[0]) is not Use or user.inputs[0].node is not seen.node)
        use, by = user.inputs[place], (*user.inputs, None)[1 - place]
        if not use.covers or (place and user.function in ("subtract", "divide")):
            break
        memory, constant = (seen.through(use.back(x)) for x in (user.whole, by))
        if type(by) is Use:
            constant = along(constant, [channel_axis(product)]) if by.node.is_constant else None
        if memory is None or (by is not None and constant is None):
            break
        chain.append((user, memory, constant))
        seen = memory
    while chain and chain[-1][0].dtype != product.dtype:
        chain.pop()
    return chain


def _fold(graph: Graph, product: Node) -> bool:
    chain = _chain(product)
    _, w, bias, _ = product.inputs
    steps = tuple((node.function, constant) for node, _, constant in chain)
    is_bias = bias is None and [function for function, _ in steps] == ["add"]
    if not chain or (is_bias and type(steps[0][1]) is Use):
        return False
    key = w[1:], bias, steps
    folded = graph.constants.fact(w.node, key, functools.partial(_folded, graph, w, bias, steps))
    if folded is None:
        return False
    scale, shift = (
        x
        if x is None
        else graph.keep(graph.constants.array(product.layout.device, x, x.dtype)).whole
        for x in folded
    )
    if scale is not None:
        scale = Use(scale.node, w.shape, (*scale.strides, *[0] * (len(w.shape) - 1)))
        w = graph.map("multiply", [w, scale], layout_for(w, order=layout_as(w).order), product)
    last, memory, _ = chain[-1]
    other = changed(product, layout_as(memory), {1: w, 2: shift})
    last.become(other, [product, *(node for node, _, _ in chain[:-1])])
    return True


def _folded(graph: Graph, w: Use, bias: Use | None, steps: Any) -> tuple[Any, Any] | None:
    """Return the weights' scale and the bias, each or None; or None if precision would be lost."""

    def values(x: Any) -> Any:
        return x and wide(np.asarray(x.value) if type(x) is Number else graph.constants.read(x))

    scale, shift = np.ones(w.shape[0]), np.zeros(w.shape[0]) if bias is None else values(bias)
    with np.errstate(all="ignore"):
        for function, constant in steps:
            scale, shift = _CHANGES[function](scale, shift, values(constant))
        scale, shift = (x.astype(computed_in(w.dtype)) for x in (scale, shift))
        is_scaled = bool((scale != 1).any())
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            return None
        if (
            is_scaled
            and is_half(w.dtype)
            and not _keeps_half(graph.constants.read(w), scale, shift)
        ):
            return None
    scale.flags.writeable = shift.flags.writeable = False
    return scale if is_scaled else None, shift if bias is not None or shift.any() else None


def _keeps_half(w: Array, scale: Array, shift: Array) -> bool:
    largest = (abs(w.astype("float32")).reshape(len(w), -1).max(1, initial=0) * abs(scale)).max()
    is_in_range = w.dtype.name != "float16" or 2**-10 <= largest <= 65504
    return bool(is_in_range and abs(shift).max() <= _LARGEST_HALF_SHIFT)
