"""A convolution whose weights stay the same."""

from __future__ import annotations

import copy
import functools
from typing import Any, cast

import numpy as np

from hal_core.contract import BoundedCache, Options
from hal_core.ops import checks
from hal_core.ops.conv import FORWARD_INPUTS, Shapes, describe_forward
from hal_core.ops.dispatch import PLAN_ONLY, Call, Operand, Operator, without_running
from hal_core.ops.geometry import Axes, Padding, Sizes
from hal_core.ops.options import SETTING
from hal_core.ops.plans import Plan, PlanCache
from hal_core.runtime import transfer
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.compute import compute
from hal_core.runtime.device import Device
from hal_core.runtime.interchange import as_tensor
from hal_core.runtime.lane import WorkspaceError
from hal_core.runtime.layout import dense_layout
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor, new_tensor

_LAYER = Operator(
    "conv",
    functools.partial(describe_forward, constant_weights=True),
    FORWARD_INPUTS,
    optional=FORWARD_INPUTS[2:],
)
_MOST_PLANS = 64
_MOST_PACKINGS = 4


class Conv:
    """`hal.conv` with a snapshot of the weights and bias, packed once. Threads may share it."""

    def __init__(
        self,
        w: Operand,
        bias: Operand | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str = "channels_first",
        flip: bool = False,
        activation: str | None = None,
        stream: Stream | None = None,
    ) -> None:
        forbid_during_capture("Making a Conv")
        geometry = (stride, padding, dilation, groups, layout, flip)
        w = as_tensor(w, "Conv: w", stream, for_any_stream=True)
        bias = None if bias is None else as_tensor(bias, "Conv: bias", stream, for_any_stream=True)
        _check_early(w, bias, activation, geometry)
        stream = w.device._stream_or_current(stream)
        self._parameters = copy.deepcopy((activation, *geometry))
        self._w = transfer.duplicate(w, stream, w._layout.order)
        self._bias = None if bias is None else transfer.duplicate(bias, stream)
        if not stream._lane.synchronous:
            _wait_if_foreign(stream, w, bias)
        self._plans: PlanCache[tuple[Plan, Tensor]] = PlanCache(_MOST_PLANS)
        self._packed: BoundedCache[object, Tensor] = BoundedCache(_MOST_PACKINGS)

    @property
    def device(self) -> Device:
        """Where its weights are."""
        return self._w.device

    def __call__(
        self,
        x: Operand,
        residual: Operand | None = None,
        *,
        out: Operand | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """Return `activation(conv(x, w) + bias + residual)`."""
        try:
            ready = self._plans.get(_key(x, residual, out))
        except (AttributeError, TypeError):
            ready = None
        if ready is None:
            inputs, out = _LAYER.import_operands((x, self._w, self._bias, residual), out, stream)
            x, _, _, residual = inputs
            ready = self._plans.get(_key(x, residual, out)) or self._prepare(inputs, out, stream)
        plan, weights = ready
        packing = weights._record.writer
        if packing is not None and packing.failure is not None and weights is not self._w:
            self._packed.clear()  # One failed packing must not spoil the layer for good.
            self._plans.clear()
            plan, weights = self._prepare((x, self._w, self._bias, residual), out, stream)
        if plan._step is None or stream is PLAN_ONLY:
            return without_running(plan, out, stream)
        inputs = (x, weights, self._bias, residual)
        try:
            return compute(plan._step, plan._output, inputs, out, stream, _LAYER.check_out)
        except WorkspaceError as shortage:
            inputs = (x, self._w, self._bias, residual)
            _LAYER.plan_smaller(inputs, self._parameters, out, plan, shortage)
        self._plans.clear()
        return self(x, residual, out=out, stream=stream)

    def plan(
        self, x: Operand, residual: Operand | None = None, *, out: Operand | None = None
    ) -> Plan:
        """Say which entry a call with these operands runs, and why, without running it."""
        return cast("Plan", self(x, residual, out=out, stream=PLAN_ONLY))

    def __repr__(self) -> str:
        return f"<Conv with {self._w.dtype.name} weights {self._w.shape} on {self.device}>"

    def _prepare(
        self, inputs: tuple[Any, ...], out: Tensor | None, stream: Any
    ) -> tuple[Plan, Tensor]:
        plan = _LAYER.plan(inputs, self._parameters, out)
        if stream is PLAN_ONLY:
            return plan, self._w
        packer, weights = plan._packer, self._w
        if packer is not None:
            packed = self._packed.get(packer.key)
            if packed is None:
                stream = self.device._stream_or_current(stream)
                layout = dense_layout(self.device, (packer.nbytes,), np.dtype(np.uint8))
                packed = new_tensor(layout, stream._direct)
                # Queued at once, so that a graph which is being captured does not pack each time.
                buffers = (weights._buffer, packed._buffer)
                stream._queue(packer.step, buffers, (weights._record,), (packed._record,))
                self._packed.put(packer.key, packed)
            weights = packed
        return self._plans.put(_key(inputs[0], inputs[3], out), (plan, weights))


def _key(x: Any, residual: Any, out: Any) -> tuple[Any, ...]:
    return (
        x._layout,
        None if residual is None else residual._layout,
        None if out is None else out._layout,
        SETTING.get(),
    )


def _wait_if_foreign(stream: Stream, *sources: Tensor | None) -> None:
    """Finish the snapshot of memory that its owner may change without the core's knowledge."""
    if any(source is not None and source._buffer.owner is not None for source in sources):
        stream.synchronize()


def _check_early(
    w: Tensor, bias: Tensor | None, activation: Any, geometry: tuple[Any, ...]
) -> None:
    """Refuse at construction all that would be wrong for any input."""
    call = Call("Conv", None, Options())
    groups, layout = geometry[3:5]
    axes = Axes(call, layout, "w", w.shape)
    channels = axes.inner_shape(w.shape)[1] * (
        groups if isinstance(groups, int | np.integer) else 1
    )
    Shapes(call, axes.user_shape((1, int(channels), *[2**62] * axes.rank)), w.shape, *geometry)
    checks.as_activation(call, activation)
    dtype = checks.common_float(call, w=w._layout)
    if bias is not None and bias.device is not w.device:
        raise call.error(f"w is on {w.device}, but bias is on {bias.device}. Move one with `to`.")
    checks.check_bias(call, None if bias is None else bias._layout, w.shape[0], dtype)
