"""Functions that torch would take apart before any backend is asked, as operators of our own.

`interpolate` would become gathers, and attention that no kernel of torch's takes, float32 products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import functional

import hal_core as hal
from hal_core.integrations.torch.compiler import private
from hal_core.integrations.torch.compiler.aten.table import row

_MODES = {"nearest": "nearest", "bicubic": "cubic"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear"), "linear"
)


def keep_whole(module: GraphModule) -> None:
    """Change the calls in one of Dynamo's graphs that need no derivative."""
    for node in module.graph.nodes:
        y = node.meta.get("example_value")
        if not (private.is_plain_example(y) and y.is_floating_point() and not y.requires_grad):
            continue
        if node.target is functional.interpolate:
            node.target = _interpolate
        elif node.target is functional.scaled_dot_product_attention and _has_plain_inputs(node):
            node.kwargs = {**node.kwargs, "dtype": y.dtype, "order": y.dim_order()}
            node.target = _attend
    module.recompile()


def _has_plain_inputs(node: Node) -> bool:
    examples = (x.meta.get("example_value") for x in node.all_input_nodes)
    return all(map(private.is_plain_example, examples))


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
def _resize_in_hal(
    x: hal.Tensor, shape: Any, strides: Any, scales: Any, mode: str, aligned: bool
) -> Any:
    size = None if scales else shape[2:]
    return hal.resize(x, size, scale=scales or None, mode=_MODES[mode], align_corners=aligned)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    dtype: torch.dtype,
    order: Sequence[int],
    **others: Any,
) -> Any:
    """`dtype` and `order` are the result's, as Dynamo saw it."""
    operands = query, key, value
    is_usual = (
        all(x.ndim == 4 and x.shape[0] == query.shape[0] and x.numel() for x in operands)
        and key.shape[1] == value.shape[1] <= query.shape[1]
    )
    if dropout_p or not is_usual or private.has_tangents([*operands, attn_mask]):
        settings = attn_mask, dropout_p, is_causal
        return functional.scaled_dot_product_attention(*operands, *settings, **others)
    exact = torch.bool, torch.promote_types(dtype, torch.float32)
    if attn_mask is not None and attn_mask.dtype not in exact:
        attn_mask = attn_mask.to(dtype)
    q, k, v = (x.to(dtype) for x in operands)
    return _attention(q, k, v, attn_mask, is_causal, others.get("scale"), order)


@torch.library.custom_op("hal_compiler::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    order: Sequence[int],
) -> Tensor:
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, 0, causal, scale=scale, enable_gqa=True
    )
    return _room_for_attention(q, k, v, mask, causal, scale, order).copy_(y)


def _room_for_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    shape = (*q.shape[:3], v.shape[3])
    return torch.empty_permuted(shape, others[-1], dtype=q.dtype, device=q.device)


_attention.register_fake(_room_for_attention)


@row("hal_compiler:attention")
def _attention_in_hal(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    return hal.attention(q, k, v, mask, scale=scale, causal=causal)
