"""Other ways to do some operators, for a backend without maps, reductions or gathers.

They need only what version 1 of the contract has: sums, products, activations, pools and copies.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import along, axis_of
from hal_core.integrations.onnx.operators.reductions import reduction


def _leak(x: Any, slope: Any) -> Any:
    return hal.activate(x, "relu") + hal.activate(x * -1, "relu") * -1 * slope


def _hard_sigmoid(xp: Any, node: Node, x: Any) -> Any:
    return hal.activate((x * node["alpha"] + node["beta"]) * 6, "relu6") * (1 / 6)


def _maximum(x: Any, bound: Any) -> Any:
    """Pool pairs of each element and the bound. Unlike `relu(x - bound) + bound`, it is exact."""
    pairs = hal.stack([x, hal.broadcast_to(bound, x.shape)]).reshape(1, 2, x.size)
    return hal.max_pool(pairs, 2, layout="channels_last").reshape(x.shape)


def _clip(xp: Any, node: Node, x: Any, low: Any = None, high: Any = None) -> Any:
    if node.opset < 11:
        low, high = (
            n if n is None else xp.full((), n, x.dtype) for n in (node["min"], node["max"])
        )
    x = x if low is None else _maximum(x, low)
    return x if high is None else _maximum(x * -1, high * -1) * -1


def _mean(xp: Any, x: Any, axes: tuple[int, ...], keep: bool) -> Any:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    # The first axis that is kept serves as the batch, and the others as channels.
    parts = kept[:1], sorted(axes), kept[1:]
    sizes = [math.prod(x.shape[axis] for axis in part) for part in parts]
    rows = x.transpose([axis for part in parts for axis in part]).reshape(sizes)
    y = hal.avg_pool(rows, sizes[1], layout="channels_last")
    return y.reshape(
        [size if n in kept else 1 for n, size in enumerate(x.shape) if keep or n in kept]
    )


def _gather(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    axis = axis_of(node["axis"], x.ndim)
    y = hal.stack([along(x, axis, int(index)) for index in indices.flat], axis)
    return y.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


TABLE = {
    "Clip": Operator(_clip, Place.DEVICE),
    "Gather": Operator(_gather, Place.DEVICE, host=[1]),
    "HardSigmoid": Operator(_hard_sigmoid, Place.DEVICE),
    "LeakyRelu": Operator(lambda xp, node, x: _leak(x, node["alpha"]), Place.DEVICE),
    "PRelu": Operator(lambda xp, node, x, slope: _leak(x, slope), Place.DEVICE),
    "ReduceMean": replace(reduction(_mean), place=Place.DEVICE),
}
