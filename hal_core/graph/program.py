"""A function's steps for one set of shapes, and how a call runs them.

The first call runs the steps one by one, so shapes that never come again cost no capture. The
second has the vendor capture them, with the addresses that both calls had. A step that touches an
argument or a result which has moved runs outside the graph, on the caller's own memory. So nothing
is copied in or out, and weights that are passed as arguments are captured like constants.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hal_core.contract import Buffer, NativeStream, Run
from hal_core.contract._arrays import as_dtype
from hal_core.graph.lowering import Lowered, Planned
from hal_core.runtime.copies.faults import with_checks
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.streams.recording import capture_natively
from hal_core.runtime.streams.state import StreamState
from hal_core.runtime.tensors.layout import Layout, dense_layout
from hal_core.runtime.tensors.view import View, new_view

_SHORTEST_GRAPH = 2  # Fewer steps are launched as quickly by themselves.


class _Bound(NamedTuple):
    """A step with its buffers, but for those of the caller's memory."""

    run: Run
    buffers: list[Any]
    workspace: Buffer | None
    open: list[tuple[int, int, int]]
    """For each of those: its place among the buffers, the external's number, and an offset."""


class _Binding(NamedTuple):
    step: Step
    addresses: list[int | None]
    """Of the externals; None for one that moves."""
    is_final: bool


class Activations:
    """The buffer that holds the intermediate values of all of a function's programs."""

    def __init__(self, device: DeviceState, nbytes: int, stream: StreamState) -> None:
        self.view = new_view(_bytes(device, nbytes), stream.direct)
        self.nbytes = getattr(self.view.record, "size", 0)
        self.bindings = weakref.WeakKeyDictionary[Program, _Binding]()


class Program:
    """Threads may run it at once: their writes to the activation buffer put them in order."""

    def __init__(
        self, device: DeviceState, lowered: Lowered, results: list[Layout], written: list[int]
    ) -> None:
        self.device = device
        self.lowered = lowered
        self.results = results
        self.written = written
        """The numbers of the arguments that it writes."""

    def run(
        self, arguments: list[View], stream: StreamState, shared: Callable[..., Activations]
    ) -> list[View]:
        """Queue the work, or add it to the caller's capture, and return the results."""
        lowered, recording = self.lowered, stream.recording
        if recording is None:
            results = [new_view(layout, stream.direct) for layout in self.results]
            activations = shared(self.device, lowered.activation_bytes, stream)
            scratch = activations.view
        else:
            results = [recording.new_view(layout) for layout in self.results]
            scratch = recording.new_view(_bytes(self.device, lowered.activation_bytes))
        buffers, reads, writes = self._accesses(arguments, results, scratch)
        if recording is None:
            step = self._bind(activations, buffers, stream.priority)
            if lowered.faults:
                step, words = with_checks(step, self._faults(scratch), stream)
                writes.append(words)
        else:
            on_host = [planned.step.entry for planned in lowered.steps if _is_on_host(planned)]
            step = _step(self._bound(scratch.buffer), self, *on_host[:1])
            recording.faults += self._faults(scratch)
        stream.submit(step, buffers, reads, writes)
        return results

    def run_apart(self, arguments: list[View], stream: StreamState, names: Sequence[str]) -> None:
        """Queue each step by itself, under a name."""
        scratch = new_view(_bytes(self.device, self.lowered.activation_bytes), stream.direct)
        results = [new_view(layout, stream.direct) for layout in self.results]
        accesses = self._accesses(arguments, results, scratch)
        steps = zip(self.lowered.steps, self._bound(scratch.buffer), names, strict=True)
        for planned, bound, name in steps:
            stream.submit(Step(name, planned.step.entry, _step([bound], self).run), *accesses)

    def _accesses(
        self, arguments: list[View], results: list[View], scratch: View
    ) -> tuple[list[Buffer], list[View], list[View]]:
        """Return a call's buffers, what it reads and what it writes."""
        return (
            [view.buffer for view in (*arguments, *results)],
            [arguments[number] for number in self.lowered.read],
            [scratch, *results, *[arguments[number] for number in self.written]],
        )

    def _faults(self, scratch: View) -> list[tuple[str, View]]:
        return [(name, scratch.part((4,), (1,), offset)) for name, offset in self.lowered.faults]

    def _bind(self, activations: Activations, buffers: list[Buffer], priority: int) -> Step:
        addresses = [buffer.address for buffer in buffers]
        binding = activations.bindings.get(self)
        if binding is None:
            step = _step(self._bound(activations.view.buffer), self.lowered)
            activations.bindings[self] = _Binding(step, addresses, False)
            return step
        if addresses != binding.addresses or not binding.is_final:
            kept = [
                a if a == b else None for a, b in zip(addresses, binding.addresses, strict=True)
            ]
            if kept != binding.addresses or not binding.is_final:
                step = self._capture(activations.view.buffer, buffers, kept, priority)
                binding = activations.bindings[self] = _Binding(step, kept, True)
        return binding.step

    def _capture(
        self, scratch: Buffer, buffers: list[Buffer], kept: list[int | None], priority: int
    ) -> Step:
        def is_fixed(pair: tuple[Planned, _Bound]) -> bool:
            moves = any(kept[number] is None for _, number, _ in pair[1].open)
            return not (moves or _is_on_host(pair[0]))

        stages, entry = list[_Bound](), "core:replay"
        pairs = zip(self.lowered.steps, self._bound(scratch), strict=True)
        for fixed, group in itertools.groupby(pairs, is_fixed):
            run = [bound for _, bound in group]
            if fixed and len(run) >= _SHORTEST_GRAPH:
                queue = functools.partial(_run_all, run, None, buffers)
                if native := capture_natively(self.device, priority, queue):
                    launch = functools.partial(_launch, native)
                    run, entry = [_Bound(launch, [], None, [])], f"{self.device.plugin.name}:graph"
            stages += run
        return _step(stages, self.lowered, entry)

    def _bound(self, scratch: Buffer) -> list[_Bound]:
        bound = []
        for planned in self.lowered.steps:
            buffers, unknown = list[Any](), []
            for place, operand in enumerate(planned.operands):
                buffer = None
                if operand is not None:
                    region, offset = operand
                    if region.external is not None:
                        unknown.append((place, region.external, offset))
                    elif region.fixed is not None:
                        buffer = region.fixed.at(offset) if offset else region.fixed
                    else:
                        buffer = scratch.at(region.offset + offset)
                buffers.append(buffer)
            bound.append(_Bound(planned.step.run, buffers[:-1], buffers[-1], unknown))
        return bound


def _bytes(device: DeviceState, nbytes: int) -> Layout:
    return dense_layout(device, (nbytes,), as_dtype("uint8"))


def _is_on_host(planned: Planned) -> bool:
    return planned.step.entry.startswith("host:")


def _launch(native: Any, stream: NativeStream, *unused: object) -> None:
    native.launch(stream)


def _run_all(
    stages: Sequence[_Bound], held: object, externals: Sequence[Any], stream: NativeStream
) -> None:
    for run, buffers, workspace, unknown in stages:
        if unknown:
            buffers = buffers.copy()
            for place, number, offset in unknown:
                buffers[place] = externals[number].at(offset) if offset else externals[number]
        run(stream, buffers, workspace)


def _step(stages: Sequence[_Bound], held: object, entry: str = "core:replay") -> Step:
    """Return one step for many. It keeps `held` alive for as long as it is queued."""
    return Step("jit", entry, lambda stream, buffers, _: _run_all(stages, held, buffers, stream))
