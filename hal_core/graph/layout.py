"""Where each node's result really lies: in which order, and in whose memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from hal_core.contract import MAX_ALIGNMENT
from hal_core.contract.specs import channels_last_order, memory_order
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Node, Use
from hal_core.graph.strides import Sizes, Window, dense_size, laid_out, restrided
from hal_core.graph.tracing import IMAGES

_UPDATES = ("join", "scatter")
_ANY_ORDER = frozenset(["map", "join", "attention", "take", "take_along_axis", "pad"])
"""The kinds that write any order of axes as quickly as another."""
_WITH_GAPS = _ANY_ORDER | IMAGES | {"linear", "matmul", "quantized_linear", "scatter"}
"""The kinds that can write a slice of a wider tensor."""
_LIKE_INPUT = _ANY_ORDER - {"attention", "take", "take_along_axis"} | {
    *("softmax", "log_softmax", "group_norm", "resize", "scatter")
}
"""The kinds whose result should lie as their input does."""


@dataclass(eq=False, slots=True)
class Region:
    """A run of memory: the caller's, a constant's, or a share of the activation buffer."""

    nbytes: int = 0
    alignment: int = MAX_ALIGNMENT
    external: int | None = None
    """The number of the argument or result."""
    fixed: Any = None
    """The buffer of a constant or a number."""
    offset: int = 0
    """In the activation buffer."""
    first: int = -1
    """The first and last steps that touch it."""
    last: int = -1


class Spot(NamedTuple):
    """A node's place. Its strides are for the node's own shape, and count elements."""

    region: Region
    strides: Sizes
    offset: int = 0
    until: float = math.inf
    """The index of the node that overwrites it."""

    def locate(self, node: Node, window: Window) -> tuple[Sizes, int] | None:
        """Return the strides and offset of a view of the node, if it has any in this place."""
        whole = node.whole
        if self.strides == whole.strides:
            return window[1], self.offset + window[2]
        found = restrided(window, whole.shape, whole.strides, self.strides)
        return found and (found[0], self.offset + found[1])


def image_order(node: Node) -> Sizes:
    """Return the order in memory that an operation on images wants of them."""
    ndim = len(node.whole.shape)
    is_last = node.parameters["layout"] == "channels_last"
    return tuple(range(ndim)) if is_last else channels_last_order(ndim)


def place(graph: Graph, externals: list[Spot]) -> dict[Node, Spot]:
    """Give every node a spot, inside that of a node that would only copy it where that can be."""
    strides = _choose_strides(graph, externals)
    spots = {node: externals[node.source] for node in graph.nodes if node.source is not None}
    arguments = {spots[n].region: n for n in graph.nodes if n.kind == "argument"}
    for node in reversed(graph.nodes):
        spot = spots.get(node)
        if spot is None:
            spot = spots[node] = Spot(Region(node.layout.nbytes), strides[node])
        for use, window, is_overwritten in _copied_parts(node):
            guest = use.node
            if guest.is_constant or guest in spots or guest.others or guest.kind == "other":
                continue
            found = spot.locate(node, window)
            if not (found and use.covers and guest.dtype == node.dtype):
                continue
            inside = use.back(Use(node, use.shape, *found))
            until = node.index if is_overwritten else spot.until
            readers = [user for user in guest.users if user.index >= until]
            if (
                inside
                and readers == [node] * is_overwritten
                and _has_windows(guest, inside.strides)
                and _suits(guest, inside.strides, strides[guest])
                and _is_vacated(arguments.get(spot.region), guest, inside)
            ):
                spots[guest] = Spot(spot.region, inside.strides, inside.offset, until)
    return spots


def _copied_parts(node: Node) -> list[tuple[Use, Window, bool]]:
    """Return the inputs that a node takes as they are, where they go, and if it overwrites them."""
    whole = node.whole[1:]
    if node.in_place:
        is_update = node.kind in _UPDATES and node.inputs[0]
        return [(node.inputs[0], whole, True)] if is_update else []
    if node.kind == "join":
        parts = zip(node.inputs, node.parameters["windows"], strict=True)
        return [(use, window, False) for use, window in parts]
    return [(node.inputs[0], whole, False)] if node.is_copy else []


def _has_windows(node: Node, strides: Sizes) -> bool:
    """Say whether the parts of a join could be written, if it lay so."""
    spot = Spot(Region(), strides)
    return node.kind != "join" or all(spot.locate(node, x) for x in node.parameters["windows"])


def _suits(node: Node, strides: Sizes, chosen: Sizes) -> bool:
    shape = node.whole.shape
    if memory_order(shape, strides) == memory_order(shape, chosen) and 1 in (*strides, node.size):
        return node.kind in _WITH_GAPS or bool(dense_size(shape, strides))
    # Its kernel would write one element at a time, which only a map's can do as well as a copy's.
    keeps_rows = node.kind == "map" or (1 in strides and strides.index(1) == chosen.index(1))
    return node.kind in _ANY_ORDER and len(node.users) == 1 and keeps_rows


def _is_vacated(argument: Node | None, guest: Node, inside: Use) -> bool:
    """Say whether a node may be written over an argument, whose old values others may need."""
    if argument is None:
        return True
    reads = [use for use in guest.uses if use.node is argument]
    is_update = guest.in_place and guest.kind in _UPDATES and reads == guest.inputs[:1]
    return (
        all(user.index <= guest.index for user in argument.users)
        and all(use[1:] == inside[1:] for use in reads)
        and (not reads or guest.kind == "map" or is_update)
    )


def _choose_strides(graph: Graph, externals: list[Spot]) -> dict[Node, Sizes]:
    strides: dict[Node, Sizes] = {}
    for node in graph.nodes:
        whole = node.whole
        if node.source is not None:
            chosen = externals[node.source].strides
        elif node.kind in IMAGES:
            chosen = laid_out(whole.shape, image_order(node))
        elif node.kind in _LIKE_INPUT:
            chosen = laid_out(whole.shape, _inherited_order(node, strides))
            spot = Spot(Region(), chosen)
            uses = (use for user in node.users for use in user.uses if use.node is node)
            if chosen != whole.strides and not (
                _has_windows(node, chosen) and all(spot.locate(node, use[1:]) for use in uses)
            ):
                chosen = whole.strides
        else:
            chosen = laid_out(whole.shape, None)
        strides[node] = chosen
    return strides


def _inherited_order(node: Node, strides: dict[Node, Sizes]) -> Sizes:
    """Return the order that an image's user wants, or else that of an input which has moved."""
    whole = node.whole
    for user in node.users:
        if user.kind in IMAGES and user.inputs[0] == whole:
            return image_order(user)
        if user.kind in IMAGES and node.is_copy and user.inputs[0].node is node:
            return _order_for_view(whole, user.inputs[0], image_order(user))
    for use in node.uses:
        if use.node in strides and len(use.shape) == len(whole.shape):
            found = Spot(Region(), strides[use.node]).locate(use.node, use[1:])
            if found and found[0] != use.strides and use.compact().shape == use.shape:
                return memory_order(use.shape, found[0])
    return node.layout.order


def _order_for_view(whole: Use, view: Use, order: Sizes) -> Sizes:
    """Return the order of axes that gives a view which merges some, as a shuffle does, `order`."""

    def rank(axis: int) -> tuple[int, int]:
        step = whole.strides[axis]
        inside = [(view.strides[n], place) for place, n in enumerate(order)]
        return max((pair for pair in inside if pair[0] <= step), default=(0, 0))[1], -step

    return tuple(sorted(range(len(whole.shape)), key=rank))
