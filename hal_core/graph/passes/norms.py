"""Layer norms and RMS norms that arrive in pieces."""

from __future__ import annotations

import math
from typing import Any

from hal_core.contract._arrays import is_float, is_half
from hal_core.contract._promotion import computed_in
from hal_core.contract.operations.norm import LAYER_NORM, RMS_NORM
from hal_core.graph.graph import Graph, layout_as
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.passes.matching import absorptions, along, changed, operands_of, with_number

_NORMS = ("layer_norm", "rms_norm")


def find_norms(graph: Graph) -> bool:
    """A norm then takes in its gain, its shift, and the conversions round it."""
    has_changed = False
    for node in graph.nodes:
        if node.kind == "map" and node.function in ("divide", "multiply", "add", "copy"):
            has_changed |= _extend(node) or (is_float(node.dtype) and _recognise(node))
    return has_changed


def _recognise(node: Node) -> bool:
    if node.function == "divide":
        pairs = [(node.inputs[0], _root(node.inputs[1], 0.5))]
    elif node.function == "multiply":
        pairs = [(x, _root(y, -0.5)) for x, y in (node.inputs, node.inputs[::-1])]
    else:
        return False
    for distance, radicand in pairs:
        if radicand is None or type(distance) is not Use:
            continue
        spread, eps = with_number(operands_of(radicand, "add")) or (radicand, 0.0)
        # A half type's statistics are often taken from a wider copy.
        if found := _statistics(distance, spread) or _statistics(distance, spread, widened=True):
            x, axes, operation = found
            if x.dtype == node.dtype and 0 <= eps < math.inf:
                order = [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]
                layout = layout_as(node.whole.permuted(order))
                parameters = {"axis": len(order) - len(axes), "eps": eps}
                inputs = x.permuted(order), None, None
                node.become(Node(operation.name, layout, inputs, operation, parameters))
                node.origins = ((operation.name, node.origins[-1][1]),)
                return True
    return False


def _root(use: Any, power: float) -> Use | None:
    """Return what a view is the square root of, or with a negative power the reciprocal root."""
    if operands := operands_of(use, "sqrt" if power > 0 else "rsqrt"):
        return operands[0]  # type: ignore[no-any-return]
    operands = operands_of(use, "pow")
    if operands and type(operands[1]) is Number and operands[1].value == power:
        return operands[0]  # type: ignore[no-any-return]
    operands = operands_of(use, "reciprocal", "divide") if power < 0 else []
    is_inverse = operands and all(type(x) is Number and x.value == 1 for x in operands[:-1])
    return _root(operands[-1], 0.5) if is_inverse else None


def _statistics(distance: Use, spread: Any, widened: bool = False) -> Any:
    """Return the input, axes and operation, if `spread` is the mean square of `distance`."""
    squares, axes = _reduced(spread, "mean")
    source, centre = operands_of(distance, "subtract") or (None, None)
    if squares is None:
        varying, axes = _reduced(spread, "var")
        is_it = (
            varying is not None and varying == source and not spread.node.parameters["correction"]
        )
    else:
        squared = operands_of(squares, "square")
        is_it = (operands_of(squared[0], "copy") if widened and squared else squared) == [distance]
        is_it = (
            is_it and is_float(squares.dtype) and squares.dtype.itemsize >= distance.dtype.itemsize
        )
    if not (is_it and axes):
        return None
    if source is not None and _reduced(centre, "mean") == (source, axes):
        return source, axes, LAYER_NORM
    return squares and (distance, axes, RMS_NORM)


def _reduced(use: Any, kind: str) -> tuple[Use | None, list[int]]:
    """Return the input and axes of a reduction, which this view spreads over that input again."""
    if type(use) is not Use or use.node.kind != kind or use.node.inputs[0].shape != use.shape:
        return None, []
    node, rank = use.node, len(use.shape)
    named = node.parameters["axis"]
    named = range(rank) if named is None else named if isinstance(named, tuple) else [named]
    axes = sorted(int(axis) % rank for axis in named)
    strides = list(node.whole.strides)
    for axis in axes if len(strides) < rank else ():
        strides.insert(axis, 0)
    is_spread = (use.strides, use.offset) == (tuple(strides), 0)
    return (node.inputs[0], axes) if is_spread else (None, [])


def _extend(node: Node) -> bool:
    for norm, others, layout, _ in absorptions(node, _NORMS):
        x, gain, shift = norm.inputs
        rank = len(x.shape)
        factor = others and along(others[0], range(int(norm.parameters["axis"]) % rank, rank))
        allowed = norm.dtype, computed_in(norm.dtype)
        is_factor = factor and factor.dtype in allowed and node.dtype == norm.dtype
        if node.function == "copy" and is_half(node.dtype) and norm.dtype.name == "float32":
            narrow = operands_of(x, "copy")
            inputs = {0: narrow[0]} if narrow and narrow[0].dtype == node.dtype else {}
        elif node.function == "multiply" and is_factor and gain is None and shift is None:
            inputs = {1: factor}
        elif node.function == "add" and is_factor and shift is None and norm.kind == "layer_norm":
            inputs = {2: factor}
        else:
            continue
        if inputs:
            node.become(changed(norm, layout, inputs), [norm])
            return True
    return False
