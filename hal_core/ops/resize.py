"""Resampling."""

from __future__ import annotations

from collections.abc import Sequence

from hal_core.contract.operations.resize import RESIZE
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_RESIZE = Operator(RESIZE, "size", "scale", "mode", "align_corners", "layout")


def resize(
    x: Operand,
    size: int | Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    layout: str = "channels_first",
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Resample images, as PyTorch's `interpolate` does without antialiasing.

    Args:
        x: Images with 1 to 3 spatial axes. Only "nearest" takes integers and bools.
        size: The new size: a number, or one for each spatial axis.
        scale: A factor instead. Sizes are rounded down, but coordinates go by the factor itself.
        mode: "nearest", "linear" or "cubic".
        align_corners: The first and last elements' centres coincide, not their outer edges.
        layout: "channels_first" for (N, C, ...), or "channels_last" for (N, ..., C).
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: Both or neither of size and scale are given, or a size comes to 0.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.resize(np.float32([[[0, 10, 20]]]), 4, mode="linear").numpy().tolist()
        [[[0.0, 6.25, 13.75, 20.0]]]
    """
    return _RESIZE.run((x,), (size, scale, mode, align_corners, layout), out, stream)
