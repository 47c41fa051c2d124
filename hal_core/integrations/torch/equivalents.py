"""Each operator in torch's own, for forward-mode differentiation, `torch.func` and exporters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, grad

import hal_core as hal

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "hardswish": functional.hardswish,
}


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    *geometry: Any,
) -> Tensor:
    """`hal.conv`."""
    stride, padding, dilation, groups, flip = geometry
    zeros = padding[::2]
    if zeros != padding[1::2]:
        x, zeros = _padded(x, padding), [0] * len(stride)
    convolve = getattr(functional, f"conv{len(stride)}d")
    bias = None if bias is None else bias.to(x.dtype)
    y: Tensor = convolve(x, _flipped(w, flip), bias, stride, zeros, dilation, groups)
    y = y if residual is None else y + residual
    if activation is None:
        return y
    if activation.lower() not in _ACTIVATIONS:
        raise hal.ArgumentError(
            f"conv: activation is {activation!r}, but must be one of {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[activation.lower()](y)


def conv_backward_data(dy: Tensor, w: Tensor, x_shape: Sequence[int], *geometry: Any) -> Tensor:
    """`hal.conv_backward_data`."""
    stride, padding, dilation, groups, flip = geometry
    transpose = getattr(functional, f"conv_transpose{len(stride)}d")
    whole = transpose(dy, _flipped(w, flip), None, stride, 0, 0, groups, dilation)
    margins = []
    for size, reach, before in zip(x_shape[2:], whole.shape[2:], padding[::2], strict=True):
        margins += [-before, size + before - reach]
    return _padded(whole, margins)


def conv_backward_weights(x: Tensor, dy: Tensor, w_shape: Sequence[int], *geometry: Any) -> Tensor:
    """`hal.conv_backward_weights`."""
    stride, padding, dilation, groups, flip = geometry
    gradient = getattr(grad, f"conv{len(stride)}d_weight")
    return _flipped(gradient(_padded(x, padding), w_shape, dy, stride, 0, dilation, groups), flip)


def softmax_backward(y: Tensor, dy: Tensor, axis: int, log: bool) -> Tensor:
    """`hal.softmax_backward`."""
    if log:
        return dy - y.exp() * dy.sum(axis, keepdim=True)
    return y * (dy - (dy * y).sum(axis, keepdim=True))


def _padded(x: Tensor, padding: Sequence[int]) -> Tensor:
    last_axis_first = [
        n for place in range(len(padding), 0, -2) for n in padding[place - 2 : place]
    ]
    return functional.pad(x, last_axis_first)


def _flipped(w: Tensor, flip: bool) -> Tensor:
    return w.flip(list(range(2, w.dim()))) if flip else w
