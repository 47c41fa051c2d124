"""Convolutions and pools."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import is_float, rounded_once

_NAMED_PADDING = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}


def geometry(node: Node) -> dict[str, Any]:
    """Return a node's stride, padding and dilation as keyword arguments."""
    pads = node["pads"] or (0, 0)
    pairs = tuple(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    return {
        "stride": node["strides"] or 1,
        "padding": _NAMED_PADDING.get(node["auto_pad"], pairs if node["pads"] else 0),
        "dilation": node["dilations"] or 1,
    }


def _conv(xp: Any, node: Node, x: Any, w: Any, bias: Any = None) -> Any:
    return hal.conv(x, w, bias, groups=node["group"], **geometry(node))


def _conv_transpose(xp: Any, node: Node, x: Any, w: Any, bias: Any = None) -> Any:
    rank, mode, groups = x.ndim - 2, node["auto_pad"], node["group"]
    steps, gaps = node["strides"] or (1,) * rank, node["dilations"] or (1,) * rank
    pads, extras = node["pads"] or (0,) * 2 * rank, node["output_padding"] or (0,) * rank
    reached, unreached, padding = [], [(0, 0), (0, 0)], []
    for axis, (length, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        step = steps[axis]
        full = (length - 1) * step + (taps - 1) * gaps[axis] + 1
        before, size = pads[axis], full + extras[axis] - pads[axis] - pads[rank + axis]
        if node["output_shape"] or mode.startswith("SAME"):
            size = node["output_shape"][axis - rank] if node["output_shape"] else length * step
            cut = max(full + extras[axis] - size, 0)
            before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        # A whole stride more would give the matching convolution another output.
        reached.append(min(size, full - before + step - 1))
        unreached.append((0, size - reached[-1]))
        padding.append((before, max(full - before - size, 0)))
    shape = (x.shape[0], w.shape[1] * groups, *reached)
    y = hal.conv_backward_data(
        x, w, shape, stride=steps, dilation=gaps, padding=tuple(padding), groups=groups
    )
    if any(map(any, unreached)):
        y = hal.pad(y, unreached)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def _window(node: Node, x: Any) -> dict[str, Any]:
    # Without padding, ONNX's windows stay inside the input whatever `ceil_mode` says.
    ceil_mode = bool(node["ceil_mode"]) and node["auto_pad"] != "VALID"
    return {"window": node["kernel_shape"] or x.shape[2:], "ceil_mode": ceil_mode, **geometry(node)}


def _max_pool(xp: Any, node: Node, x: Any) -> Any:
    real = x if is_float(x) else xp.astype(x, "float32")  # Its integers have 8 bits.
    return xp.astype(hal.max_pool(real, **_window(node, x)), x.dtype)


def _average_pool(xp: Any, node: Node, x: Any) -> Any:
    return hal.avg_pool(x, **_window(node, x), count_padding=bool(node["count_include_pad"]))


def _taps(node: Node, x: Any, filler: Any, pad: Any) -> list[Any]:
    """Return, for each place in the window, what lies there as the window slides."""
    rank, mode = x.ndim - 2, node["auto_pad"]
    steps, gaps = node["strides"] or (1,) * rank, node["dilations"] or (1,) * rank
    pads, widths, spans = node["pads"] or (0,) * 2 * rank, [(0, 0), (0, 0)], []
    for axis, (length, taps) in enumerate(zip(x.shape[2:], node["kernel_shape"], strict=True)):
        step, reach, before = steps[axis], (taps - 1) * gaps[axis] + 1, pads[axis]
        slack = length + before + pads[rank + axis] - reach
        span = slack // step * step
        if mode.startswith("SAME"):
            span = (length - 1) // step * step
            before = (max(span + reach - length, 0) + (mode == "SAME_LOWER")) // 2
        elif _window(node, x)["ceil_mode"] and span < slack and span + step < length + before:
            span += step
        widths.append((before, max(span + reach - length - before, 0)))
        spans.append([slice(n, n + span + 1, step) for n in range(0, reach, gaps[axis])])
    x = pad(x, widths, mode="constant", value=filler)
    return [x[:, :, *index] for index in itertools.product(*spans)]


@rounded_once
def _lp_pool(xp: Any, node: Node, x: Any) -> Any:
    first, *others = _taps(node, hal.abs(x) ** node["p"], 0, xp.pad)
    return sum(others, first) ** (1 / node["p"])


def _max_pool_with_places(xp: Any, node: Node, x: Any) -> Any:
    places = np.arange(x.size).reshape(x.shape)
    if node["storage_order"]:
        backwards = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        places = backwards.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values = np.stack(_taps(node, x.astype("float64"), -math.inf, xp.pad))
    sources = np.stack(_taps(node, places, -1, xp.pad))
    best = values.argmax(0)[None]
    return np.take_along_axis(values, best, 0)[0].astype(x.dtype), np.take_along_axis(
        sources, best, 0
    )[0]


def _global(name: str, pool: Any) -> Operator:
    def run(xp: Any, node: Node, x: Any) -> Any:
        if 3 <= x.ndim <= 5:
            return pool(x, x.shape[2:])
        return getattr(xp, name)(x, (*range(2, x.ndim),), keepdims=True)

    return Operator(run, Place.DEVICE)


def _too_many_axes(node: Node) -> str | None:
    rank = len(node["kernel_shape"] or ())
    return f"its window has {rank} axes, and 3 is the most" if rank > 3 else None


TABLE = {
    "AveragePool": Operator(_average_pool, Place.DEVICE, obstacle=_too_many_axes),
    "Conv": Operator(_conv, Place.DEVICE, obstacle=_too_many_axes),
    "ConvTranspose": Operator(_conv_transpose, Place.DEVICE, obstacle=_too_many_axes),
    "GlobalAveragePool": _global("mean", hal.avg_pool),
    "GlobalMaxPool": _global("max", hal.max_pool),
    "LpPool": Operator(_lp_pool, Place.DEVICE),
    "MaxPool": Operator(
        _max_pool,
        Place.DEVICE,
        obstacle=lambda node: any(node.outputs[1:]) or _too_many_axes(node),
        otherwise=Operator(_max_pool_with_places, Place.HOST),
    ),
}
