"""Other ways to do some operators, for a backend of contract version 1: no `where`, no `take`."""

from __future__ import annotations

from typing import Any

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import along, axis_of


def _leak(x: Any, slope: Any) -> Any:
    return hal.activate(x, "relu") + hal.activate(x * -1, "relu") * -1 * slope


def _gather(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    axis = axis_of(node["axis"], x.ndim)
    y = hal.stack([along(x, axis, int(index)) for index in indices.flat], axis)
    return y.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


TABLE = {
    "Gather": Operator(_gather, Place.DEVICE, host=[1]),
    "LeakyRelu": Operator(lambda xp, node, x: _leak(x, node["alpha"]), Place.DEVICE),
    "PRelu": Operator(lambda xp, node, x, slope: _leak(x, slope), Place.DEVICE),
}
