"""Products, convolution, norms and attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core import Tensor
from hal_core.integrations.torch.compiler.aten.pooling import each
from hal_core.integrations.torch.compiler.aten.table import cast, is_floating, row, widened

Sizes = Sequence[int]


@row("mm bmm mv dot", when=is_floating)
def _product(a: Tensor, b: Tensor) -> Tensor:
    return hal.matmul(a, b)


@row("addmm", when=is_floating)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Any:
    if alpha == beta == 1 and bias.shape == b.shape[1:]:
        return hal.matmul(a, b, bias)
    y = widened(hal.matmul(a, b))
    y = y if alpha == 1 else y * alpha
    return y + (bias if beta == 1 else widened(bias) * beta) if beta else y


def _geometry(w: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Any:
    sizes = {"stride": stride, "padding": padding, "dilation": dilation}
    return {name: each(value, w.ndim - 2) for name, value in sizes.items()} | {"groups": groups}


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(values.size, *[1] * (x.ndim - 2))


def _overhang(x: Tensor, w: Tensor, y_shape: Sizes, geometry: Any) -> Tensor:
    """Pad a transposed convolution's input, where the output's padding reaches a further step."""
    full = hal.conv_output_shape(y_shape, w.shape, **geometry)
    widths = [(0, wanted - size) for wanted, size in zip(full, x.shape, strict=True)]
    return x if full == x.shape else hal.pad(x, widths)


@row("convolution", when=is_floating)
def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    out_shape: Sizes,
) -> Any:
    geometry = _geometry(w, stride, padding, dilation, groups)
    if not transposed:
        return hal.conv(x, w, bias, **geometry)
    y = hal.conv_backward_data(_overhang(x, w, out_shape, geometry), w, out_shape, **geometry)
    return y if bias is None else y + _by_channel(bias, y)


@row("convolution_backward", when=is_floating)
def _convolution_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    bias_shape: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    geometry = _geometry(w, stride, padding, dilation, groups)

    def data() -> Tensor:
        if transposed:
            return hal.conv(dy, w, **geometry)[*map(slice, x.shape)]
        return hal.conv_backward_data(dy, w, x.shape, **geometry)

    def weights() -> Tensor:
        pair = (dy, _overhang(x, w, dy.shape, geometry)) if transposed else (x, dy)
        return hal.conv_backward_weights(*pair, w.shape, **geometry)

    return data, weights, lambda: hal.sum(dy, (0, *range(2, dy.ndim)))


@row("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
    out_shape: Sequence[Sizes],
) -> Any:
    inverse = hal.rsqrt(widened(variance) + eps)
    scale = inverse if gain is None else widened(gain) * inverse
    y = (widened(x) - _by_channel(widened(mean), x)) * _by_channel(scale, x)
    y = y if bias is None else y + _by_channel(widened(bias), x)
    # On some devices the statistics are empty.
    return y, lambda: mean[: out_shape[1][0]], lambda: inverse[: out_shape[2][0]]


def _statistics(x: Tensor, axes: Sizes, eps: float, shape: Sizes) -> list[Any]:
    return [
        lambda: hal.mean(widened(x), axes).reshape(shape),
        lambda: hal.rsqrt(hal.var(widened(x), axes) + eps).reshape(shape),
    ]


@row("native_layer_norm")
def _layer_norm(
    x: Tensor,
    shape: Sizes,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_shape: Sequence[Sizes],
) -> Any:
    y = hal.layer_norm(x, gain, bias, axis=-len(shape), eps=eps)
    return y, *_statistics(x, tuple(range(-len(shape), 0)), eps, out_shape[1])


@row("native_group_norm")
def _group_norm(
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    images = x if x.ndim <= 5 else x.reshape(batch, channels, area)
    y = hal.group_norm(images, groups, gain, bias, eps=eps).reshape(x.shape)
    grouped = x.reshape(batch, groups, channels // groups, *x.shape[2:])
    return y, *_statistics(grouped, tuple(range(2, grouped.ndim)), eps, (batch, groups))


@row("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: Sizes, gain: Tensor | None, eps: float | None) -> Any:
    small = float(np.finfo(widened(x).dtype).eps) if eps is None else eps
    axes = tuple(range(-len(shape), 0))
    return (
        hal.rms_norm(x, gain, axis=axes[0], eps=small),
        lambda: hal.rsqrt(hal.mean(hal.square(widened(x)), axes, keepdims=True) + small),
    )


# The other results serve only torch's own backward kernels, which `decompositions` replaces.
_ATTENTION = {"results": 1, "when": lambda arguments: not arguments["dropout_p"]}


@row("_scaled_dot_product_flash_attention_for_cpu", **_ATTENTION)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    causal: bool | str,
    mask: Tensor | None,
    scale: float | None,
) -> Any:
    if mask is not None and mask.dtype.kind != "b" and mask.dtype.itemsize < q.dtype.itemsize:
        mask = cast(mask, q.dtype)
    return (hal.attention(q, k, v, mask, scale=scale, causal=causal),)


@row("_scaled_dot_product_flash_attention", **_ATTENTION)
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, debug: bool, scale: float | None
) -> Any:
    return _attention(q, k, v, dropout, causal and "bottom_right", None, scale)


@row("_scaled_dot_product_efficient_attention", **_ATTENTION)
def _efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    with_sums: bool,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Any:
    return _attention(q, k, v, dropout, causal, mask, scale)


@row("_scaled_dot_product_cudnn_attention", **_ATTENTION)
def _cudnn_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    with_sums: bool,
    dropout: float,
    causal: bool,
    debug: bool,
    scale: float | None,
) -> Any:
    return _attention(q, k, v, dropout, causal, mask, scale)
