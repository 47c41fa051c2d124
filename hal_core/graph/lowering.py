"""From a graph to a list of planned steps, each with its operands' places."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from hal_core.contract import MAX_ALIGNMENT, Options, UnsupportedError
from hal_core.contract._arrays import as_dtype
from hal_core.contract._tables import inert
from hal_core.contract.specs import alignment_of, memory_order
from hal_core.graph import calls
from hal_core.graph.graph import Graph, layout_for, new_map
from hal_core.graph.layout import Region, Spot, image_order, place
from hal_core.graph.memory import assign_offsets
from hal_core.graph.nodes import INDEXING, Node, Number, Origin, Use
from hal_core.graph.strides import Sizes, Window, laid_out, plain
from hal_core.graph.tracing import IMAGES
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.tensors.layout import Layout, dense_layout, layout_of
from hal_core.runtime.tensors.tensor import view_of

Address: TypeAlias = tuple[Region, int]
"""A region, and the bytes into it."""


class Planned(NamedTuple):
    """One step of a program."""

    step: Step
    operands: Sequence[Address | None]
    """Its buffers, and then its workspace."""
    origins: tuple[Origin, ...]
    nbytes: int


@dataclass(eq=False)
class Lowered:
    """A graph's steps, and what they need."""

    steps: list[Planned]
    activation_bytes: int
    faults: list[tuple[str, int]]
    """The indexing operations, with the offsets of their fault words."""
    held: list[object]
    read: list[int]
    """The numbers of the arguments that it reads. Only their failures are passed on."""


class _Located(NamedTuple):
    layout: Layout
    address: Address


def lower(graph: Graph, device: DeviceState, externals: Sequence[Layout]) -> Lowered:
    """Plan a graph whose arguments, and then results, lie so."""
    return _Lowering(graph, device, externals).run()


class _Lowering:
    def __init__(self, graph: Graph, device: DeviceState, externals: Sequence[Layout]) -> None:
        self._graph = graph
        self._device = device
        self._alignment = min(device.context.alignment, MAX_ALIGNMENT)
        self._spots = place(
            graph,
            [
                Spot(Region(0, x.spec.alignment, number), plain(x.spec.shape, x.spec.strides))
                for number, x in enumerate(externals)
            ],
        )
        self._steps: list[Planned] = []
        self._shared: list[Region] = []
        self._copies: dict[tuple[Use, Sizes], Spot] = {}
        self._faults: list[tuple[str, int]] = []
        self._fault_words = Region(last=sys.maxsize)
        self._held: list[object] = []

    def run(self) -> Lowered:
        for node in self._graph.nodes:
            if node.kind in ("argument", "other"):
                continue
            try:
                for call in calls.calls_of(node):
                    self._emit(node, call)
            except UnsupportedError as error:
                labels = [f"{inert(label)}: " for _, label in node.origins if label]
                raise UnsupportedError(f"{''.join(labels[:1])}{error}") from None
        nbytes = assign_offsets(self._shared)
        faults = [(name, self._fault_words.offset + offset) for name, offset in self._faults]
        read = [node.source for node in self._graph.nodes if node.kind == "argument" and node.users]
        return Lowered(self._steps, nbytes, faults, [*self._held, *self._graph.held], read)

    def _emit(self, node: Node, call: calls.Call) -> None:
        inputs = list(call.inputs)
        if node.kind in IMAGES:
            for number, use in enumerate(inputs):
                if type(use) is Use and len(use.shape) == len(node.whole.shape):
                    inputs[number] = self._as_image(use, image_order(node), node)
        sources = [x if x is None or type(x) is _Located else self._locate(x, node) for x in inputs]
        target = self._target(node, call.window or node.whole[1:])
        targets = [target]
        for other in node.others:
            spot = self._spots.setdefault(other, Spot(Region(other.layout.nbytes), ()))
            strides = spot.strides or other.whole.strides
            targets.append(self._at(other.whole, spot.region, strides, spot.offset))
        if node.kind in INDEXING:
            self._faults.append((node.kind, self._fault_words.nbytes))
            word = dense_layout(self._device, (), as_dtype("int32"))
            targets.append(_Located(word, (self._fault_words, self._fault_words.nbytes)))
            self._fault_words.nbytes += MAX_ALIGNMENT
        if call.operation is not calls.COPY or sources[0] != target:
            self._add(call, inputs, sources, targets, node.origins)

    def _add(
        self,
        call: calls.Call,
        inputs: Sequence[Any],
        sources: Sequence[_Located | None],
        targets: Sequence[_Located],
        origins: tuple[Origin, ...],
    ) -> None:
        weights = inputs[1] if len(inputs) > 1 else None
        prepared = calls.plan(
            call,
            [None if source is None else source.layout for source in sources],
            [target.layout for target in targets],
            packs_once=type(weights) is Use and weights.node.is_constant,
        )
        packer, step, now = prepared.packer, prepared.step, len(self._steps)
        operands: list[Any] = [None if x is None else x.address for x in (*sources, *targets)]
        nbytes = 0
        for number, use in enumerate(inputs):
            if type(use) is Use and use.node.is_constant:
                constants = self._graph.constants
                if packer and packer.packing.operand == number:
                    value, offset = constants.packed(use, packer), 0
                else:
                    value, offset = constants.value(use.node), operands[number][1]
                self._held.append(value)
                operands[number] = Region(fixed=view_of(value).buffer), offset
        operands.append((Region(step.workspace_bytes), 0) if step.workspace_bytes else None)
        for operand in operands:
            if operand and (region := operand[0]).external is None and region.fixed is None:
                if region.first < 0:
                    region.first = now
                    self._shared.append(region)
                region.last = max(region.last, now)
        for located in (*sources, *targets):
            if located and located.layout.device:
                low, high = located.layout.extent
                nbytes += min(high - low, located.layout.nbytes)
        self._steps.append(Planned(step, operands, origins or (("copy", None),), nbytes))

    def _at(self, use: Use, region: Region, strides: Sizes, offset: int) -> _Located:
        nbytes = offset * use.dtype.itemsize
        alignment = alignment_of(min(region.alignment, self._alignment) | nbytes)
        layout = layout_of(self._device, use.shape, strides, use.dtype, alignment)
        return _Located(layout, (region, nbytes))

    def _locate(self, use: Use | Number, user: Node) -> _Located:
        if isinstance(use, Number):
            number = calls.number_view(use)
            return _Located(number.layout, (Region(fixed=number.buffer), 0))
        node = use.node
        if node.is_constant:
            return self._at(use, Region(0, node.layout.spec.alignment), use.strides, use.offset)
        spot = self._spots[node]
        found = spot.locate(node, use[1:])
        if found is None:
            spot = self._copy(node.whole, node.whole.strides, user)
            found = use.strides, use.offset
        return self._at(use, spot.region, *found)

    def _target(self, node: Node, window: Window) -> _Located:
        spot = self._spots[node]
        found = spot.locate(node, window)
        assert found is not None, "a join is placed only where all of its windows lie"
        return self._at(Use(node, *window), spot.region, *found)

    def _as_image(self, use: Use, order: Sizes, user: Node) -> Use | _Located:
        """Return an operand with its axes in this order in memory, by a copy if need be."""
        wanted = laid_out(use.shape, order)
        if use.node.is_constant:
            if use.strides == wanted:
                return use
            copy = new_map("copy", [use], layout_for(use, order=order))
            return self._graph.add(copy).whole
        spot = self._spots[use.node]
        found = spot.locate(use.node, use[1:])
        strides = found[0] if found else use.strides
        is_in_order = memory_order(use.shape, strides) == memory_order(use.shape, wanted)
        if is_in_order and (1 in strides or use.size == 1):
            return use
        return self._at(use, self._copy(use, wanted, user).region, wanted, 0)

    def _copy(self, use: Use, strides: Sizes, user: Node) -> Spot:
        if (use, strides) not in self._copies:
            source = self._locate(use, user)
            spot = self._copies[use, strides] = Spot(Region(source.layout.nbytes), strides)
            call = calls.copy_call(use, user.options or Options())
            origins = tuple(("copy", label) for _, label in user.origins[:1])
            self._add(call, (), [source, None], [self._at(use, spot.region, strides, 0)], origins)
        return self._copies[use, strides]
