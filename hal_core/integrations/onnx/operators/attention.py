"""Attention and rotary positions."""

from __future__ import annotations

import math
from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import along, rounded_once


def _attention(
    xp: Any,
    node: Node,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    past_keys: Any = None,
    past_values: Any = None,
    lengths: Any = None,
) -> Any:
    is_packed = q.ndim == 3
    if is_packed:
        q, k, v = (
            x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)
            for x, heads in zip(
                (q, k, v), (node["q_num_heads"], *[node["kv_num_heads"]] * 2), strict=True
            )
        )
    offset = 0
    if past_keys is not None:
        k, v = hal.concat([past_keys, k], 2), hal.concat([past_values, v], 2)
        offset = past_keys.shape[2]
    queries, keys = q.shape[2], k.shape[2]
    if mask is not None and mask.dtype != bool:
        mask = xp.astype(mask, q.dtype)
    if mask is not None and mask.ndim and mask.shape[-1] < keys:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = hal.pad(mask, widths, value=False if mask.dtype == bool else -math.inf)
    causal: bool | str = False
    is_open = node["softcap"] or any(node.outputs[3:]) or v.dtype != q.dtype
    left, right = (
        -1 if n is None else n for n in (node["left_window_size"], node["right_window_size"])
    )
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        mask, offset = _limited(mask, xp.arange(keys) < lengths), lengths - queries
    if node["is_causal"]:
        is_aligned = not is_open and lengths is None and offset in (0, keys - queries)
        causal, right = (("bottom_right" if offset else True), -1) if is_aligned else (False, 0)
    for sign, reach in (-1, left), (1, right):
        if reach >= 0:
            ahead = xp.arange(keys) - xp.arange(queries)[:, None] - offset
            mask = _limited(mask, ahead * sign <= reach)
    if is_open:
        y, scores = _open_attention(xp, node, q, k, v, mask)
    else:
        y, scores = hal.attention(q, k, v, mask, scale=node["scale"], causal=causal), None
    if is_packed:
        y = y.transpose(0, 2, 1, 3).reshape(y.shape[0], queries, y.shape[1] * y.shape[3])
    return y, k, v, scores


def _limited(mask: Any, allowed: Any) -> Any:
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == bool else hal.where(allowed, mask, -math.inf)


@rounded_once
def _open_attention(xp: Any, node: Node, q: Any, k: Any, v: Any, mask: Any) -> Any:
    """Do attention in pieces, to cap the scores or to give them out."""
    heads = xp.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    scale = q.shape[3] ** -0.5 if node["scale"] is None else node["scale"]
    raw = capped = q @ hal.take(k, heads, 1).mT * scale
    if node["softcap"]:
        capped = hal.tanh(raw / node["softcap"]) * node["softcap"]
    masked = capped
    if mask is not None:
        masked = _limited(capped, mask) if mask.dtype == bool else capped + mask
    is_blind = hal.max(masked, -1, keepdims=True) == -math.inf
    weights = hal.where(is_blind, 0, hal.softmax(masked))
    y = weights @ xp.astype(hal.take(v, heads, 1), q.dtype)
    return y, (raw, capped, masked, weights)[node["qk_matmul_output_mode"]]


@rounded_once
def _rotary(xp: Any, node: Node, x: Any, cos: Any, sin: Any, positions: Any = None) -> Any:
    if positions is not None:
        cos, sin = hal.take(cos, positions, 0), hal.take(sin, positions, 0)
    heads = x if x.ndim == 4 else x.reshape(*x.shape[:2], node["num_heads"], -1)
    size = node["rotary_embedding_dim"] or heads.shape[3]
    cos, sin = (
        along(table, 1 if x.ndim == 4 else 2, None)[..., : size // 2] for table in (cos, sin)
    )
    # A pair is two neighbours, or one element from each half.
    axis = 4 if node["interleaved"] else 3
    pairs = heads[..., :size].reshape(
        *heads.shape[:3], *((size // 2, 2) if axis == 4 else (2, size // 2))
    )
    real, imaginary = along(pairs, axis, 0), along(pairs, axis, 1)
    y = hal.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    y = y.reshape(*heads.shape[:3], size)
    return (y if size == heads.shape[3] else hal.concat([y, heads[..., size:]], 3)).reshape(x.shape)


TABLE = {
    "Attention": Operator(_attention, Place.DEVICE),
    "RotaryEmbedding": Operator(_rotary, Place.DEVICE),
}
