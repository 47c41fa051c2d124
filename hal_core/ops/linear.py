"""The linear layer, as a function and with weights that stay the same."""

from __future__ import annotations

from dataclasses import replace

from hal_core.contract import Call
from hal_core.contract._recovery import recovering
from hal_core.contract.operations.linear import LINEAR, check_shapes
from hal_core.ops.operands import as_tensor
from hal_core.ops.quantization import (
    LayerQuantization,
    Quantization,
    is_quantized,
    product_inputs,
    quantized_operator,
)
from hal_core.planning.dispatch import Operand, Operator
from hal_core.planning.layers import Layer, imported_weights
from hal_core.runtime.device import Device, facade
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_LINEAR = Operator(LINEAR, "activation")
_SHARED = Operator(LINEAR, "activation", packs_once=True)


def linear(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    residual: Operand | None = None,
    activation: str | None = None,
    quantization: Quantization | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(x @ w.T + bias + residual)`. For inference, `hal.Linear` is faster.

    Args:
        x: Floating-point, int8 or uint8 data of shape (..., in).
        w: The weights, of shape (out, in).
        bias: One value for each output. It may be float32 beside half precision.
        residual: It has the result's shape.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        quantization: The scales and zero points of int8 or uint8 operands. Their bias is int32 or
            float32, and without scales their result is the exact int32 sum.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor of shape (..., out).

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.
    """
    x = as_tensor(x, "linear: x", stream)
    if is_quantized(x, quantization):
        inputs, y_dtype = product_inputs("linear", (x, w, bias, residual), quantization, stream)
        return quantized_operator("linear").run(inputs, (activation, y_dtype), out, stream)
    return _LINEAR.run((x, w, bias, residual), (activation,), out, stream)


class Linear:
    """`hal.linear` with a snapshot of the weights and bias, packed once. Threads may share it.

    Args:
        w: Of shape (out, in). The layer runs on their device, and later changes do not reach it.
        bias: One value for each output. It may be float32 beside half precision.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        quantization: The scales and zero points of int8 or uint8 operands. Their bias is int32 or
            float32, and without scales their result is the exact int32 sum.
        stream: Where the snapshot is queued; by default the device's current stream.

    Raises:
        ArgumentError: These would be wrong for any input.
        CaptureError: A graph is being captured.

    Example:
        >>> layer = hal.Linear(np.float32([[1, -1], [2, 0]]), activation="relu")
        >>> layer(np.float32([1, 3])).numpy().tolist()
        [0.0, 2.0]
    """

    @recovering
    def __init__(
        self,
        w: Operand,
        bias: Operand | None = None,
        *,
        activation: str | None = None,
        quantization: Quantization | None = None,
        stream: Stream | None = None,
    ) -> None:
        w, bias, state = imported_weights("Linear", w, bias, stream)
        self._w, spec = w.layout, w.layout.spec
        row = replace(spec, shape=spec.shape[-1:], strides=(1,) * min(spec.ndim, 1))
        self._scales = None
        if is_quantized(spec, quantization):
            check_shapes(Call("Linear"), row, spec)
            self._scales = LayerQuantization("Linear", quantization, w, bias, activation, state)
            parameters = activation, self._scales.y_dtype
            shared = quantized_operator("linear", packs_once=True)
            self._layer = Layer(shared, (w, bias), parameters, state)
            return
        LINEAR.describe(Call("Linear"), row, spec, bias and bias.layout.spec, activation=activation)
        self._layer = Layer(_SHARED, (w, bias), (activation,), state)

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
        """Return `activation(x @ w.T + bias + residual)`.

        Args:
            x: Data of the weights' type, on their device, of shape (..., in).
            residual: It has the result's shape.
            out: Where to write the result. It must not overlap an input.
            stream: Where the work is queued; by default the device's current stream.

        Returns:
            `out`, or a new contiguous tensor of shape (..., out).

        Raises:
            ArgumentError: Shapes, types or devices disagree.
            UnsupportedError: No entry of the device can do it.
        """
        inputs = self._scales.inputs(x, residual, stream) if self._scales else (x, residual)
        return self._layer.run(inputs, (), out, stream)

    def __repr__(self) -> str:
        spec = self._w.spec
        return f"<Linear with {spec.dtype.name} weights {spec.shape} on {self._w.device}>"
