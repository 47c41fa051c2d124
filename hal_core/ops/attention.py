"""Attention."""

from __future__ import annotations

from hal_core.contract.operations.attention import ATTENTION
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_ATTENTION = Operator(ATTENTION, "scale", "causal")


def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    *,
    scale: float | None = None,
    causal: bool | str = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `softmax(scale * q @ k.mT + mask) @ v`. A query that sees no key gives zeros.

    Args:
        q: Floating-point queries, (..., heads, length, size). The first axes broadcast.
        k: Keys of that size. Their heads may be fewer, if they divide the queries'.
        v: A value of any size for each key.
        mask: It broadcasts to (..., heads, queries, keys). Bools say which keys take part, and
            floats are added to the scores.
        scale: By default `size ** -0.5`.
        causal: With True query i sees the keys up to i. With "bottom_right" the last query sees
            them all, which suits a cache.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor of shape (..., heads, queries, the values' size).

    Raises:
        ArgumentError: Shapes, types or devices disagree.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> q, v = np.zeros((1, 2, 1)), np.float64([[[3], [6]]])
        >>> hal.attention(q, q, v, causal=True).numpy().ravel().tolist()
        [3.0, 4.5]
    """
    return _ATTENTION.run((q, k, v, mask), (scale, causal), out, stream)
