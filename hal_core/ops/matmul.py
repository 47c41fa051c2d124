"""The matrix product."""

from __future__ import annotations

from hal_core.contract.operations.matmul import MATMUL
from hal_core.ops.operands import as_tensor
from hal_core.ops.quantization import Quantization, is_quantized, product_inputs, quantized_operator
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_MATMUL = Operator(MATMUL, "activation")


def matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    *,
    activation: str | None = None,
    quantization: Quantization | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(a @ b + bias)`, with NumPy's rules for vectors and batches.

    Args:
        a: (..., M, K) or (K,), of a floating-point or 8-bit type, with any strides.
        b: (..., K, N) or (K,), of the same type; int8 and uint8 may be mixed. Batch axes broadcast.
        bias: One value for each of the N columns. It may be float32 beside half precision.
        activation: "relu", "relu6", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh" or "hardswish".
        quantization: The scales and zero points of int8 or uint8 operands. Their bias is int32 or
            float32, and without scales their result is the exact int32 sum.
        out: Where to write the result. It must not overlap an input.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor.

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> a = np.float32([[1, 2], [-3, -4]])
        >>> hal.matmul(a, np.float32([1, 1]), activation="relu").numpy().tolist()
        [3.0, 0.0]
    """
    a = as_tensor(a, "matmul: a", stream)
    if is_quantized(a, quantization):
        inputs, y_dtype = product_inputs("matmul", (a, b, bias, None), quantization, stream)
        return quantized_operator("matmul").run(inputs, (activation, y_dtype), out, stream)
    return _MATMUL.run((a, b, bias), (activation,), out, stream)
