"""Subclasses of torch's modules that differ only in where they run."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import hal_core as hal
from hal_core.integrations.torch import functional

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Make a model's convolution and softmax modules run on hal, in place, and return it.

    Parameters, hooks and the state dict stay the same. Subclasses of those modules are left
    alone, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise hal.ArgumentError(f"convert: {model!r} is not a torch.nn.Module.")
    for module in model.modules():
        if type(module) in _REPLACEMENTS:
            module.__class__ = _REPLACEMENTS[type(module)]
    return model


class _Conv:
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        batched = input.dim() != weight.dim() - 1
        x, padding = input if batched else input[None], self.padding
        if self.padding_mode != "zeros":
            x = nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        y = functional.conv(x, weight, bias, self.stride, padding, self.dilation, self.groups)
        return y if batched else y[0]


class _ConvTranspose:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        rank = len(self.kernel_size)
        extras = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        batched = input.dim() != rank + 1
        x, w = functional.autocast(input if batched else input[None]), self.weight
        shape = [x.shape[0], w.shape[1] * self.groups]
        padding: list[int] = []
        blank: list[int] = []
        for axis in range(rank):
            step, cut, extra = self.stride[axis], self.padding[axis], extras[axis]
            reach = (x.shape[axis + 2] - 1) * step + (w.shape[axis + 2] - 1) * self.dilation[axis]
            # A whole stride more would give the matching convolution another output.
            beyond = max(extra - cut - step + 1, 0)
            shape.append(reach + 1 - 2 * cut + extra - beyond)
            padding += [cut, max(cut - extra, 0)]
            blank = [0, beyond, *blank]
        geometry = (self.stride, padding, self.dilation, self.groups, False)
        y: Tensor = torch.ops.hal.conv_backward_data(x, functional.autocast(w), shape, *geometry)
        if any(blank):
            y = nn.functional.pad(y, blank)
        if self.bias is not None:
            y = y + functional.autocast(self.bias).reshape(-1, *[1] * rank)
        return y if batched else y[0]


class HalConv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d` on hal."""


class HalConv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d` on hal."""


class HalConv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d` on hal."""


class HalConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` on hal."""


class HalConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on hal."""


class HalConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on hal."""


# Torch's softmax modules always give contiguous results, and models call `view` on them.
class HalSoftmax(nn.Softmax):
    """`nn.Softmax` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, _axis(self.dim, input)).contiguous()


class HalLogSoftmax(nn.LogSoftmax):
    """`nn.LogSoftmax` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, _axis(self.dim, input)).contiguous()


class HalSoftmax2d(nn.Softmax2d):
    """`nn.Softmax2d` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, -3).contiguous()


def _axis(dim: int | None, x: Tensor) -> int:
    """Without a `dim`, torch chooses by rank."""
    return (0 if x.dim() in (0, 1, 3) else 1) if dim is None else dim


_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv1d: HalConv1d,
    nn.Conv2d: HalConv2d,
    nn.Conv3d: HalConv3d,
    nn.ConvTranspose1d: HalConvTranspose1d,
    nn.ConvTranspose2d: HalConvTranspose2d,
    nn.ConvTranspose3d: HalConvTranspose3d,
    nn.Softmax: HalSoftmax,
    nn.LogSoftmax: HalLogSoftmax,
    nn.Softmax2d: HalSoftmax2d,
}
