"""Chains of maps as one map, and a map as part of the reduction that follows it."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any

from hal_core.contract._arrays import is_half
from hal_core.contract.operations.reduce import reduce_operation
from hal_core.graph.formulas import Formula
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Use

_REDUCTIONS = {name: name for name in ("sum", "prod", "mean", "max", "min")}
_REDUCTIONS |= {"any": "max", "all": "min"}
_CHEAP = frozenset(["add", "subtract", "multiply", "negative", "clip", "relu", "relu6"])
"""Worth computing again for each element that they are broadcast to."""
_MOST_STEPS = 32
_MOST_OPERANDS = 12


def fuse_maps(graph: Graph) -> bool:
    """Each map that remains takes in those that it alone needs, and conversions."""
    users = Counter({node: len(node.users) for node in graph.nodes})
    has_changed = False
    for node in reversed(graph.nodes):
        is_reduction = node.kind in _REDUCTIONS and node.inputs[0].size
        if users[node] and (node.kind == "map" or is_reduction):
            has_changed |= _absorb(node, users)
    return has_changed


def _absorb(root: Node, users: Counter[Node]) -> bool:
    """Work backwards, so that all of a map's users in the group are known when its turn comes."""
    expansions: dict[Use, list[Any]] = {}
    views: dict[Node, dict[Use, None]] = {}
    inside: Counter[Node] = Counter()
    waiting: list[tuple[float, int, Node]] = []
    operands: dict[Any, None] = {}

    def meet(node: Node, seen: list[Any]) -> None:
        inside.update(use.node for use in node.uses)
        for operand in seen:
            operands[operand] = None
            if type(operand) is Use and operand.node.kind == "map" and not operand.node.is_constant:
                if operand.node not in views:
                    heapq.heappush(waiting, (-operand.node.index, len(views), operand.node))
                views.setdefault(operand.node, {})[operand] = None

    meet(root, root.inputs)
    absorbed: list[Node] = []
    while waiting:
        node = heapq.heappop(waiting)[2]
        found = {use: [use.through(x) for x in node.inputs] for use in views[node]}
        seen = [operand for inputs in found.values() for operand in inputs]
        fits = (
            len(expansions) + len(found) < _MOST_STEPS
            and len({*operands, *seen}) - len(found) <= _MOST_OPERANDS
        )
        is_own = inside[node] == users[node]
        is_worth_it = _is_worth_it(node, found, is_own) and not _rounds(node, [root, *absorbed])
        if fits and None not in seen and is_worth_it:
            expansions |= found
            for use in found:
                del operands[use]
            absorbed.append(node)
            users[node] -= inside[node]
            if users[node]:  # It stays for its other users, so its inputs have gained one.
                users.update(use.node for use in node.uses)
            meet(node, seen)
    if absorbed:
        _rewrite(root, expansions, list(operands), absorbed[::-1])
    return bool(absorbed)


def _is_worth_it(node: Node, views: dict[Use, Any], is_own: bool) -> bool:
    if node.function != "copy":
        is_cheap = node.function in _CHEAP and len(node.uses) == 1
        return is_own and (is_cheap or all(use.size <= node.size for use in views))
    return is_own or node.inputs[0].dtype.itemsize <= node.dtype.itemsize


def _rounds(node: Node, later: list[Node]) -> bool:
    """A map does not round to a half type inside, but a conversion there and back is meant to."""
    is_narrowing = node.function == "copy" and is_half(node.dtype) and not node.is_copy
    return is_narrowing and any(other.dtype != node.dtype for other in later)


def _rewrite(
    root: Node, expansions: dict[Use, list[Any]], inputs: list[Any], absorbed: list[Node]
) -> None:
    numbers = {operand: number for number, operand in enumerate(inputs)}
    steps: list[Any] = []
    parts = [(use, use.node.formula, seen) for use, seen in reversed(expansions.items())]
    for use, formula, seen in [*parts, (None, root.formula, root.inputs)]:
        if formula is not None:
            numbers[use] = ~len(steps)
            steps.append((formula.steps[0][0], tuple([numbers[operand] for operand in seen])))
    formula = Formula(tuple(steps))
    if root.kind == "map":
        root.become(Node("map", root.layout, inputs, formula=formula), absorbed)
        return
    parameters = {name: root.parameters[name] for name in ("axis", "keepdims")}
    parameters |= {"kind": _REDUCTIONS[root.kind], "function": formula, "dtype": root.dtype}
    root.become(
        Node("reduce", root.layout, inputs, reduce_operation(len(inputs)), parameters), absorbed
    )
