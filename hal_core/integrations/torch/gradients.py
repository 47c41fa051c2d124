"""The operators' autograd formulas. They are made of operators, so they have gradients too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hal_core.integrations.torch import operators

_aten = torch.ops.aten


def _silu_backward(dy: Tensor, x: Tensor) -> Tensor:
    gate = torch.sigmoid(x)  # Torch's own kernel for this has no gradient.
    return dy * gate * (1 + x * (1 - gate))


_FROM_OUTPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda dy, y: _aten.threshold_backward(dy, y, 0),
    "relu6": lambda dy, y: _aten.hardtanh_backward(dy, y, 0, 6),
    "sigmoid": _aten.sigmoid_backward,
    "tanh": _aten.tanh_backward,
}
_FROM_INPUT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": _silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": functools.partial(_aten.gelu_backward, approximate="tanh"),
    "hardswish": _aten.hardswish_backward,
}


def register() -> None:
    """Give each operator its formula."""
    operators.conv.register_gradient(_save_conv, _conv)
    operators.conv_backward_data.register_gradient(_save_operands, _conv_backward_data)
    operators.conv_backward_weights.register_gradient(_save_operands, _conv_backward_weights)
    operators.softmax.register_gradient(_save_result, functools.partial(_softmax, log=False))
    operators.log_softmax.register_gradient(_save_result, functools.partial(_softmax, log=True))
    operators.softmax_backward.register_gradient(_save_operands, _softmax_backward)


def _save_conv(ctx: Any, inputs: Sequence[Any], y: Tensor) -> None:
    x, w, bias, residual, activation, *ctx.geometry = inputs
    ctx.activation = activation and activation.lower()
    ctx.bias_dtype = None if bias is None else bias.dtype
    # No more than is needed: callers may change what is not saved, as an in-place ReLU does y.
    if ctx.activation in _FROM_INPUT:
        ctx.save_for_backward(x, w, bias, residual)
    else:
        ctx.save_for_backward(x, w, *([y] if activation else []))


def _conv(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w, *saved = ctx.saved_tensors
    if ctx.activation in _FROM_INPUT:
        dy = _FROM_INPUT[ctx.activation](dy, operators.conv(x, w, *saved, None, *ctx.geometry))
    elif ctx.activation:
        dy = _FROM_OUTPUT[ctx.activation](dy, *saved)
    wanted = ctx.needs_input_grad
    return (
        operators.conv_backward_data(dy, w, x.shape, *ctx.geometry) if wanted[0] else None,
        operators.conv_backward_weights(x, dy, w.shape, *ctx.geometry) if wanted[1] else None,
        dy.sum((0, *range(2, dy.dim())), dtype=ctx.bias_dtype) if wanted[2] else None,
        dy if wanted[3] else None,
    )


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.parameters = inputs[2:]


def _conv_backward_data(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    (dy, w), geometry, wanted = ctx.saved_tensors, ctx.parameters[1:], ctx.needs_input_grad
    return (
        operators.conv(ddx, w, None, None, None, *geometry) if wanted[0] else None,
        operators.conv_backward_weights(ddx, dy, w.shape, *geometry) if wanted[1] else None,
    )


def _conv_backward_weights(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    (x, dy), geometry, wanted = ctx.saved_tensors, ctx.parameters[1:], ctx.needs_input_grad
    return (
        operators.conv_backward_data(dy, ddw, x.shape, *geometry) if wanted[0] else None,
        operators.conv(x, ddw, None, None, None, *geometry) if wanted[1] else None,
    )


def _save_result(ctx: Any, inputs: Sequence[Any], y: Tensor) -> None:
    ctx.save_for_backward(y)
    ctx.axis = inputs[1]


def _softmax(ctx: Any, dy: Tensor, *, log: bool) -> tuple[Tensor | None, ...]:
    return (operators.softmax_backward(*ctx.saved_tensors, dy, ctx.axis, log),)


def _softmax_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    (y, dy), (axis, log) = ctx.saved_tensors, ctx.parameters

    def total(values: Tensor) -> Tensor:
        return values.sum(axis, keepdim=True)

    if log:  # dx = dy - exp(y) * total(dy)
        weighted = ddx * y.exp()
        return -weighted * total(dy), ddx - total(weighted)
    mean = total(ddx * y)  # dx = y * (dy - total(dy * y))
    return ddx * (dy - total(dy * y)) - dy * mean, y * (ddx - mean)
