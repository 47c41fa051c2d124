"""The operators as users call them. torch.compile traces this file, so it calls nothing of hal."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

import hal_core as hal
from hal_core.integrations.torch import gradients, operators

gradients.register()

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_ArgumentError = hal.ArgumentError
_CAST = (torch.float32, torch.float16, torch.bfloat16)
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
    try:
        return _conv(
            x, w, bias, residual, activation, layout, stride, padding, dilation, groups, flip
        )
    except (AttributeError, TypeError):
        optional = {"bias": bias, "residual": residual}
        _require_tensors("conv", x=x, w=w, **{n: t for n, t in optional.items() if t is not None})
        raise


def softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """Return softmax along an axis, which may also be given by torch's name for it."""
    return _softmax(x, axis if dim is None else dim, False)


def log_softmax(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """Return the logarithm of softmax along an axis."""
    return _softmax(x, axis if dim is None else dim, True)


def autocast(*operands: Any) -> Sequence[Any]:
    """Return a convolution's operands in the type that `torch.autocast` asks for, if it is on."""
    kind = operands[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return [
        one.to(dtype) if one is not None and one.dtype != dtype and one.dtype in _CAST else one
        for one in operands
    ]


def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    layout: str,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    flip: bool,
) -> Tensor:
    rank = x.dim() - 2
    if not 1 <= rank <= 3 or w.dim() != rank + 2:
        raise _ArgumentError(
            f"conv: x has shape {tuple(x.shape)} and w {tuple(w.shape)}, but each must have two "
            "axes for batch and channels, and the same 1 to 3 spatial axes."
        )
    channels_last = layout.lower() not in _CHANNELS_FIRST
    if channels_last:
        if layout.lower() not in _CHANNELS_LAST:
            raise _ArgumentError(
                f'conv: the layout is {layout!r}, but must be "channels_first" or "channels_last".'
            )
        x, w = x.movedim(-1, 1), w.movedim(-1, 1)
        residual = None if residual is None else residual.movedim(-1, 1)
    shapes = (x.shape[2:], w.shape[2:]) if isinstance(padding, str) else ()
    spelled = (rank, stride, padding, dilation, shapes)
    try:
        geometry = _geometry(*spelled) if is_compiling() else _known_geometry(*spelled)
    except TypeError:  # Lists and symbolic sizes have no hash.
        geometry = _geometry(*spelled)
    y = operators.conv(*autocast(x, w, bias, residual), activation, *geometry, groups, bool(flip))
    return y.movedim(1, -1) if channels_last else y


def _softmax(x: Tensor, axis: int, log: bool) -> Tensor:
    if not isinstance(x, Tensor):
        _require_tensors("log_softmax" if log else "softmax", x=x)
    # Torch widens its own softmax on accelerators only.
    if (
        not (x.is_cpu or x.is_meta)
        and x.dtype in _CAST
        and torch.is_autocast_enabled(x.device.type)
    ):
        x = x.float()
    operator = operators.log_softmax if log else operators.softmax
    return operator(x, axis) if x.dim() else operator(x[None], axis)[0]


# `symbolic_trace` knows no ranks, so it must record these whole.
torch.fx.wrap("_conv")
torch.fx.wrap("_softmax")


def _require_tensors(caller: str, **operands: object) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise _ArgumentError(
                f"{caller}: {name} is of type {type(operand).__name__}, but must be a torch "
                "tensor. Make one with `torch.as_tensor`."
            ) from None


def _geometry(
    rank: int, stride: Sizes, padding: Padding, dilation: Sizes, shapes: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], ...]:
    steps, gaps = _per_axis(stride, rank, "stride"), _per_axis(dilation, rank, "dilation")
    return tuple(steps), tuple(_padding(padding, shapes, steps, gaps)), tuple(gaps)


_known_geometry: Any = functools.lru_cache(maxsize=1024, typed=True)(_geometry)


def _per_axis(value: Any, rank: int, name: str) -> list[Any]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(values) not in (1, rank) or any(isinstance(one, (float, str)) for one in values):
        raise _ArgumentError(f"conv: {name} is {value!r}, but must be one integer or {rank}.")
    return values * (rank // len(values))


def _padding(
    padding: Padding, shapes: Sequence[Sequence[int]], steps: list[int], gaps: list[int]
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
    for size, taps, step, gap in zip(*shapes, steps, gaps, strict=True):
        total = max((taps - 1) * gap - (size - 1) % step, 0)
        before = (total + 1) // 2 if mode == "same_lower" else total // 2
        zeros += [before, total - before]
    return zeros
