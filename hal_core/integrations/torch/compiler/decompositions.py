"""The operators that are written in others while AOTAutograd traces."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hal_core.integrations.torch.compiler import private
from hal_core.integrations.torch.compiler.aten import TABLE
from hal_core.integrations.torch.compiler.aten.table import overloads

# Torch has these decompositions too, but leaves them out of its core set.
_BORROWED = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit.no_stats _native_batch_norm_legit_functional
    native_batch_norm batch_norm_backward addmv elu leaky_relu linalg_vector_norm fmax fmin
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d round.decimals
    adaptive_max_pool2d adaptive_max_pool3d permute_copy view_copy unbind.int new_empty_strided
"""
_NORMS = "native_layer_norm native_group_norm"
_ATTENTION_GRADIENTS = """
    _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return what AOTAutograd should replace."""
    theirs = private.torch_decompositions(overloads(_BORROWED + _NORMS))
    aten = torch.ops.aten
    return {
        # Random operators stay whole, so that they draw the numbers that they would eagerly.
        **{op: f for op, f in theirs.items() if op not in TABLE and not is_random(op)},
        **{
            op: functools.partial(_attention_backward, op) for op in overloads(_ATTENTION_GRADIENTS)
        },
        **{op: _if_eps_is_negative(theirs[op]) for op in overloads(_NORMS)},
        **{
            op: functools.partial(_linspace, f) for op, f in theirs.items() if "linspace" in str(op)
        },
        aten.native_dropout.default: _dropout,
        aten.split_with_sizes.default: _split,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def is_random(operator: Any) -> bool:
    """Say whether an operator's work is to draw from torch's generator."""
    if isinstance(operator, private.HigherOrderOperator):
        return "rng_state" in str(operator)  # How checkpointing draws the same numbers twice.
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return is_seeded and not any(word in str(operator) for word in ("attention", "rnn", "lstm"))


@torch.library.custom_op(
    "hal_compiler::dropout_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _dropout_mask(
    shape: Sequence[int],
    strides: Sequence[int],
    p: float,
    dtype: torch.dtype,
    *,
    device: torch.device,
) -> Tensor:
    """What eager dropout would keep. It takes no tensor, so it can run before the part."""
    ones = torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(1)
    return functional.dropout(ones, p).bool()


@_dropout_mask.register_fake
def _(shape: Any, strides: Any, p: float, dtype: torch.dtype, *, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = _dropout_mask(x.shape, torch.empty_like(x).stride(), p, x.dtype, device=x.device)
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _if_eps_is_negative(in_pieces: Callable[..., Any]) -> Callable[..., Any]:
    """Hal's norms refuse that."""
    return lambda *args: in_pieces(*args) if args[-1] < 0 else NotImplemented


def _linspace(theirs: Callable[..., Any], start: Any, end: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager PyTorch steps between whole ends in float64, and its decomposition in float32."""
    dtype = kwargs.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return theirs(start, end, *args, **kwargs)
    ends = (x.to(dtype).double() if isinstance(x, Tensor) else int(x) for x in (start, end))
    return theirs(*ends, *args, **kwargs | {"dtype": torch.float64}).to(dtype)


def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    parts, start = [], 0
    for size in sizes:
        parts.append(torch.ops.aten.slice(x, dim, start, start + size))
        start += size
    return parts


def _attention_backward(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Compute the probabilities again, so that the forward pass need not store them."""
    given = private.named_arguments(operator, args, kwargs)
    if given["dropout_p"]:
        return NotImplemented
    dtype = given["query"].dtype
    dy, q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in args[:4])
    mask: Any = given.get("attn_mask", given.get("attn_bias"))
    scale = 1 / torch.sym_sqrt(q.shape[-1]) if given["scale"] is None else given["scale"]
    sharing = q.shape[1] // k.shape[1]
    k, v = (x.unsqueeze(2).expand(-1, -1, sharing, -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.mT * scale
    if given["is_causal"]:
        is_flash = operator is torch.ops.aten._scaled_dot_product_flash_attention_backward.default
        queries, keys = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
        last = queries[:, None] + (k.shape[2] - q.shape[2] if is_flash else 0)
        scores = scores.masked_fill(keys > last, -math.inf)
    scores = scores if mask is None else scores + mask
    p = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
    ds = torch.ops.aten._softmax_backward_data(dy @ v.mT, p, -1, p.dtype)
    dk, dv = (x.unflatten(1, (-1, sharing)).sum(2) for x in (ds.mT @ q * scale, p.mT @ dy))
    gradients = tuple(x.to(dtype) for x in (ds @ k * scale, dk, dv))
    if "grad_input_mask" not in given:
        return gradients
    is_wanted = mask is not None and given["grad_input_mask"][3]
    return *gradients, ds.sum_to_size(mask.shape).to(mask.dtype) if is_wanted else None


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """The fast path of `nn.MultiheadAttention`."""
    operator = torch.ops.aten._native_multi_head_attention.default
    given = private.named_arguments(operator, args, kwargs)
    inputs = zip(args[:3], given["qkv_weight"].chunk(3), given["qkv_bias"].chunk(3), strict=True)
    q, k, v = (
        torch.unflatten(functional.linear(*operands), -1, (given["num_head"], -1)).transpose(1, 2)
        for operands in inputs
    )
    mask, weights = given["mask"], None
    if mask is not None:
        mask = mask[:, None, None] if given["mask_type"] == 1 else mask
        mask = q.new_zeros(()).masked_fill(mask.bool(), -math.inf)
    if given["need_weights"]:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        y = weights @ v
        weights = weights.mean(1) if given["average_attn_weights"] else weights
    else:
        y = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0]
    y = y.transpose(1, 2).flatten(2)
    return functional.linear(y, given["proj_weight"], given["proj_bias"]), weights


def _encoder_layer(*args: Any, **kwargs: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    operator = torch.ops.aten._transformer_encoder_layer_fwd.default
    given = private.named_arguments(operator, args, kwargs)

    def attend(x: Tensor) -> Any:
        rest = given["mask"], False, False, given["mask_type"]
        return _multi_head_attention(x, x, x, *args[1:7], *rest)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = functional.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        x = functional.gelu(x) if given["use_gelu"] else x.relu()
        return functional.linear(x, given["ffn_weight_2"], given["ffn_bias_2"])

    x = given["src"]
    for n, block in enumerate((attend, feed_forward), 1):
        norm = x.shape[-1:], given[f"norm_weight_{n}"], given[f"norm_bias_{n}"], given["eps"]
        if given["norm_first"]:
            x = x + block(functional.layer_norm(x, *norm))
        else:
            x = functional.layer_norm(x + block(x), *norm)
    return x
