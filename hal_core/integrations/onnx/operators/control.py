"""If, Loop and Scan."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place, ValueInfo
from hal_core.integrations.onnx.namespaces import along, as_array, axis_of

_Body = Callable[[Sequence[Any]], list[Any]]

BRANCH = Operator(lambda xp, node, x: (np.bool_(x.item()), np.bool_(not x.item())), host=[0])
"""Gives the guards of an If's two branches."""
MERGE = Operator(lambda xp, node, taken, a, b: a if taken else b, host=[0], as_is=[1, 2])
"""Gives one of its outputs."""


def _stacked(xp: Any, items: Sequence[Any], declared: ValueInfo) -> Any:
    if not items:
        shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.empty((0, *shape), declared.dtype)
    # Not `hal.stack`, which would need a plan for each number of turns.
    y = xp.device.empty((len(items), *items[0].shape), declared.dtype)
    for place, item in enumerate(items):
        y[place].copy_from(item)
    return y


def _loop(xp: Any, node: Node, body: _Body, limit: Any, condition: Any, *inputs: Any) -> Any:
    count = len(inputs) - node["captured"]
    states, captured, turns = inputs[:count], inputs[count:], []
    going = np.array(True) if condition is None else condition
    for turn in itertools.count() if limit is None else range(as_array(limit).item()):
        if not as_array(going).item():
            break
        going, *results = body([np.array(turn, np.int64), going, *states, *captured])
        states = (*results[:count],)
        turns.append(results[count:])
    declared = enumerate(node["declared"][count:])
    return *states, *(_stacked(xp, [turn[n] for turn in turns], info) for n, info in declared)


def _scan(xp: Any, node: Node, body: _Body, *inputs: Any) -> Any:
    if node.opset >= 9:
        return _scan_one(xp, node, body, inputs)
    # Until then, every input had a batch axis.
    count = len(inputs) - node["captured"]
    samples = [
        _scan_one(xp, node, body, [*(x[n] for x in inputs[1:count]), *inputs[count:]])
        for n in range(inputs[1].shape[0])
    ]
    return tuple(_stacked(xp, [y[n] for y in samples], d) for n, d in enumerate(node["declared"]))


def _scan_one(xp: Any, node: Node, body: _Body, inputs: Sequence[Any]) -> Any:
    def setting(name: str, place: int) -> Any:
        return node[name][place] if node[name] else 0

    end = len(inputs) - node["captured"]
    count = end - node["num_scan_inputs"]
    states, series, turns = inputs[:count], [], []
    for n, x in enumerate(inputs[count:end]):
        axis = axis_of(setting("scan_input_axes", n), x.ndim)
        backwards = setting("scan_input_directions", n) or setting("directions", n)
        x = xp.asarray(x)
        series.append([along(x, axis, m) for m in range(x.shape[axis])[:: -1 if backwards else 1]])
    if len(lengths := {len(items) for items in series}) != 1:
        raise hal.ArgumentError(f"its inputs must have one length, but have {sorted(lengths)}.")
    for items in zip(*series, strict=True):
        results = body([*states, *items, *inputs[end:]])
        states = results[:count]
        turns.append(results[count:])
    outputs = []
    for n, declared in enumerate(node["declared"][count:]):
        items = (*(turn[n] for turn in turns),)
        y = _stacked(xp, items[:: -1 if setting("scan_output_directions", n) else 1], declared)
        order = list(range(1, y.ndim))
        order.insert(axis_of(setting("scan_output_axes", n), y.ndim), 0)
        outputs.append(y.transpose(order))
    return *states, *outputs


def _has_lengths(node: Node) -> str | None:
    is_old = node.opset < 9 and node.input(0)
    return "it has sequence lengths. Convert the model to opset 9 or newer" if is_old else None


TABLE = {
    "Loop": Operator(_loop, Place.LOOP),
    "Scan": Operator(_scan, Place.LOOP, obstacle=_has_lengths),
}
