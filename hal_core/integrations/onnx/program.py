"""A network on a device: its steps, and a captured graph for each set of input shapes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.arithmetic import ARITHMETIC, REWRITTEN
from hal_core.integrations.onnx.fusion import is_layer
from hal_core.integrations.onnx.network import FLOATS, Array, Network, Node
from hal_core.integrations.onnx.views import VIEWS, row_major
from hal_core.integrations.onnx.windows import WINDOWS, Layer

_FUNCTIONS = {**VIEWS, **ARITHMETIC, **WINDOWS, **REWRITTEN}
_MOST_GRAPHS = 8


@dataclass
class _Step:
    node: Node
    function: Callable[..., Any]
    inputs: list[str]
    finished: list[str] = field(default_factory=list)
    """Values that no later step needs. Dropping them lets the graph reuse their memory."""


@dataclass
class _Replay:
    graph: hal.Graph
    inputs: dict[str, Any]
    outputs: list[Any]


class Program:
    """Floating-point values are tensors. Integers are shapes and indices, and stay on the host."""

    def __init__(self, network: Network, device: hal.Device) -> None:
        self._device = device
        self._outputs = network.outputs
        self._steps = [self._step(network, node) for node in network.nodes]
        last_users = {name: step for step in self._steps for name in step.inputs}
        for name, step in last_users.items():
            if name not in network.outputs:
                step.finished.append(name)
        used = [name for name in (*last_users, *network.outputs) if name in network.constants]
        self._constants = {name: self._placed(network.constants[name]) for name in used}
        self._replays: dict[tuple[Any, ...], _Replay | None] = {}
        """The most recently used comes last. None stands for shapes that have run only once."""
        self._lock = threading.Lock()

    def run(self, feeds: dict[str, Any]) -> list[Array]:
        """Run on the device's current stream, and wait for the outputs.

        Shapes are captured when they come again, so that those which never do cost no graph.
        """
        options = hal.current_options()
        key = (options, *map(_signature, feeds.values()))
        with self._lock:
            # Work on the host cannot be captured.
            repeated = key in self._replays and not options.host_fallback
            replay = self._replays.pop(key, None)
            if not repeated:
                outputs = self._compute({name: self._placed(x) for name, x in feeds.items()})
            else:
                replay = replay or self._capture(feeds)
                for name, buffer in replay.inputs.items():
                    if isinstance(buffer, hal.Tensor):
                        buffer.copy_from(feeds[name])
                replay.graph.replay(stream=self._device.current_stream)
                outputs = replay.outputs
            self._replays[key] = replay
            if len(self._replays) > _MOST_GRAPHS:
                del self._replays[next(iter(self._replays))]
            return [y.numpy() if isinstance(y, hal.Tensor) else np.array(y) for y in outputs]

    def _step(self, network: Network, node: Node) -> _Step:
        if not is_layer(network, node):
            return _Step(node, functools.partial(_FUNCTIONS[node.operator], node), node.inputs)
        w, bias = network.constants[node.inputs[1]], network.constants.get(node.input(2))
        with _naming(node):
            layer = Layer(node, w, bias, self._device)
        return _Step(node, layer, [node.inputs[0], node.input(3)])

    def _placed(self, value: Any) -> Any:
        if isinstance(value, hal.Tensor):
            return value.to(self._device)
        return self._device.tensor(value) if value.dtype in FLOATS else value

    def _capture(self, feeds: dict[str, Any]) -> _Replay:
        inputs = {
            name: self._device.empty(x.shape, x.dtype) if x.dtype in FLOATS else x.copy()
            for name, x in feeds.items()
        }
        # A stream of its own, since a capture takes in what other threads submit there.
        with self._device.stream().capture() as graph:
            return _Replay(graph, inputs, self._compute(inputs))

    def _compute(self, inputs: dict[str, Any]) -> list[Any]:
        values = {**self._constants, **inputs}
        for step in self._steps:
            with _naming(step.node):
                values[step.node.output] = step.function(*map(values.get, step.inputs))
            for name in step.finished:
                values.pop(name, None)
        outputs = (values[name] for name in self._outputs)
        return [row_major(y) if isinstance(y, hal.Tensor) else y for y in outputs]


def _signature(value: Any) -> tuple[Any, ...]:
    return value.shape, None if value.dtype in FLOATS else value.tobytes()


@contextlib.contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:  # NumPy's too, from the arithmetic on shapes
        raise hal.ArgumentError(f"{node.label}: {error}") from error
    except hal.UnsupportedError as error:
        raise hal.UnsupportedError(f"{node.label}: {error}") from error
