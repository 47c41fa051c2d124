"""The custom operators `torch.ops.hal.*`, with their fake kernels.

Axes are channels-first, and `padding` lists the zeros before and after each axis in turn. Torch
allocates each output, by one function for the real kernel and the fake, so their strides agree.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import hal_core as hal
from hal_core.integrations.torch.placement import launch


def _operator(function: Any) -> Any:
    # hal queries events and may allocate, and torch's graph capture allows neither.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
    return torch.library.custom_op(
        f"hal::{function.__name__}", function, mutates_args=(), tags=tags
    )


@_operator
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    flip: bool,
) -> Tensor:
    """`hal.conv`."""
    geometry = _geometry(stride, padding, dilation, groups, flip)
    y = _empty(_checked_shape(x.shape, w.shape, **geometry), x, w)
    return launch(hal.conv, y, x, w, bias, residual=residual, activation=activation, **geometry)


def _fake_conv(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    geometry = others[3:]
    stride, padding, dilation = geometry[:3]
    numbers = (*x.shape, *w.shape, *stride, *padding, *dilation, geometry[3])
    if all(type(number) is int for number in numbers):  # hal cannot check symbolic sizes.
        return _empty(_checked_shape(x.shape, w.shape, **_geometry(*geometry)), x, w)
    sizes = [
        (size + before + after - (taps - 1) * gap - 1) // step + 1
        for size, taps, step, (before, after), gap in zip(
            x.shape[2:], w.shape[2:], stride, _pairs(padding), dilation, strict=True
        )
    ]
    return _empty((x.shape[0], w.shape[0], *sizes), x, w)


@_operator
def conv_backward_data(
    dy: Tensor,
    w: Tensor,
    x_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    flip: bool,
) -> Tensor:
    """`hal.conv_backward_data`, which is also the transposed convolution."""
    geometry = _geometry(stride, padding, dilation, groups, flip)
    return launch(hal.conv_backward_data, _empty(x_shape, dy, w), dy, w, tuple(x_shape), **geometry)


@_operator
def conv_backward_weights(
    x: Tensor,
    dy: Tensor,
    w_shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    flip: bool,
) -> Tensor:
    """`hal.conv_backward_weights`."""
    geometry = _geometry(stride, padding, dilation, groups, flip)
    dw = _empty(w_shape, x, dy)
    return launch(hal.conv_backward_weights, dw, x, dy, tuple(w_shape), **geometry)


def _fake_conv_backward(
    first: Tensor, second: Tensor, shape: Sequence[int], *geometry: Any
) -> Tensor:
    return _empty(shape, first, second)


@_operator
def softmax(x: Tensor, axis: int) -> Tensor:
    """`hal.softmax`."""
    return launch(hal.softmax, torch.empty_like(x), x, axis)


@_operator
def log_softmax(x: Tensor, axis: int) -> Tensor:
    """`hal.log_softmax`."""
    return launch(hal.log_softmax, torch.empty_like(x), x, axis)


@_operator
def softmax_backward(y: Tensor, dy: Tensor, axis: int, log: bool) -> Tensor:
    """`hal.softmax_backward`."""
    return launch(hal.softmax_backward, torch.empty_like(y), y, dy, axis, log=log)


def _fake_softmax(first: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(first)


conv.register_fake(_fake_conv)
conv_backward_data.register_fake(_fake_conv_backward)
conv_backward_weights.register_fake(_fake_conv_backward)
softmax.register_fake(_fake_softmax)
log_softmax.register_fake(_fake_softmax)
softmax_backward.register_fake(_fake_softmax)

_checked_shape = functools.lru_cache(maxsize=1024)(hal.conv_output_shape)


def _pairs(padding: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(padding[place : place + 2]) for place in range(0, len(padding), 2))


def _geometry(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int, flip: bool
) -> dict[str, Any]:
    return {
        "stride": tuple(stride),
        "padding": _pairs(padding),
        "dilation": tuple(dilation),
        "groups": groups,
        "flip": flip,
    }


def _empty(shape: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
    """Allocate an output that is channels-last if either operand is, as torch's own are."""
    if len(shape) > 2 and (_is_channels_last(first) or _is_channels_last(second)):
        order = (0, *range(2, len(shape)), 1)
        return torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)
    return first.new_empty(shape)


def _is_channels_last(tensor: Tensor) -> bool:
    # Axes of size 1 have no say: the compiler does not keep their strides.
    if tensor.dim() < 3 or tensor.shape[1] <= 1:
        return False
    steps = [tensor.stride(axis) for axis in range(2, tensor.dim()) if tensor.shape[axis] > 1]
    return bool(steps) and all(0 < tensor.stride(1) < step for step in steps)
