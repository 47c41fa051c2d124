"""Subclasses of torch's modules that differ only in where they run."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import hal_core as hal
from hal_core.integrations.torch import functional, operators
from hal_core.integrations.torch.placement import launch, lent
from hal_core.integrations.torch.routing import are_plain, is_exporting

_Model = TypeVar("_Model", bound=nn.Module)

# Below these sizes a call of hal costs more than its kernel saves.
_LEAST_ROWS = 16
_LEAST_PRODUCTS = 1 << 23
_LEAST_NORMALISED = 1 << 18


def convert(model: _Model) -> _Model:
    """Make a model's convolution, softmax, linear and norm modules run on hal, and return it.

    The model is changed in place. Parameters, hooks and the state dict stay the same. Subclasses of
    those modules are left alone, since they may compute something else.
    """
    return _with_classes(model, _REPLACEMENTS, "convert")


def revert(model: _Model) -> _Model:
    """Undo `convert`, in place, and return the model."""
    return _with_classes(model, {ours: own for own, ours in _REPLACEMENTS.items()}, "revert")


def _with_classes(model: _Model, classes: dict[Any, Any], caller: str) -> _Model:
    if not isinstance(model, nn.Module):
        raise hal.ArgumentError(f"{caller}: {model!r} is not a torch.nn.Module.")
    for module in model.modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
    return model


class _Conv(nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_exporting():
            return super()._conv_forward(input, weight, bias)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input = nn.functional.pad(
                input, self._reversed_padding_repeated_twice, self.padding_mode
            )
            padding = 0
        return _convolve(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(nn.modules.conv._ConvTransposeNd):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if is_exporting():
            y: Tensor = super().forward(input, output_size)
            return y
        rank = len(self.kernel_size)
        extras = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        geometry = (self.stride, self.padding, extras, self.dilation, self.groups)
        return _convolve_transposed(input, self.weight, self.bias, *geometry)


def _convolve(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    if x.dim() == w.dim() - 1:
        return functional.conv(x[None], w, *others)[0]
    return functional.conv(x, w, *others)


def _convolve_transposed(x: Tensor, w: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if x.dim() == w.dim() - 1:
        return _convolve_transposed(x[None], w, bias, *geometry)[0]
    stride, cuts, extras, dilation, groups = geometry
    shape = [x.shape[0], w.shape[1] * groups]
    padding: list[int] = []
    blank: list[int] = []
    for axis, (step, cut, extra) in enumerate(zip(stride, cuts, extras, strict=True)):
        reach = (x.shape[axis + 2] - 1) * step + (w.shape[axis + 2] - 1) * dilation[axis]
        # A whole stride more would give the matching convolution another output.
        beyond = max(extra - cut - step + 1, 0)
        shape.append(reach + 1 - 2 * cut + extra - beyond)
        padding += [cut, max(cut - extra, 0)]
        blank = [0, beyond, *blank]
    x, w, bias = functional.autocast(x, w, bias)
    sizes = map(tuple, (shape, stride, padding, dilation))
    y = operators.conv_backward_data(x, w, *sizes, groups, False)
    if any(blank):
        y = nn.functional.pad(y, blank)
    if bias is not None:
        y = y + bias.reshape(-1, *[1] * len(stride))
    return y


def _normalise(x: Tensor, dim: int | None, log: bool) -> Tensor:
    if dim is None:  # Torch then chooses by rank.
        dim = 0 if x.dim() in (0, 1, 3) else 1
    # Torch's softmax modules always give contiguous results, and models call `view` on them.
    return (functional.log_softmax if log else functional.softmax)(x, dim).contiguous()


# `symbolic_trace` knows no ranks, so it must record these whole.
torch.fx.wrap("_convolve")
torch.fx.wrap("_convolve_transposed")
torch.fx.wrap("_normalise")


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


class HalSoftmax(nn.Softmax):
    """`nn.Softmax` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return _normalise(input, self.dim, False)


class HalLogSoftmax(nn.LogSoftmax):
    """`nn.LogSoftmax` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return _normalise(input, self.dim, True)


class HalSoftmax2d(nn.Softmax2d):
    """`nn.Softmax2d` on hal."""

    def forward(self, input: Tensor) -> Tensor:
        return _normalise(input, -3, False)


class HalLinear(nn.Linear):
    """`nn.Linear`, on hal where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        w, bias = self.weight, self.bias
        if not (
            _is_cpu_inference(input, w, bias)
            and input.shape[-1:] == w.shape[1:]
            and input.numel() >= _LEAST_ROWS * w.shape[1]
            and input.numel() * w.shape[0] >= _LEAST_PRODUCTS
        ):
            return nn.functional.linear(input, w, bias)
        y = input.new_empty((*input.shape[:-1], w.shape[0]))
        return launch(hal.linear, y, lent(input), lent(w), lent(bias))


class HalLayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, on hal where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        shape, w, bias = self.normalized_shape, self.weight, self.bias
        if not (_norm_pays(input, w, bias) and input.shape[-len(shape) :] == shape):
            return nn.functional.layer_norm(input, shape, w, bias, self.eps)
        operands, y = (lent(input), lent(w), lent(bias)), input.new_empty(input.shape)
        return launch(hal.layer_norm, y, *operands, axis=-len(shape), eps=self.eps)


class HalRMSNorm(nn.RMSNorm):
    """`nn.RMSNorm`, on hal where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        shape, w = self.normalized_shape, self.weight
        if not (_norm_pays(x, w) and x.shape[-len(shape) :] == shape):
            return nn.functional.rms_norm(x, shape, w, self.eps)
        eps = torch.finfo(x.dtype).eps if self.eps is None else self.eps
        y = x.new_empty(x.shape)
        return launch(hal.rms_norm, y, lent(x), lent(w), axis=-len(shape), eps=eps)


class HalGroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, on hal where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        w, bias = self.weight, self.bias
        fits = _norm_pays(input, w, bias) and 2 <= input.dim() <= 5
        if not (fits and input.shape[1] == self.num_channels):
            return nn.functional.group_norm(input, self.num_groups, w, bias, self.eps)
        operands = lent(input), self.num_groups, lent(w), lent(bias)
        return launch(hal.group_norm, input.new_empty(input.shape), *operands, eps=self.eps)


def _is_cpu_inference(x: Tensor, *parameters: Tensor | None) -> bool:
    """These layers gain only there: they have no gradient in hal, and a GPU waits for the host."""
    if not (type(x) is Tensor and x.is_cpu and are_plain((x, *parameters))):
        return False
    tensors = [tensor for tensor in (x, *parameters) if tensor is not None]
    return (
        all(tensor.dtype == torch.float32 for tensor in tensors)
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        and not torch.is_autocast_enabled("cpu")
    )


def _norm_pays(x: Tensor, *parameters: Tensor | None) -> bool:
    # Torch's norms each have their own rule for the strides of other inputs' results.
    return (
        _is_cpu_inference(x, *parameters) and x.numel() >= _LEAST_NORMALISED and x.is_contiguous()
    )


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
    nn.Linear: HalLinear,
    nn.LayerNorm: HalLayerNorm,
    nn.RMSNorm: HalRMSNorm,
    nn.GroupNorm: HalGroupNorm,
}
