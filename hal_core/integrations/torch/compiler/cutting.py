"""Deciding which nodes of a graph run in hal, and cutting those into parts."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from hal_core.integrations.torch.compiler import private, sizes
from hal_core.integrations.torch.compiler.aten import TABLE
from hal_core.integrations.torch.compiler.aten.shapes import blank
from hal_core.integrations.torch.compiler.aten.table import overloads
from hal_core.integrations.torch.compiler.decompositions import is_random
from hal_core.integrations.torch.placement import DTYPES

_CHECKED_BY_TRACING = frozenset(overloads("_assert_tensor_metadata"))
_ASSERTIONS = frozenset(overloads("_assert_async _assert_async.msg"))
_TRANSFERS = frozenset(overloads("_to_copy lift_fresh_copy copy copy_ prims:device_put"))


@dataclass
class Cut:
    """A graph as stages, in the order in which they run.

    Views and numbers are in no stage. Whoever uses a view takes it from its base, so only bases
    pass between stages, and outputs share memory as they do in torch.

    Attributes:
        place: The device of torch's tensors.
        stages: A list of nodes is one part for hal, and a lone node runs in torch.
        views: The views that hal can take.
        numbers: The nodes whose values follow from the symbols.
        lacking: The names of the operators that run in torch because hal cannot do them.
    """

    place: torch.device
    stages: list[list[Node] | Node] = field(default_factory=list)
    views: set[Node] = field(default_factory=set)
    numbers: set[Node] = field(default_factory=set)
    lacking: set[str] = field(default_factory=set)

    def base(self, node: Any) -> Node:
        """Return the node whose memory this one shows."""
        while node in self.views:
            node = node.args[0]
        return node  # type: ignore[no-any-return]

    def sources(self, node: Node) -> list[Node]:
        """Return the bases of all that a node reads."""
        return [self.base(x) for x in node.all_input_nodes if x not in self.numbers]


def example(node: Any) -> Any:
    """Return a node's value as tracing saw it."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


def example_arguments(node: Node) -> dict[str, Any]:
    """Return examples of an ATen node's arguments, by their names."""
    target: Any = node.target
    return private.named_arguments(target, *torch.fx.map_arg((node.args, node.kwargs), example))


def cut(graph: Graph, place: torch.device) -> Cut:
    """Cut a graph around what runs in torch."""
    result = Cut(place)
    part: dict[Node, None] = {}
    symbols: set[str] = set()

    def end_part() -> None:
        result.stages += _cut_by_sizes(list(part), result)
        part.clear()

    for node in graph.nodes:
        if private.writes(node.target) and node.target in TABLE:
            node.replace_all_uses_with(node.args[0])
        value = example(node)
        if node.op != "call_function" or node.target in _CHECKED_BY_TRACING:
            pass
        elif (
            isinstance(value, (int, float, *sizes.SYMBOLIC)) and sizes.symbols_in(value) <= symbols
        ):
            result.numbers.add(node)
        elif node.target is operator.getitem:
            if not _is_ours(node.args[0], result.place):
                result.stages.append(node)
        elif _is_ours(node, result.place):
            if TABLE[node.target].is_view:
                result.views.add(node)
            else:
                part[node] = None
                if isinstance(value, list | tuple):
                    part.update((user, None) for user in node.users if user.users)
        else:
            # What needs nothing from the open part runs before it, and leaves it whole.
            if private.writes(node.target) or any(x in part for x in result.sources(node)):
                end_part()
            result.stages.append(node)
            if not _belongs_in_torch(node, result.place):
                result.lacking.add(str(node.target))
        sizes.readers(value, symbols)
    end_part()
    return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in sizes.leaves(value) if isinstance(x, torch.Tensor)]


def _is_ours(node: Node, place: torch.device) -> bool:
    row = TABLE.get(node.target)
    if row is None:
        return False
    if row.function is blank and all(is_random(user.target) for user in node.users):
        return False
    value = example(node)
    if row.results is not None:
        if any(user.args[1] >= row.results for user in node.users if user.users):  # type: ignore[operator]
            return False
        value = value[: row.results]
    made, read = _tensors(value), _tensors([example(x) for x in node.all_input_nodes])
    if private.writes(node.target) and node.all_input_nodes[0].op != "placeholder":
        return False
    return (
        all(x.dtype in DTYPES and x.layout == torch.strided for x in made + read)
        and all(x.device == place for x in made)
        and all(x.device == place or (x.device.type == "cpu" and not x.ndim) for x in read)
        and (row.when is None or bool(row.when(example_arguments(node))))
    )


def _belongs_in_torch(node: Node, place: torch.device) -> bool:
    """Say whether it draws random numbers, asserts, moves data, or works on the host's numbers."""
    tensors = _tensors([example(x) for x in (node, *node.all_input_nodes)])
    if is_random(node.target) or node.target in _ASSERTIONS or not tensors:
        return True
    if node.target is torch.ops.aten._local_scalar_dense.default:
        return node.all_input_nodes[0].op == "placeholder"  # How Dynamo passes a float.
    elsewhere = [x for x in tensors if x.device != place]
    if elsewhere:
        return node.target in _TRANSFERS or not any(x.ndim for x in tensors)
    return node.target in TABLE and TABLE[node.target].function is blank


def _cut_by_sizes(nodes: list[Node], whole: Cut) -> list[list[Node]]:
    """Set apart the nodes that depend on symbolic sizes, if they are few.

    A new size then traces only those. In a language model they are each layer's cache and
    attention, and all layers share one function.
    """

    def varies(node: Node) -> bool:
        is_view = (x for x in node.all_input_nodes if x in whole.views)
        values = [example(x) for x in (node, *node.all_input_nodes)]
        return bool(sizes.symbols_in(values)) or any(map(varies, is_view))

    runs: list[tuple[bool, list[Node]]] = []
    for node in nodes:
        kind = runs[-1][0] if node.target is operator.getitem else varies(node)
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(node)
    varying = sum(len(run) for kind, run in runs if kind)
    return [nodes] if 2 * varying > len(nodes) else [run for _, run in runs]
