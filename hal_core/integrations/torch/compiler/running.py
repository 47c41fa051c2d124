"""A cut graph as a list of steps, and a call of it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

import hal_core as hal
from hal_core.graph.function import jit_with
from hal_core.integrations.torch.compiler import memory, parts, private, sizes, weights
from hal_core.integrations.torch.compiler.cutting import Cut, example
from hal_core.integrations.torch.compiler.explaining import WATCHERS
from hal_core.integrations.torch.placement import _hal_device, _launch_stream, _lend, _torch_names


@dataclass(frozen=True)
class Role:
    """What a graph is for.

    Attributes:
        weights: The positions of the inputs that seldom change.
        is_frozen: Those are constants.
        first_saved: Of a forward graph in training, the first output that only the backward reads.
        is_backward: Its inputs may be such outputs.
    """

    weights: Collection[int] = ()
    is_frozen: bool = False
    first_saved: int | None = None
    is_backward: bool = False


class _Call:
    """One call's values, by their nodes' numbers: as torch's, and as hal's."""

    __slots__ = ("functions", "ours", "symbols", "theirs")

    def __init__(self, theirs: list[Any], functions: Sequence[Any]) -> None:
        self.theirs, self.functions = theirs, functions
        self.ours: list[Any] = [None] * len(theirs)
        self.symbols: sizes.Symbols = {}


_Step = Callable[[_Call], None]
_AS_IT_IS = contextlib.nullcontext()


class CompiledGraph:
    """A graph that runs on a device of hal's: in torch's memory, if that is where it lies."""

    def __init__(self, graph: Graph, cut: Cut, device: hal.Device, role: Role) -> None:
        self._cut, self._device, self._role = cut, device, role
        self._is_native = is_native(cut.place, device)
        inputs = graph.find_nodes(op="placeholder")
        self._number = {node: n for n, node in enumerate(dict.fromkeys([*inputs, *graph.nodes]))}
        self._weights = [x for n, x in enumerate(inputs) if n in role.weights and _is_tensor(x)]
        attributes = graph.find_nodes(op="get_attr")
        self._frozen = self._weights if role.is_frozen else []
        self._blank: list[Any] = [None] * len(self._number)
        for node in attributes:
            self._blank[self._number[node]] = example(node)
        del self._blank[: len(inputs)]
        self._symbols: set[str] = set()
        self._readers = [(self._number[x], *r) for x in inputs for r in self._new_symbols(x)]
        self._in_torch, self._in_hal = {*inputs, *attributes}, set[Node]()
        self._steps: list[tuple[_Step, list[Node]]] = []
        self._parts: list[parts.Part] = []
        (output,) = graph.find_nodes(op="output")
        self._plan(output, {*self._frozen, *filter(_is_tensor, attributes)})
        self._outputs = [self._getter(value) for value in output.args[0]]
        self._sequence = self._with_last_uses(output.all_input_nodes)
        self._freezer = weights.Freezer(self._jit)
        self._frozen_numbers = [self._number[node] for node in self._frozen]
        self._probes = self._choose_probes(graph)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if private.has_tangents(inputs):
            raise hal.UnsupportedError(
                "A model that hal has compiled has no forward-mode derivative. Call "
                "`torch.func.jvp` inside the compiled function, or use the plain model."
            )
        theirs = inputs + self._blank
        inputs.clear()
        if self._probes and not WATCHERS:
            likely = self._freezer.latest([theirs[number] for number in self._probes])
            if likely is not None:  # The device then works while the other weights are checked.
                results = self._run(_Call(theirs.copy(), likely))
                if self._functions(theirs) is likely:
                    return results
        return self._run(_Call(theirs, self._functions(theirs)))

    def _functions(self, theirs: list[Any]) -> list[Any]:
        frozen = [theirs[number] for number in self._frozen_numbers]
        return self._freezer(frozen, [theirs[number] for number in self._probes])

    def _choose_probes(self, graph: Graph) -> list[int]:
        """Return the weights to check before a run that may be thrown away; none if none may be.

        One tells a class's instances apart. Integers might index out of range if they were stale.
        """
        has_effects = any(isinstance(stage, Node) for stage in self._cut.stages) or any(
            private.writes(node.target) for node in graph.nodes
        )
        if has_effects or not (self._is_native and self._device.info.is_accelerator):
            return []
        integers = [x for x in self._frozen if not example(x).is_floating_point()]
        return [self._number[node] for node in (*self._frozen[:1], *integers)]

    def _run(self, call: _Call) -> list[Any]:
        theirs = call.theirs
        for number, name, read in self._readers:
            call.symbols[name] = read(theirs[number])
        if not (self._is_native or self._role.is_backward):
            trained = self._weights if self._role.first_saved is not None else ()
            weights.before_forward(theirs[self._number[node]] for node in trained)
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        with (
            _launch_stream(self._cut.place) if self._is_native else _AS_IT_IS,
            hal.options(deterministic=True) if is_deterministic else _AS_IT_IS,
        ):
            for step, ended in self._sequence:
                step(call)
                for number in ended:
                    theirs[number] = call.ours[number] = None
        if self._role.is_backward:
            weights.after_backward()
        return [get(call) for get in self._outputs]

    def _plan(self, output: Node, constants: set[Node]) -> None:
        cut, first_saved = self._cut, self._role.first_saved
        results: Any = output.args[0]
        kept = [] if self._is_native or first_saved is None else results[first_saved:]
        saved = {node for node in kept if isinstance(node, Node) and node not in cut.views}
        shown = [x for x in results[: len(results) - len(kept)] if isinstance(x, Node)]
        shown += [node for node in kept if node in cut.views]
        exported = {cut.base(node) for node in shown}
        exported.update(x for s in cut.stages if isinstance(s, Node) for x in cut.sources(s))
        # From the end, so that each part knows which of its values the later ones take.
        built, taken = {}, set[Node]()
        for place, stage in reversed(list(enumerate(cut.stages))):
            if isinstance(stage, list):
                made = [node for node in stage if not private.writes(node.target)]
                written = [node for node in made if node in exported and self._is_native]
                leaving = taken | exported | saved
                returned = [node for node in made if node in leaving and node not in written]
                built[place] = parts.Part(stage, cut, self._device, constants, written, returned)
                taken.update(built[place].inputs)
        for place, stage in enumerate(cut.stages):
            if isinstance(stage, Node):
                self._add_torch(stage)
                continue
            self._add_part(built[place])
            for node in built[place].returned:
                if node in exported or node in saved:
                    self._add_download(node, node in exported, node in saved)
        for node in output.all_input_nodes:
            self._need_in_torch(node)

    def _new_symbols(self, node: Node) -> list[tuple[str, Callable[[Any], Any]]]:
        return sizes.readers(example(node), self._symbols)

    def _getter(self, value: Any) -> Callable[[_Call], Any]:
        """Return what gives an argument of a node in torch."""
        if isinstance(value, list | tuple):
            getters = [self._getter(item) for item in value]
            return lambda call: [get(call) for get in getters]
        if not isinstance(value, Node):
            return lambda call: value
        if value in self._cut.numbers:
            evaluate = sizes.evaluator(example(value))
            return lambda call: evaluate(call.symbols)
        number = self._number[value]
        return lambda call: call.theirs[number]

    def _need_in_torch(self, node: Node) -> None:
        if node not in self._in_torch and node not in self._cut.numbers:
            self._add_torch(node)

    def _add_torch(self, node: Node) -> None:
        for source in node.all_input_nodes:
            self._need_in_torch(source)
        target: Any = node.target
        number, readers = self._number[node], self._new_symbols(node)
        args = self._getter(node.args)
        kwargs = {name: self._getter(value) for name, value in node.kwargs.items()}
        is_work = node not in self._cut.views and target is not operator.getitem
        explained = hal.ExplainedStep(
            operations=(str(target),),
            labels=(node.name,),
            entry="torch",
            device=str(self._cut.place),
            nbytes=0,
        )

        def step(call: _Call) -> None:
            keywords = {name: get(call) for name, get in kwargs.items()}
            value = call.theirs[number] = target(*args(call), **keywords)
            for name, read in readers:
                call.symbols[name] = read(value)
            for watcher in WATCHERS if is_work else ():
                watcher.append(explained)

        self._in_torch.add(node)
        self._steps.append((step, [node, *node.all_input_nodes]))

    def _importer(self, node: Node) -> Callable[[torch.Tensor], hal.Tensor]:
        device = self._device
        if example(node).device != self._cut.place:
            return memory.number_on(device)
        if self._is_native:
            is_written = any(private.writes(user.target) for user in node.users)
            return functools.partial(_lend, is_written=is_written)
        if node in self._weights:
            return functools.partial(weights.uploaded_weight, device)
        if self._role.is_backward:
            return functools.partial(weights.uploaded_saved, device)
        return lambda tensor: device.tensor(memory.host_array(tensor))

    def _allocator(self, node: Node) -> Callable[[_Call], torch.Tensor]:
        """Return what makes a tensor with the strides that the graph has promised."""
        value = example(node)
        layout = sizes.evaluator((value.shape, value.stride()))
        empty = functools.partial(torch.empty_strided, dtype=value.dtype, device=value.device)
        return lambda call: empty(*layout(call.symbols))

    def _add_part(self, part: parts.Part) -> None:
        place = len(self._parts)
        imports = [
            (self._number[x], self._importer(x)) for x in part.inputs if x not in self._in_hal
        ]
        targets = [(self._number[node], self._allocator(node)) for node in part.written]
        tensors = [self._number[node] for node in (*part.inputs, *part.written)]
        returned = [self._number[node] for node in part.returned]
        numbers = sizes.evaluator(part.numbers)

        def step(call: _Call) -> None:
            theirs, ours, function = call.theirs, call.ours, call.functions[place]
            for number, imported in imports:
                ours[number] = imported(theirs[number])
            for number, allocate in targets:
                theirs[number] = allocate(call)
                ours[number] = _lend(theirs[number])
            arguments = *[ours[number] for number in tensors], *numbers(call.symbols)
            for number, result in zip(returned, function(*arguments), strict=True):
                ours[number] = result
            for watcher in WATCHERS:
                watcher.extend(function.explain(*arguments).steps)

        self._parts.append(part)
        self._in_hal.update(part.inputs, part.written, part.returned)
        self._in_torch.update(part.written)
        self._steps.append((step, [*part.inputs, *part.written, *part.returned]))

    def _add_download(self, node: Node, is_read: bool, is_saved: bool) -> None:
        number, allocate = self._number[node], self._allocator(node)

        def step(call: _Call) -> None:
            # What only the backward graph reads stays on the device, and this is never touched.
            tensor = call.theirs[number] = allocate(call)
            if is_read or private.saved_tensors_are_hooked():
                memory.download(call.ours[number], tensor)
            if is_saved:
                weights.keep_saved(call.ours[number], tensor)

        self._in_torch.add(node)
        self._steps.append((step, [node]))

    def _with_last_uses(self, outputs: Collection[Node]) -> list[tuple[_Step, list[int]]]:
        seen, sequence = set(outputs), []
        for step, used in reversed(self._steps):
            sequence.append((step, [self._number[node] for node in used if node not in seen]))
            seen.update(used)
        return sequence[::-1]

    def _jit(self, frozen: Sequence[torch.Tensor]) -> list[Any]:
        """Return each part's function. Equal parts share one, and so are traced once."""
        given = dict(zip(self._frozen, frozen, strict=True))
        shared: dict[Any, Any] = {}
        functions, packed = [], weights.constants_for(frozen)
        for part in self._parts:
            code = part.code
            # As text, because 1 equals 1.0, and 0.0 equals -0.0.
            key = repr(code.slots), code[1:], *part.constants
            if key not in shared:
                tensors = (given[x] if x in given else example(x) for x in part.constants)
                constants = [memory.constant(tensor) for tensor in tensors]
                trace = functools.partial(parts.trace, code, part.labels, constants)
                shared[key] = jit_with(packed, trace)
            functions.append(shared[key])
        return functions


def is_native(place: torch.device, device: hal.Device) -> bool:
    """Say whether torch's tensors there are in this device's memory."""
    return _torch_names().get(device.info.backend) == place.type and device is _hal_device(place)


def _is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)
