"""A convolution whose weights stay the same."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal_core.contract import Call
from hal_core.contract._recovery import recovering
from hal_core.contract.operations._epilogue import as_activation, check_bias
from hal_core.contract.operations._windows import Axes, Padding, Sizes
from hal_core.contract.operations.conv import CONV, Shapes
from hal_core.ops.conv import GEOMETRY
from hal_core.ops.quantization import (
    LayerQuantization,
    Quantization,
    is_quantized,
    quantized_operator,
)
from hal_core.planning.dispatch import PLAN_ONLY, Operand, Operator
from hal_core.planning.layers import Layer, imported_weights
from hal_core.planning.plans import Plan
from hal_core.runtime.device import Device, facade
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.tensor import Tensor

_SHARED = Operator(CONV, "activation", *GEOMETRY, packs_once=True)


class Conv:
    """`hal.conv` with a snapshot of the weights and bias, packed once. Threads may share it.

    Args:
        w: The weights. The layer runs on their device, and later changes to them do not reach it.
        bias: One value for each output channel. It may be float32 beside half precision.
        stride: The window's step: a number, or one for each spatial axis.
        padding: Zeros round the image: a number; a number or a (before, after) pair for each
            spatial axis; "valid" for none; "same" for an output of the input's size over the
            stride, with any odd zero at the end; or "same_lower", with it at the start.
        dilation: The step between the kernel's taps: a number, or one for each spatial axis.
        groups: Splits the input and output channels into that many independent convolutions.
        layout: What the axes mean. With "channels_first" ("NCHW") images are (N, C, ...) and
            weights (O, C / groups, ...); with "channels_last" ("NHWC") they are (N, ..., C) and
            (O, ..., C / groups). Strides say how memory lies, and channels last is the fastest.
        flip: True convolution, with the kernel reversed. The default is cross-correlation.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        quantization: The scales and zero points of int8 or uint8 operands. Their bias is int32 or
            float32, and without scales their result is the exact int32 sum.
        stream: Where the snapshot is queued; by default the device's current stream.

    Raises:
        ArgumentError: These would be wrong for any input.
        CaptureError: A graph is being captured.

    Example:
        >>> layer = hal.Conv(np.float32([[[1, -1]]]), activation="relu")
        >>> layer(np.float32([[[3, 1, 2]]])).numpy().tolist()
        [[[2.0, 0.0]]]
    """

    @recovering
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
        quantization: Quantization | None = None,
        stream: Stream | None = None,
    ) -> None:
        w, bias, state = imported_weights("Conv", w, bias, stream)
        geometry = (stride, padding, dilation, groups, layout, flip)
        call, spec = Call("Conv"), w.layout.spec
        _check_geometry(call, spec.shape, geometry)
        self._w: Layout = w.layout
        self._scales = None
        if is_quantized(spec, quantization):
            self._scales = LayerQuantization("Conv", quantization, w, bias, activation, state)
            parameters = activation, *geometry, self._scales.y_dtype
            shared = quantized_operator("conv", *GEOMETRY, packs_once=True)
            self._layer = Layer(shared, (w, bias), parameters, state)
            return
        as_activation(call, activation)
        check_bias(
            call, bias.layout.spec if bias else None, spec.shape[0], call.common_float(w=spec)
        )
        self._layer = Layer(_SHARED, (w, bias), (activation, *geometry), state)

    @property
    def device(self) -> Device:
        """Where its weights are."""
        return facade(self._w.device)

    def __call__(
        self,
        x: Operand,
        residual: Operand | None = None,
        *,
        out: Operand | None = None,
        stream: Stream | None = None,
    ) -> Tensor:
        """Return `activation(conv(x, w) + bias + residual)`.

        Args:
            x: Images of the weights' type, on their device, of any batch and size.
            residual: Added before the activation. It has the output's shape.
            out: Where to write the result. It must not overlap an input.
            stream: Where the work is queued; by default the device's current stream.

        Returns:
            `out`, or a new tensor that lies in memory as x does.

        Raises:
            ArgumentError: Shapes, types or devices disagree.
            UnsupportedError: No entry of the device can do it.
        """
        inputs = self._scales.inputs(x, residual, stream) if self._scales else (x, residual)
        return self._layer.run(inputs, (), out, stream)

    def plan(
        self, x: Operand, residual: Operand | None = None, *, out: Operand | None = None
    ) -> Plan:
        """Say which entry a call would run, and why, without running it.

        Args:
            x: As for a call.
            residual: As for a call.
            out: As for a call.

        Returns:
            The plan.

        Raises:
            ArgumentError: As a call would.
            UnsupportedError: As a call would.
        """
        found: Plan = self(x, residual, out=out, stream=PLAN_ONLY).whole_plan()  # type: ignore[attr-defined]
        return found

    def __repr__(self) -> str:
        spec = self._w.spec
        return f"<Conv with {spec.dtype.name} weights {spec.shape} on {self._w.device}>"


def _check_geometry(call: Call, shape: tuple[int, ...], geometry: tuple[Any, ...]) -> None:
    """Refuse at construction what would be wrong for any input, given the weights' shape."""
    groups, layout = geometry[3:5]
    axes = Axes(call, layout, "w", shape)
    channels = axes.inner_shape(shape)[1] * (groups if isinstance(groups, int | np.integer) else 1)
    Shapes(call, axes.user_shape((1, int(channels), *[2**62] * axes.rank)), shape, *geometry)
