"""The nodes of one trace, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from hal_core.contract._arrays import DType
from hal_core.graph.constants import Constants
from hal_core.graph.formulas import formula_of
from hal_core.graph.nodes import Node, Operand, Use
from hal_core.graph.strides import plain
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.tensors.layout import Layout, dense_layout, layout_of


class Graph:
    """`nodes` are those that depend on an argument. Constants are reached through them."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.nodes: list[Node] = []
        self.held: list[Node] = []
        """The constants that it has met. While a program holds them, later traces share them."""
        self._known: dict[tuple[Any, ...], Node] = {}

    def add(self, node: Node, before: Node | None = None) -> Node:
        """Return the node, or an equal one that is known. It goes last, or before another."""
        key = (
            node.kind,
            node.operation and node.operation.describe,
            node.formula,
            node.layout.signature,
            *node.inputs,
            *node.parameters.items(),
            *[other.layout.signature for other in node.others],
        )
        for operand in node.inputs:
            if node.others or (type(operand) is Use and not operand.node.is_constant):
                break
        else:
            return self.keep(self.constants.shared((key, node.options), node))
        known = self._known.setdefault((key, id(node.options)), node)
        if known is not node and (before is None or known.index < before.index):
            return known
        node.index = len(self.nodes) if before is None else before.index - 1e-3
        self.nodes.append(node)
        return node

    def keep(self, constant: Node) -> Node:
        """Hold a constant, and return it."""
        self.held.append(constant)
        return constant

    def scalar(self, device: DeviceState, value: Any, dtype: DType) -> Node:
        """Return a constant of one element."""
        return self.keep(self.constants.array(device, np.asarray(value, dtype), dtype))

    def zero(self, like: Layout) -> Node:
        """Return the constant 0 of a layout's device and type."""
        return self.scalar(like.device, 0, like.spec.dtype)

    def map(self, function: Any, operands: Sequence[Operand], layout: Layout, before: Node) -> Use:
        """Add a map, as `new_map` makes it."""
        node = new_map(function, operands, layout)
        node.options = before.options
        return self.add(node, before).whole

    def tidy(self) -> None:
        """Drop the nodes that nothing needs, and count the others' users."""
        nodes = sorted(self.nodes, key=attrgetter("index"))
        for node in nodes:
            node.users = []
        self.nodes = []
        for node in reversed(nodes):
            if node.users or node.source is not None:
                self.nodes.append(node)
                for operand in node.inputs:
                    if type(operand) is Use and not operand.node.is_constant:
                        operand.node.users.append(node)
        self.nodes.reverse()
        for index, node in enumerate(self.nodes):
            node.index = index
        self._known = {}  # A pass may have changed any of them.


def new_map(
    function: str | Callable[..., Any], operands: Sequence[Operand], layout: Layout
) -> Node:
    """Return the map of a scalar function's name, of "copy", or of a function of values."""
    shape, dtype = layout.spec.shape, layout.spec.dtype
    inputs = [x.broadcast(shape) if type(x) is Use else x for x in operands]
    formula = formula_of(function, tuple([x.dtype for x in inputs]), dtype)
    name = function if isinstance(function, str) else None
    return Node("map", layout, inputs, function=name, formula=formula)


def layout_as(use: Use) -> Layout:
    """Return the layout of a view's shape and strides."""
    layout = use.node.layout
    return layout_of(layout.device, use.shape, use.strides, use.dtype, layout.spec.alignment)


def layout_for(use: Use, dtype: DType | None = None, order: Sequence[int] | None = None) -> Layout:
    """Return the layout of a new value of a view's shape."""
    dtype = use.dtype if dtype is None else dtype
    return dense_layout(use.node.layout.device, use.shape, dtype, order)


def concatenation(parts: Sequence[Use], axis: int, layout: Layout) -> Node:
    """Return the node that joins these along an axis."""
    strides, axis = layout.spec.strides, int(axis) % layout.spec.ndim
    parts, windows, start = [part for part in parts if part.size], [], 0
    for part in parts:
        windows.append((part.shape, plain(part.shape, strides), start * strides[axis]))
        start += part.shape[axis]
    return Node("join", layout, parts, parameters={"windows": tuple(windows), "axis": axis})
