"""Keeps `interpolate` whole. Torch would turn it into gathers before any backend is asked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

import hal_core as hal
from hal_core.integrations.torch.compiler import private
from hal_core.integrations.torch.compiler.aten.table import row

_MODES = {"nearest": "nearest", "bicubic": "cubic"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear"), "linear"
)


def keep_resizes(module: GraphModule) -> None:
    """Change the calls in one of Dynamo's graphs that need no derivative."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        y = node.meta.get("example_value")
        if private.is_plain_example(y) and y.is_floating_point() and not y.requires_grad:
            node.target = _interpolate
    module.recompile()


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    settings = mode, align_corners, recompute_scale_factor, antialias
    y = functional.interpolate(input, size, scale_factor, *settings)  # For its layout.
    scales = [] if scale_factor is None or recompute_scale_factor else scale_factor
    scales = scales if isinstance(scales, Sequence) else [scales] * (y.ndim - 2)
    is_known = mode in _MODES and all(isinstance(scale, int | float) for scale in scales)
    if antialias or not is_known or private.has_tangents([input]):
        return y
    return _resize(input.to(y.dtype), y.shape, y.stride(), scales, mode, bool(align_corners))


@torch.library.custom_op("hal_compiler::resize", mutates_args=())
def _resize(
    x: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    scales: Sequence[float],
    mode: str,
    aligned: bool,
) -> Tensor:
    size = None if scales else shape[2:]
    y = functional.interpolate(x, size, scales or None, mode, aligned or None)
    return x.new_empty_strided(shape, strides).copy_(y)


@_resize.register_fake
def _(x: Tensor, shape: Any, strides: Any, *settings: Any) -> Tensor:
    return x.new_empty_strided(shape, strides)


@row("hal_compiler:resize")
def _in_hal(x: hal.Tensor, shape: Any, strides: Any, scales: Any, mode: str, aligned: bool) -> Any:
    size = None if scales else shape[2:]
    return hal.resize(x, size, scale=scales or None, mode=_MODES[mode], align_corners=aligned)
