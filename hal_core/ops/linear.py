"""The linear layer, as a function and with weights that stay the same."""

from __future__ import annotations

from dataclasses import replace

from hal_core.contract import Call
from hal_core.contract._recovery import recovering
from hal_core.contract.operations.linear import LINEAR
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
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(x @ w.T + bias + residual)`. For inference, `hal.Linear` is faster.

    Args:
        x: Floating-point data of shape (..., in).
        w: The weights, of shape (out, in).
        bias: One value for each output. It may be float32 beside half precision.
        residual: It has the result's shape.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor of shape (..., out).

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.
    """
    return _LINEAR.run((x, w, bias, residual), (activation,), out, stream)


class Linear:
    """`hal.linear` with a snapshot of the weights and bias, packed once. Threads may share it.

    Args:
        w: Of shape (out, in). The layer runs on their device, and later changes do not reach it.
        bias: One value for each output. It may be float32 beside half precision.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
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
        stream: Stream | None = None,
    ) -> None:
        w, bias, state = imported_weights("Linear", w, bias, stream)
        self._w, spec = w.layout, w.layout.spec
        row = replace(spec, shape=spec.shape[-1:], strides=(1,) * min(spec.ndim, 1))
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
        return self._layer.run((x, residual), (), out, stream)

    def __repr__(self) -> str:
        spec = self._w.spec
        return f"<Linear with {spec.dtype.name} weights {spec.shape} on {self._w.device}>"
