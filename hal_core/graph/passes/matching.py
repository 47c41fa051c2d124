"""Looking back from an operand to what made it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hal_core.contract import Call
from hal_core.contract._arrays import is_float
from hal_core.contract.operations.conv import Shapes
from hal_core.contract.specs import reshaped_strides
from hal_core.graph.graph import layout_as
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.strides import Sizes, plain
from hal_core.runtime.tensors.layout import Layout


def operands_of(use: Any, *functions: str) -> list[Any]:
    """Return the operands, in the view's shape, of a map of one of these functions; else none."""
    if type(use) is not Use or use.node.function not in functions or use.node.is_constant:
        return []
    operands = [use.through(operand) for operand in use.node.inputs]
    return [] if None in operands else operands


def reshaped(use: Use, shape: Sizes) -> Use | None:
    """Return a view in another shape, if that needs no copy."""
    strides = reshaped_strides(layout_as(use).spec, shape) if use.size == math.prod(shape) else None
    return None if strides is None else Use(use.node, shape, plain(shape, strides), use.offset)


def with_number(operands: list[Any]) -> tuple[Use, float] | None:
    """Return the tensor and the number of two operands, in either order."""
    for tensor, number in (operands, operands[::-1]) if len(operands) == 2 else ():
        if type(number) is Number:
            return tensor, float(number.value)
    return None


def factor_of(use: Any) -> tuple[Use, float] | None:
    """Return what a floating-point view is a multiple of, and the factor."""
    if not is_float(use.dtype):
        return None
    found = with_number(operands_of(use, "multiply"))
    operands = operands_of(use, "divide")
    if operands and type(operands[1]) is Number and operands[1].value:
        found = operands[0], 1 / float(operands[1].value)
    return found if found and found[0].dtype == use.dtype else None


class Absorption(NamedTuple):
    """A map that alone uses a node, seen in that node's shape."""

    producer: Node
    others: list[Any]
    """The map's other operands."""
    layout: Layout
    """The map's own memory."""
    place: int
    """The producer's, among the map's operands."""


def absorptions(node: Node, kinds: Collection[str]) -> Iterator[Absorption]:
    """Yield the nodes of these kinds that could take on a map's work."""
    for place, use in enumerate(node.inputs):
        if type(use) is Use and use.node.kind in kinds and (found := seen_from(node, place)):
            yield found


def seen_from(node: Node, place: int) -> Absorption | None:
    """Return a map as one of its operands sees it, if it alone uses that, and uses all of it."""
    use = node.inputs[place]
    if len(use.node.users) != 1 or not use.covers or use.size != node.size:
        return None
    whole, *others = map(use.back, (node.whole, *node.inputs[:place], *node.inputs[place + 1 :]))
    if whole is None or None in others:
        return None
    return Absorption(use.node, others, layout_as(whole), place)


def along(use: Any, axes: Collection[int]) -> Use | None:
    """Return a view with these axes alone, if it does not vary along the others."""
    if type(use) is not Use or any(s for axis, s in enumerate(use.strides) if axis not in axes):
        return None
    return use.permuted(sorted(axes))


def changed(node: Node, layout: Layout, inputs: dict[int, Any], **parameters: Any) -> Node:
    """Return a node of the same operation, with some inputs and parameters changed."""
    operands = [inputs.get(place, operand) for place, operand in enumerate(node.inputs)]
    other = Node(node.kind, layout, operands, node.operation, node.parameters | parameters)
    other.options = node.options
    return other


def conv_shapes(node: Node) -> Shapes:
    """Return a convolution's geometry, however its arguments spell it."""
    geometry = {name: value for name, value in node.parameters.items() if name != "activation"}
    return Shapes(Call("conv"), node.inputs[0].shape, node.inputs[1].shape, **geometry)


def channel_axis(node: Node) -> int:
    """Return the axis of a product's result that its bias runs along."""
    return 1 if node.parameters.get("layout") == "channels_first" else len(node.whole.shape) - 1


def product_inputs(node: Node) -> list[Any]:
    """Return a product's x, w, bias and residual."""
    return [*node.inputs, None][:4]


def cut_in_two(use: Use, axis: int, length: int) -> tuple[Use, ...]:
    """Return the first `length` places of a view along an axis, and the rest."""
    parts = []
    for start, size in ((0, length), (length, use.shape[axis] - length)):
        shape = (*use.shape[:axis], size, *use.shape[axis + 1 :])
        offset = use.offset + start * use.strides[axis]
        parts.append(Use(use.node, shape, plain(shape, use.strides), offset))
    return tuple(parts)
