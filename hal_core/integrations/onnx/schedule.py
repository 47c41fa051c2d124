"""Which nodes run once, which on NumPy, and where the graph is cut because data must be read."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import BAD_DATA, Array, Graph, Node, Place, Value, words
from hal_core.integrations.onnx.namespaces import HOST

SMALL = 64
"""Arrays of up to this many elements are worked on by NumPy, and larger ones by the device."""

# On integers these need no more data than they give, so a shape that is made of data is read
# before them: once, however many shapes it goes into.
_BOOKKEEPING = words("Add Cast Concat Div Mul Reshape Squeeze Sub Unsqueeze")


@dataclass
class Schedule:
    """A graph's stages, in order.

    Attributes:
        stages: A list of nodes is traced as one function. A single node runs between two of them.
        constants: The weights, and what has been worked out of them.
        on_host: The nodes of the lists that must be given arrays, since a shape depends on them.
    """

    stages: list[list[Node] | Node]
    constants: dict[Value, Array]
    on_host: set[Node]

    def host_inputs(self, node: Node) -> list[Value]:
        """Return what a node needs as arrays."""
        operator, wholly = node.operator, node in self.on_host
        inputs = (
            value
            for place, value in enumerate(node.inputs)
            if place in operator.host or (wholly and place not in operator.unread)
        )
        return [value for value in (*inputs, node.guard) if value]


def schedule(graph: Graph, known: Mapping[Value, Array]) -> Schedule:
    """Plan a graph. `known` holds those of a body's inputs that are constants."""
    nodes = _needed(graph.nodes, graph.outputs)
    used = {*graph.outputs, *(value for node in nodes for value in node.needs())}
    weights = {v: v.array for v in used.difference(graph.inputs) if v.array is not None}
    plan = Schedule([], {**weights, **known}, set())
    _find_host_nodes(plan, nodes)
    nodes = _needed([node for node in nodes if not _fold(plan, node)], graph.outputs)
    _cut(plan, nodes, graph.outputs)
    return plan


def _needed(nodes: list[Node], outputs: Iterable[Value]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.needs())
            kept.append(node)
    return kept[::-1]


def _find_host_nodes(plan: Schedule, nodes: list[Node]) -> None:
    """Mark what leads to a shape, as far back as it depends on shapes and constants alone."""
    free: set[Value | None] = {None, *plan.constants}
    for node in nodes:
        operator = node.operator
        if operator.place in (Place.ANYWHERE, Place.HOST) and not operator.random:
            skipped = (*operator.host, *operator.unread)
            if all(v in free or n in skipped for n, v in enumerate(node.inputs)):
                free.update(node.outputs)
    wanted: set[Value] = set()
    for node in reversed(nodes):
        is_wanted, is_free = not wanted.isdisjoint(node.outputs), free.issuperset(node.outputs)
        is_cheap = is_free or (
            node.kind in _BOOKKEEPING and all(value.dtype.kind in "iub" for value in node.needs())
        )
        if (is_wanted and is_cheap) or (is_free and node.operator.place is Place.HOST):
            plan.on_host.add(node)
        wanted.update(plan.host_inputs(node))


def _fold(plan: Schedule, node: Node) -> bool:
    """Work a node out now, if its inputs are constants and it is small or shapes depend on it."""
    operator, constants = node.operator, plan.constants
    if operator.random or not all(value in constants for value in node.inputs if value):
        return False
    inputs: list[Any] = [value and constants[value] for value in node.inputs]
    is_small = all(
        x is None or x.size <= SMALL or place in operator.unread for place, x in enumerate(inputs)
    )
    if node not in plan.on_host and (
        operator.place is not Place.ANYWHERE or operator.grows or not is_small
    ):
        return False
    if node.kind == "If" and node.guard:  # Its guards must stay unset where its own is false.
        return False
    try:
        with np.errstate(all="ignore"):
            results = operator.function(HOST, node, *inputs)
    except (hal.UnsupportedError, *BAD_DATA) as error:
        if node.guard:  # It may never run.
            return False
        raise node.failure(error) from error
    for value, result in zip(node.outputs, as_tuple(results), strict=False):
        if value:
            constants[value] = np.asarray(result)
    return True


def as_tuple(results: Any) -> tuple[Any, ...]:
    """Return what an operator's function gave as one item for each output."""
    return results if type(results) is tuple else (results,)


def _cut(plan: Schedule, nodes: list[Node], outputs: Collection[Value]) -> None:
    """Give each node the first stage that it can have: even ones are traced, and odd ones not."""
    between = {
        node
        for node in nodes
        if node.operator.place in (Place.HOST, Place.LOOP) and node not in plan.on_host
    }
    read = {
        *outputs,
        *(v for n in nodes for v in (n.needs() if n in between else plan.host_inputs(n))),
    }
    # Work on weights is repeated in each stage that needs it, where it is folded away.
    weight_makers: dict[Value | None, Node] = {}
    made: dict[Value | None, int] = {}
    readable: dict[Value | None, int] = {}
    stages: dict[int, list[Node]] = {}
    for node in nodes:
        needs = node.needs()
        is_constant = all(value in plan.constants or value in weight_makers for value in needs)
        if is_constant and node not in between and read.isdisjoint(node.outputs):
            weight_makers.update(dict.fromkeys(node.outputs, node))
            continue
        stage = max(
            [
                -1,
                *(made.get(v, -1) for v in needs),
                *(readable.get(v, -1) for v in plan.host_inputs(node)),
            ]
        )
        stage += stage % 2 != (node in between)
        stages.setdefault(stage, []).append(node)
        for value in node.outputs:
            made[value], readable[value] = (
                stage,
                stage + (stage % 2 == 0 and node not in plan.on_host),
            )
    order = dict(zip(nodes, itertools.count()))
    for stage, members in sorted(stages.items()):
        if stage % 2:
            plan.stages += members
            continue
        found = set(members)
        for node in members:  # It grows as it is read.
            for maker in map(weight_makers.get, node.needs()):
                if maker and maker not in found:
                    found.add(maker)
                    members.append(maker)
        plan.stages.append(sorted(members, key=order.__getitem__))
