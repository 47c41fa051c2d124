"""The operators as users call them. torch.compile traces this file, so it calls nothing of hal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import hal_core as hal
from hal_core.integrations.torch import gradients

gradients.register()

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_ArgumentError = hal.ArgumentError
_CHANNELS_FIRST = ("channels_first", "ncw", "ncl", "nchw", "ncdhw")
_CHANNELS_LAST = ("channels_last", "nwc", "nlc", "nhwc", "ndhwc")


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    layout: str = "channels_first",
    flip: bool = False,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """Return `activation(conv(x, w) + bias + residual)`, as `hal.conv` does, with gradients."""
    rank = x.dim() - 2
    if not 1 <= rank <= 3 or w.dim() != x.dim():
        raise _ArgumentError(
            f"conv: x has shape {tuple(x.shape)} and w {tuple(w.shape)}, but each must have two "
            "axes for batch and channels, and the same 1 to 3 spatial axes."
        )
    channels_last = layout.lower() in _CHANNELS_LAST
    if channels_last:
        x, w = x.movedim(-1, 1), w.movedim(-1, 1)
        residual = None if residual is None else residual.movedim(-1, 1)
    elif layout.lower() not in _CHANNELS_FIRST:
        raise _ArgumentError(
            f'conv: the layout is {layout!r}, but must be "channels_first" or "channels_last".'
        )
    steps, gaps = _per_axis(stride, rank, "stride"), _per_axis(dilation, rank, "dilation")
    geometry = (steps, _padding(padding, x, w, steps, gaps), gaps, groups, flip)
    operands = (autocast(x), autocast(w), autocast(bias), autocast(residual))
    y: Tensor = torch.ops.hal.conv(*operands, activation, *geometry)
    return y.movedim(1, -1) if channels_last else y


def softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """Return softmax along an axis, which may also be given by torch's name for it."""
    return _normalise(torch.ops.hal.softmax, x, axis if dim is None else dim)


def log_softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """Return the logarithm of softmax along an axis."""
    return _normalise(torch.ops.hal.log_softmax, x, axis if dim is None else dim)


def autocast(tensor: Tensor | None) -> Any:
    """Return a convolution's operand in the type that `torch.autocast` asks for, if it is on."""
    if tensor is None or not _autocasts(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def _autocasts(tensor: Tensor) -> bool:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return eligible and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _normalise(operator: Any, x: Tensor, axis: int) -> Tensor:
    if not x.is_cpu and _autocasts(x):  # Torch widens its own softmax on accelerators only.
        x = x.float()
    y: Tensor = operator(x, axis) if x.dim() else operator(x[None], axis)[0]
    return y


def _per_axis(value: Any, rank: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(values) != 1 and len(values) != rank:
        raise _ArgumentError(f"conv: {name} is {value!r}, but must be one value or {rank}.")
    return values * (rank // len(values))


def _padding(
    padding: Padding, x: Tensor, w: Tensor, steps: list[int], gaps: list[int]
) -> list[int]:
    """Return the zeros before and after each axis in turn."""
    mode = padding.lower() if isinstance(padding, str) else None
    zeros: list[int] = []
    if mode is None or mode == "valid":
        for part in _per_axis(0 if mode else padding, len(steps), "padding"):
            zeros += _per_axis(part, 2, "an axis's padding")
        return zeros
    if mode not in ("same", "same_upper", "same_lower") or min(steps) < 1:
        raise _ArgumentError(
            f'conv: padding is {padding!r} and stride {steps}, but must be numbers, "same", '
            '"same_lower" or "valid", with a stride of 1 or more.'
        )
    for axis, (step, gap) in enumerate(zip(steps, gaps, strict=True)):
        total = max((w.shape[axis + 2] - 1) * gap - (x.shape[axis + 2] - 1) % step, 0)
        before = (total + 1) // 2 if mode == "same_lower" else total // 2
        zeros += [before, total - before]
    return zeros
