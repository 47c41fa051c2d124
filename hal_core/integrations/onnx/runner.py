"""Runs a schedule: each list of nodes as one `hal.jit` function, and the other nodes between."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.discovery.registry import registry
from hal_core.integrations.onnx.graph import BAD_DATA, Array, Graph, Node, Place, Value
from hal_core.integrations.onnx.namespaces import HOST, as_array, device_namespace
from hal_core.integrations.onnx.precision import with_wide_sums
from hal_core.integrations.onnx.schedule import SMALL, Schedule, as_tuple
from hal_core.integrations.onnx.support import schedule_for
from hal_core.runtime.device import device_state
from hal_core.runtime.engine.process import host_device
from hal_core.runtime.streams.state import stream_for

_MOST_POSITIONS = 8192


class _Key:
    """An array that passes between parts by value, so that `hal.jit` traces anew for another."""

    __slots__ = ("_content", "array")

    def __init__(self, array: Array) -> None:
        self.array = np.array(array)
        self._content = array.shape, array.tobytes()

    def __hash__(self) -> int:
        return hash(self._content)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._content == other._content


def _unwrapped(x: Any) -> Any:
    return x.array if type(x) is _Key else x


class Part:
    """Nodes that are traced and replayed together."""

    guard = None

    def __init__(
        self, nodes: list[Node], plan: Schedule, later: Collection[Value], graph: Graph, xp: Any
    ) -> None:
        made = dict.fromkeys(value for node in nodes for value in node.outputs if value)
        used = dict.fromkeys(value for node in nodes for value in node.needs())
        self.inputs = [value for value in used if value not in made and value not in plan.constants]
        self.outputs = [value for value in made if value in later]
        keyed = {value for node in nodes for value in plan.host_inputs(node)}
        self._keyed = [value in keyed for value in self.inputs]
        self._xp, state = xp, device_state(xp.device)
        self._host = state if state.is_host and state is host_device(registry()) else None
        constants = {value: plan.constants[value] for value in used if value in plan.constants}
        steps = [(node, node in plan.on_host, _operands(node)) for node in nodes]
        # Not a method, so that no cycle keeps a dropped model's memory.
        self.function = hal.jit(
            functools.partial(
                _trace, xp, steps, constants, self.inputs, self.outputs, set(graph.outputs)
            )
        )

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """Return the inputs as keys where shapes depend on them, and else as tensors."""
        return [
            x if x is None or type(x) is _Key else _Key(as_array(x)) if keyed else self._tensor(x)
            for x, keyed in zip(values, self._keyed, strict=True)
        ]

    def _tensor(self, x: Any) -> Any:
        """An array needs no copy if the work on it has ended by the time that a call returns."""
        if self._host and type(x) is np.ndarray and x.flags.c_contiguous:
            stream = stream_for(self._host)
            if stream.queue.synchronous and not stream.recording:
                return x
        return self._xp.asarray(x)


def _operands(node: Node) -> list[int]:
    """Return the places of the inputs that must be tensors when a node runs on the device."""
    operator = node.operator
    others = (*operator.host, *operator.as_is, *operator.unread)
    return [place for place, value in enumerate(node.inputs) if value and place not in others]


def _trace(
    device: Any,
    steps: list[tuple[Node, bool, list[int]]],
    constants: dict[Value, Array],
    inputs: list[Value],
    outputs: list[Value],
    final: set[Value],
    *arguments: Any,
) -> list[Any]:
    """Go through the nodes once. This is what a new shape costs, so the loop is kept short."""
    values: dict[Any, Any] = constants.copy()
    values.update(zip(inputs, map(_unwrapped, arguments), strict=True))
    get, tensor, label, upload = values.get, hal.Tensor, hal.label, device.device.tensor
    with np.errstate(all="ignore"):
        for node, on_host, operands in steps:
            if node.guard and not get(node.guard):
                continue
            given: list[Any] = [*map(get, node.inputs)]
            operator = node.operator
            if not on_host and operator.place is Place.ANYWHERE and not operator.grows:
                for x in given:
                    if x is not None and (
                        isinstance(x, tensor) or (x.size > SMALL and _is_data(x))
                    ):
                        break
                else:
                    on_host = True
            try:
                if on_host:
                    results = operator.function(HOST, node, *given)
                else:
                    with label(node.name):
                        for place in operands:
                            if not isinstance(given[place], tensor):
                                given[place] = upload(given[place])
                        results = operator.function(device, node, *given)
            except (hal.UnsupportedError, *BAD_DATA) as error:
                raise node.failure(error) from error
            if type(results) is tuple:
                values.update(zip(node.outputs, results, strict=False))
                values[None] = None  # It stands for outputs and inputs that are left out.
            else:
                values[node.outputs[0]] = results
    return [_result(get(value), value in final) for value in outputs]


def _is_data(array: Array) -> bool:
    """A table of positions is best cut on the host, since a gather by a run of them is a view."""
    return array.dtype != np.int64 or array.size > _MOST_POSITIONS


def _result(x: Any, is_final: bool) -> Any:
    if isinstance(x, hal.Tensor):
        return hal.copy(x, order="C") if is_final else x
    return None if x is None else _Key(x)


class HostStep:
    """A node that runs between parts."""

    def __init__(self, node: Node, plan: Schedule, device: hal.Device, xp: Any) -> None:
        self.node, self._xp = node, xp
        self.inputs, self.outputs = node.inputs, node.outputs
        self.guard = node.guard
        self._body = None
        if body := node["body"]:
            constants = {v: plan.constants[v] for v in body.inputs if v in plan.constants}
            self._body = Runner(body, device, constants)

    def function(self, *inputs: Any) -> Sequence[Any]:
        """Return the node's outputs."""
        node, operator = self.node, self.node.operator
        try:
            if self._body:
                return as_tuple(operator.function(self._xp, node, self._body.run, *inputs))
            arrays = [x if n in operator.unread else as_array(x) for n, x in enumerate(inputs)]
            with np.errstate(all="ignore"):
                return as_tuple(operator.function(HOST, node, *arrays))
        except (hal.UnsupportedError, *BAD_DATA) as error:
            raise node.failure(error) from error

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        """Return the inputs as arrays or tensors, whichever they are."""
        return [*map(_unwrapped, values)]


Call = Callable[[Part | HostStep, list[Any]], Sequence[Any]]


def call_stage(stage: Part | HostStep, arguments: list[Any]) -> Sequence[Any]:
    """Run a stage."""
    results: Sequence[Any] = stage.function(*arguments)
    return results


class Runner:
    """A graph on a device. It keeps no state between runs, so it needs no lock."""

    def __init__(
        self, graph: Graph, device: hal.Device, known: Mapping[Value, Array] | None = None
    ) -> None:
        xp = device_namespace(device)
        plan = schedule_for(xp, with_wide_sums(graph), known or {})
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._stages: list[tuple[Part | HostStep, list[Any]]] = []
        later: set[Any] = set(graph.outputs)
        for nodes in reversed(plan.stages):
            if isinstance(nodes, Node):
                stage: Part | HostStep = HostStep(nodes, plan, device, xp)
            else:
                stage = Part(nodes, plan, later, graph, xp)
            used = [value for value in (*stage.inputs, stage.guard) if value]
            finished = [value for value in (*used, *stage.outputs) if value not in later]
            self._stages.append((stage, finished))
            later.update(used)
        self._stages.reverse()
        self._constants = {value: x for value, x in plan.constants.items() if value in later}

    def run(self, inputs: Sequence[Any], call: Call = call_stage) -> list[Any]:
        """Return the outputs, each an array or a tensor. `call` may watch the stages."""
        values: dict[Any, Any] = dict(zip(self._inputs, inputs, strict=True)) | self._constants
        for stage, finished in self._stages:
            if not stage.guard or _unwrapped(values.get(stage.guard)):
                results = call(stage, stage.arguments([*map(values.get, stage.inputs)]))
                values.update(zip(stage.outputs, results, strict=False))
                values[None] = None
            for value in finished:
                values.pop(value, None)
        return [_unwrapped(values[value]) for value in self._outputs]
