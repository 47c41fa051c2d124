"""Convolutions and pools. Their operands keep ONNX's axes, but lie in memory channels-last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.arithmetic import activated
from hal_core.integrations.onnx.network import Array, Node
from hal_core.integrations.onnx.views import channels_first, channels_last, row_major

_NAMED_PADDING = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}


def _pixels(x: hal.Tensor) -> hal.Tensor:
    return row_major(channels_last(x))


def _geometry(node: Node) -> dict[str, Any]:
    given = node.attributes
    pads = given.get("pads", (0, 0))
    pairs = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    return {
        "stride": given.get("strides", 1),
        "padding": _NAMED_PADDING.get(given.get("auto_pad", "NOTSET"), pairs),
        "dilation": given.get("dilations", 1),
        "layout": "channels_last",
    }


class Layer:
    """A Conv node with constant weights, and whatever was fused into it."""

    def __init__(self, node: Node, w: Array, bias: Array | None, device: hal.Device) -> None:
        def make(activation: str | None) -> hal.Conv:
            return hal.Conv(
                device.tensor(np.ascontiguousarray(channels_last(w))),
                None if bias is None else device.tensor(bias),
                groups=node.attributes.get("group", 1),
                activation=activation,
                **_geometry(node),
            )

        self._activation = node.attributes.get("activation")
        self._fused = make(self._activation)
        self._bare = functools.cache(lambda: make(None)) if node.input(3) else None
        self._output_shape: Callable[..., tuple[int, ...]] = functools.partial(
            hal.conv_output_shape,
            w_shape=channels_last(w).shape,
            groups=node.attributes.get("group", 1),
            **_geometry(node),
        )

    def __call__(self, x: hal.Tensor, residual: hal.Tensor | None = None) -> Any:
        x = _pixels(x)
        if residual is None or self._bare is None:
            return channels_first(self._fused(x))
        if residual.ndim == x.ndim and channels_last(residual).shape == self._output_shape(x.shape):
            return channels_first(self._fused(x, channels_last(residual)))
        # The sum broadcasts, which only the shapes of a run can show.
        return activated(hal.add(channels_first(self._bare()(x)), residual), self._activation)


def _conv(node: Node, x: hal.Tensor, w: hal.Tensor, bias: hal.Tensor | None = None) -> Any:
    groups = node.attributes.get("group", 1)
    return channels_first(hal.conv(_pixels(x), _pixels(w), bias, groups=groups, **_geometry(node)))


def _conv_transpose(
    node: Node, x: hal.Tensor, w: hal.Tensor, bias: hal.Tensor | None = None
) -> Any:
    given, rank = node.attributes, x.ndim - 2
    steps, gaps = given.get("strides", (1,) * rank), given.get("dilations", (1,) * rank)
    pads, extras = given.get("pads", (0,) * 2 * rank), given.get("output_padding", (0,) * rank)
    mode, groups = given.get("auto_pad", "NOTSET"), given.get("group", 1)
    sizes, reached, padding = [], [], []
    for axis, (length, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        step = steps[axis]
        full = (length - 1) * step + (taps - 1) * gaps[axis] + 1
        before, size = pads[axis], full + extras[axis] - pads[axis] - pads[rank + axis]
        if "output_shape" in given or mode.startswith("SAME"):
            size = given["output_shape"][axis - rank] if "output_shape" in given else length * step
            cut = max(full + extras[axis] - size, 0)
            before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        sizes.append(size)
        # A whole stride more would give the matching convolution another output.
        reached.append(min(size, full - before + step - 1))
        padding.append((before, max(full - before - size, 0)))
    batch, channels = x.shape[0], w.shape[1] * groups
    y = None if reached == sizes else x.device.zeros((batch, *sizes, channels), x.dtype)
    result = hal.conv_backward_data(
        _pixels(x),
        _pixels(w),
        (batch, *reached, channels),
        **{**_geometry(node), "padding": tuple(padding)},
        groups=groups,
        out=None if y is None else y[(slice(None), *map(slice, reached))],
    )
    y = result if y is None else y
    return channels_first(y if bias is None else hal.add(y, bias, out=y))


def _pool(node: Node, x: hal.Tensor) -> Any:
    given = node.attributes
    window = given.get("kernel_shape", x.shape[2:])
    geometry = {**_geometry(node), "ceil_mode": given.get("ceil_mode", 0)}
    if geometry["padding"] == "valid":
        geometry["ceil_mode"] = False  # ONNX's windows then stay inside the input either way.
    if node.operator.endswith("MaxPool"):
        return channels_first(hal.max_pool(_pixels(x), window, **geometry))
    counted = given.get("count_include_pad", 0)
    return channels_first(hal.avg_pool(_pixels(x), window, **geometry, count_padding=counted))


WINDOWS: dict[str, Callable[..., Any]] = {
    "AveragePool": _pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": _pool,
    "GlobalMaxPool": _pool,
    "MaxPool": _pool,
}
"""`function(node, *inputs)` for each operator."""
