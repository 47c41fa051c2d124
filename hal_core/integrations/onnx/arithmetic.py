"""Activations, sums, products and means. What hal has no operation for is composed of several."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx import views
from hal_core.integrations.onnx.network import Node


def _sum(node: Node, *terms: Any) -> Any:
    return functools.reduce(hal.add if isinstance(terms[0], hal.Tensor) else np.add, terms)


def _multiply(node: Node, a: Any, b: Any) -> Any:
    return hal.multiply(a, b) if isinstance(a, hal.Tensor) else a * b


def _scaled(x: hal.Tensor, factor: float) -> hal.Tensor:
    return x if factor == 1 else hal.multiply(x, factor)


def _leak(x: hal.Tensor, slope: hal.Tensor | float) -> hal.Tensor:
    below = hal.multiply(hal.activate(hal.multiply(x, -1), "relu"), -1)
    return hal.add(hal.activate(x, "relu"), hal.multiply(below, slope))


def _hard_sigmoid(node: Node, x: hal.Tensor) -> hal.Tensor:
    line = hal.add(_scaled(x, node.attributes.get("alpha", 0.2)), node.attributes.get("beta", 0.5))
    return hal.multiply(hal.activate(hal.multiply(line, 6), "relu6"), 1 / 6)


def _gated(x: hal.Tensor, gate: hal.Tensor) -> hal.Tensor:
    return hal.multiply(x, hal.activate(gate, "sigmoid"))


def _tanh_gelu(node: Node, x: hal.Tensor) -> hal.Tensor:
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel below zero.
    cubic = hal.multiply(x, hal.add(hal.multiply(hal.multiply(x, x), 0.044715), 1))
    return _gated(x, hal.multiply(cubic, 2 * math.sqrt(2 / math.pi)))


def _maximum(x: hal.Tensor, bound: hal.Tensor) -> hal.Tensor:
    """Pool pairs of each element and the bound. Unlike `relu(x - bound) + bound`, it is exact."""
    pairs = x.device.zeros((1, 2, x.size), x.dtype)
    hal.copy(x, out=pairs[0, 0].reshape(x.shape))
    hal.add(pairs[0, 1], bound, out=pairs[0, 1])
    return hal.max_pool(pairs, 2, layout="channels_last").reshape(x.shape)


def _clip(node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    if not isinstance(x, hal.Tensor):
        return np.clip(x, low, high)
    if low is not None:
        x = _maximum(x, _typed_as(x, low))
    if high is not None:
        x = hal.multiply(_maximum(hal.multiply(x, -1), hal.multiply(_typed_as(x, high), -1)), -1)
    return x


def _batch_norm(node: Node, x: hal.Tensor, *parameters: hal.Tensor) -> hal.Tensor:
    """Its last parameter is 1 / sqrt(variance + epsilon)."""
    gain, offset, mean, spread = (_per_channel(values, x) for values in parameters)
    centred = hal.add(x, hal.multiply(mean, -1))
    return hal.add(hal.multiply(centred, hal.multiply(gain, spread)), offset)


def _affine(node: Node, x: hal.Tensor, scale: hal.Tensor, shift: hal.Tensor) -> hal.Tensor:
    return hal.add(hal.multiply(x, _per_channel(scale, x)), _per_channel(shift, x))


def _per_channel(values: hal.Tensor, x: hal.Tensor) -> hal.Tensor:
    return _typed_as(x, values).reshape(-1, *[1] * (x.ndim - 2))


def _typed_as(x: hal.Tensor, values: hal.Tensor) -> hal.Tensor:
    return values if values.dtype == x.dtype else hal.copy(values, x.dtype)


def _gemm(node: Node, a: hal.Tensor, b: hal.Tensor, c: hal.Tensor | None = None) -> hal.Tensor:
    given = node.attributes
    a, b = (_swapped(x) if given.get(flag) else x for x, flag in [(a, "transA"), (b, "transB")])
    alpha, beta, activation = given.get("alpha", 1), given.get("beta", 1), given.get("activation")
    if c is not None:
        c = _scaled(c, beta) if beta else None
    if alpha == 1 and (c is None or (b.ndim > 1 and c.shape == b.shape[-1:])):
        return hal.matmul(a, b, c, activation=activation)
    y = _scaled(hal.matmul(a, b), alpha)
    return activated(y if c is None else hal.add(y, c), activation)


def activated(x: hal.Tensor, activation: str | None) -> hal.Tensor:
    """Apply an activation, if there is one."""
    return x if activation is None else hal.activate(x, activation)


def _swapped(x: hal.Tensor) -> hal.Tensor:
    return x if x.ndim < 2 else x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def _softmax(operation: Callable[..., hal.Tensor], node: Node, x: hal.Tensor) -> hal.Tensor:
    if node.opset >= 13:
        return operation(x, node.attributes.get("axis", -1))
    # Until then it took in all the axes from the given one on.
    return operation(views.flatten(x, node.attributes.get("axis", 1))).reshape(x.shape)


def _reduce_mean(node: Node, x: Any, axes: Any = None) -> Any:
    axes = node.attributes.get("axes", ()) if axes is None else axes.tolist()
    if not axes and node.attributes.get("noop_with_empty_axes"):
        return x
    reduced = sorted({views.axis_of(axis, x.ndim) for axis in axes or range(x.ndim)})
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    # The first axis that is kept serves as the batch, and the others as channels.
    outer, inner = kept[:1], kept[1:]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in (outer, reduced, inner)]
    rows = views.row_major(x.transpose([*outer, *reduced, *inner])).reshape(sizes)
    y = hal.avg_pool(rows, sizes[1], layout="channels_last")
    if node.attributes.get("keepdims", 1):
        return y.reshape([1 if axis in reduced else size for axis, size in enumerate(x.shape)])
    return y.reshape([x.shape[axis] for axis in kept])


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _sum,
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Gelu": _tanh_gelu,
    "Gemm": _gemm,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda node, x: _leak(x, node.attributes.get("alpha", 0.01)),
    "LogSoftmax": functools.partial(_softmax, hal.log_softmax),
    "MatMul": _gemm,
    "Mul": _multiply,
    "PRelu": lambda node, x, slope: _leak(x, slope),
    "ReduceMean": _reduce_mean,
    "Softmax": functools.partial(_softmax, hal.softmax),
    "Sum": _sum,
    "Swish": lambda node, x: _gated(x, _scaled(x, node.attributes["alpha"])),
}
"""`function(node, *inputs)` for each operator."""

REWRITTEN: dict[str, Callable[..., Any]] = {
    "activate": lambda node, x: hal.activate(x, node.attributes["activation"]),
    "affine": _affine,
}
"""The same for the nodes that rewriting makes."""
