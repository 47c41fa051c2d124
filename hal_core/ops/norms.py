"""Normalisation."""

from __future__ import annotations

from hal_core.contract.operations.group_norm import GROUP_NORM
from hal_core.contract.operations.norm import LAYER_NORM, RMS_NORM
from hal_core.planning.dispatch import Operand, Operator
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensors.tensor import Tensor

_LAYER = Operator(LAYER_NORM, "axis", "eps")
_RMS = Operator(RMS_NORM, "axis", "eps")
_GROUP = Operator(GROUP_NORM, "groups", "eps", "layout")


def layer_norm(
    x: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Args:
        x: Floating-point data, with any strides.
        weight: A gain of shape `x.shape[axis:]`. It may be float32 beside half precision.
        bias: The same, but added.
        axis: The mean runs over this axis and all after it.
        eps: Added to the variance.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the axis is out of range.
        UnsupportedError: No entry of the device can do it.

    Example:
        >>> hal.layer_norm(np.float32([1, 3]), eps=0).numpy().round(3).tolist()
        [-1.0, 1.0]
    """
    return _LAYER.run((x, weight, bias), (axis, eps), out, stream)


def rms_norm(
    x: Operand,
    weight: Operand | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-6,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Divide by the root mean square: `x / sqrt(mean(x**2) + eps) * weight`.

    Args:
        x: Floating-point data, with any strides.
        weight: A gain of shape `x.shape[axis:]`. It may be float32 beside half precision.
        axis: The mean runs over this axis and all after it.
        eps: Added to the mean of the squares.
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new contiguous tensor.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the axis is out of range.
        UnsupportedError: No entry of the device can do it.
    """
    return _RMS.run((x, weight, None), (axis, eps), out, stream)


def group_norm(
    x: Operand,
    groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
    layout: str = "channels_first",
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Do `layer_norm` over each sample's groups of channels.

    Args:
        x: Floating-point images with 0 to 3 spatial axes.
        groups: Divides the channels.
        weight: A gain for each channel. It may be float32 beside half precision.
        bias: The same, but added.
        eps: Added to the variance.
        layout: "channels_first" for (N, C, ...), or "channels_last" for (N, ..., C).
        out: Where to write the result.
        stream: Where the work is queued; by default the device's current stream.

    Returns:
        `out`, or a new tensor that lies in memory as x does.

    Raises:
        ArgumentError: Shapes, types or devices disagree, or the groups do not divide the channels.
        UnsupportedError: No entry of the device can do it.
    """
    return _GROUP.run((x, weight, bias), (groups, eps, layout), out, stream)
