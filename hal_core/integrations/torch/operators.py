"""The operators `torch.ops.hal.*`: their kernels, fake kernels and counts of arithmetic.

Axes are channels-first, and `padding` lists the zeros before and after each axis in turn. Torch
allocates each output, by one rule for the real kernel and the fake, so their strides agree.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import hal_core as hal
from hal_core.contract import dense_strides
from hal_core.integrations.torch import equivalents
from hal_core.integrations.torch.placement import launch, lent
from hal_core.integrations.torch.routing import Kernel, Operator

_Form = tuple[Sequence[int], Sequence[int]]
"""A tensor's shape and strides."""


def _operator(fake: Kernel, equivalent: Kernel) -> Callable[[Kernel], Operator]:
    return lambda kernel: Operator(kernel, fake, equivalent)


def _fake_conv(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    stride, padding, dilation, groups, flip = others[3:]
    numbers = (*x.shape, *w.shape, *stride, *padding, *dilation, groups)
    if all(type(number) is int for number in numbers):  # hal cannot check symbolic sizes.
        geometry = _keywords(stride, padding, dilation, groups, flip)
        return _fake_of_shape(x, w, hal.conv_output_shape(x.shape, w.shape, **geometry))
    sizes = [
        (size + before + after - (taps - 1) * gap - 1) // step + 1
        for size, taps, step, (before, after), gap in zip(
            x.shape[2:], w.shape[2:], stride, _pairs(padding), dilation, strict=True
        )
    ]
    return _fake_of_shape(x, w, (x.shape[0], w.shape[0], *sizes))


def _fake_of_shape(first: Tensor, second: Tensor, shape: Sequence[int], *others: Any) -> Tensor:
    order = _order(len(shape), (first.shape, first.stride()), (second.shape, second.stride()))
    return torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)


def _fake_softmax(first: Tensor, *others: Any) -> Tensor:
    return torch.empty_like(first)


@_operator(_fake_conv, equivalents.conv)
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
    shape, strides, geometry = _prepared(
        (x.shape, x.stride()), (w.shape, w.stride()), None, stride, padding, dilation, groups, flip
    )
    y = x.new_empty_strided(shape, strides)
    operands = lent(x), lent(w), lent(bias)
    return launch(
        hal.conv, y, *operands, residual=lent(residual), activation=activation, **geometry
    )


@_operator(_fake_of_shape, equivalents.conv_backward_data)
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
    return _gradient(
        hal.conv_backward_data, dy, w, x_shape, stride, padding, dilation, groups, flip
    )


@_operator(_fake_of_shape, equivalents.conv_backward_weights)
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
    return _gradient(
        hal.conv_backward_weights, x, dy, w_shape, stride, padding, dilation, groups, flip
    )


@_operator(_fake_softmax, torch.softmax)
def softmax(x: Tensor, axis: int) -> Tensor:
    """`hal.softmax`."""
    return launch(hal.softmax, torch.empty_like(x), lent(x), axis)


@_operator(_fake_softmax, torch.log_softmax)
def log_softmax(x: Tensor, axis: int) -> Tensor:
    """`hal.log_softmax`."""
    return launch(hal.log_softmax, torch.empty_like(x), lent(x), axis)


@_operator(_fake_softmax, equivalents.softmax_backward)
def softmax_backward(y: Tensor, dy: Tensor, axis: int, log: bool) -> Tensor:
    """`hal.softmax_backward`."""
    return launch(hal.softmax_backward, torch.empty_like(y), lent(y), lent(dy), axis, log=log)


def _flops(y_shape: Sequence[int], w_shape: Sequence[int]) -> int:
    return 2 * math.prod(y_shape) * math.prod(w_shape[1:])


# These get shapes in the place of tensors. Torch counts no softmax of its own either.
register_flop_formula(conv.registered)(lambda x, w, *_, out_shape: _flops(out_shape, w))
register_flop_formula(conv_backward_data.registered)(lambda dy, w, *_, **__: _flops(dy, w))
register_flop_formula(conv_backward_weights.registered)(lambda x, dy, w, *_, **__: _flops(dy, w))


def _gradient(operation: Any, first: Tensor, second: Tensor, *parameters: Any) -> Tensor:
    shape, strides, geometry = _prepared(
        (first.shape, first.stride()), (second.shape, second.stride()), *parameters
    )
    out = first.new_empty_strided(shape, strides)
    return launch(operation, out, lent(first), lent(second), shape, **geometry)


@functools.lru_cache(maxsize=4096, typed=True)
def _prepared(
    first: _Form, second: _Form, shape: Sequence[int] | None, *geometry: Any
) -> tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]:
    """Return a convolution's output shape and strides, and hal's keywords for its geometry."""
    keywords = _keywords(*geometry)
    if shape is None:
        shape = hal.conv_output_shape(first[0], second[0], **keywords)
    sizes = _first_equal(_integers(shape))
    return sizes, dense_strides(sizes, _order(len(sizes), first, second)), keywords


@functools.lru_cache(maxsize=4096)
def _first_equal(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """hal finds a plan soonest for the very tuples that it was made with."""
    return values


def _keywords(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int, flip: bool
) -> dict[str, Any]:
    return {
        "stride": _first_equal(_integers(stride)),
        "padding": _first_equal(_pairs(_integers(padding))),
        "dilation": _first_equal(_integers(dilation)),
        "groups": groups,
        "flip": flip,
    }


def _integers(values: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, values))


def _pairs(padding: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(padding[place : place + 2]) for place in range(0, len(padding), 2))


def _order(rank: int, first: _Form, second: _Form) -> tuple[int, ...]:
    """An output is channels-last if either operand is, as torch's own are."""
    if rank > 2 and (_is_channels_last(*first) or _is_channels_last(*second)):
        return (0, *range(2, rank), 1)
    return tuple(range(rank))


def _is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    # Axes of size 1 have no say: the compiler does not keep their strides.
    if len(shape) < 3 or shape[1] <= 1:
        return False
    steps = [step for size, step in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return bool(steps) and all(0 < strides[1] < step for step in steps)
