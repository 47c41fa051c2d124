"""An operation whose constants stay the same from call to call."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, BoundedCache
from hal_core.planning.dispatch import PLAN_ONLY, Operator, frozen, key_function
from hal_core.planning.plans import Packer, PlanCache, Prepared
from hal_core.runtime.copies.assigning import duplicate
from hal_core.runtime.engine.ordering import Submission
from hal_core.runtime.interop.importing import as_view
from hal_core.runtime.stream import Stream, stream_state
from hal_core.runtime.streams.recording import forbid_during_capture
from hal_core.runtime.streams.state import StreamState, stream_for
from hal_core.runtime.tensors.layout import dense_layout
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View, new_view


def imported_weights(
    name: str, w: Any, bias: Any, stream: Stream | None
) -> tuple[View, View | None, StreamState]:
    """Return a new layer's weights and bias, and the stream that takes their snapshot."""
    forbid_during_capture(f"Making a {name}")
    state = stream_state(stream)
    w = as_view(w, f"{name}: w", state, for_any_stream=True)
    bias = None if bias is None else as_view(bias, f"{name}: bias", state, for_any_stream=True)
    device = w.layout.device
    if bias and bias.layout.device is not device:
        raise ArgumentError(
            f"{name}: w is on {device}, but bias is on {bias.layout.device}. Move one with `to`."
        )
    return w, bias, stream_for(device, state)


class Layer(Operator):
    """Holds a snapshot of the inputs that follow the first, and their packed forms.

    A call gives the other inputs, and no parameters. Layers share their plans through `shared`.
    """

    def __init__(
        self,
        shared: Operator,
        constants: Sequence[View | None],
        parameters: tuple[Any, ...],
        stream: StreamState,
    ) -> None:
        super().__init__(shared.operation)
        self.plans = PlanCache(64)
        self.constants = tuple(
            None if v is None else Tensor(duplicate(v, stream, v.layout.order)) for v in constants
        )
        for constant in self.constants:
            if constant is not None:
                view_of(constant).readonly = True  # So `hal.jit` takes no snapshot of its own.
        self._inputs = self._inputs[:1] + self._inputs[1 + len(constants) :]
        self._key = key_function(len(self._inputs), 0)
        self._shared = shared
        self._values = tuple(map(frozen, copy.deepcopy(parameters)))
        self._packed: BoundedCache[object, tuple[Tensor, Submission]] = BoundedCache(4)
        # Another library may change its own memory without the core's knowledge.
        if not stream.queue.synchronous and any(
            v and v.buffer.owner is not None for v in constants
        ):
            Stream(stream).synchronize()

    def unbound(
        self, inputs: tuple[Any, ...], parameters: tuple[Any, ...]
    ) -> tuple[Operator, tuple[Any, ...], tuple[Any, ...]]:
        return self._shared, (inputs[0], *self.constants, *inputs[1:]), self._values

    def _prepare(
        self, key: Any, inputs: tuple[Any, ...], parameters: tuple[Any, ...], out: Any, stream: Any
    ) -> Prepared:
        operands = list(self.unbound(inputs, parameters)[1])
        prepared: Prepared = self._shared.run(tuple(operands), self._values, out, PLAN_ONLY)
        if stream is PLAN_ONLY:
            return prepared
        packer, packing = prepared.packer, None
        if packer is not None:
            number = packer.packing.operand
            operands[number], packing = self._pack(packer, view_of(operands[number]), stream)
        constants = tuple(operands[1 : 1 + len(self.constants)])
        return self.plans.put(
            key, replace(prepared, constants=constants, packing=packing, sequences=())
        )

    def _pack(self, packer: Packer, source: View, stream: Any) -> tuple[Tensor, Submission]:
        known = self._packed.get(packer.key)
        if known is not None and known[1].failure is None:
            return known
        state = stream_for(source.layout.device, stream_state(stream))
        return self._packed.put(packer.key, pack(packer, source, state))


def pack(packer: Packer, source: View, stream: StreamState) -> tuple[Tensor, Submission]:
    """Return a constant's packed form, and the work that makes it."""
    layout = dense_layout(stream.device, (packer.packing.nbytes,), np.dtype(np.uint8))
    packed = new_view(layout, stream.direct)
    # Queued at once, so that a graph which is being captured does not pack each time.
    buffers = source.buffer, packed.buffer
    return Tensor(packed), stream.run_now(packer.step, buffers, (source.record,), (packed.record,))
