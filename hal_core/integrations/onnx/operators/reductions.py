"""Reductions and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hal_core.integrations.onnx.graph import Node, Operator
from hal_core.integrations.onnx.namespaces import along, axis_of, is_float, listed, rounded_once
from hal_core.integrations.onnx.operators.elementwise import divide
from hal_core.integrations.onnx.operators.shapes import flatten

_Axes = tuple[int, ...]


def _reduction(
    function: Callable[[Any, Any, _Axes, bool], Any], *, widen: bool = False
) -> Operator:
    """Make an operator of `function(xp, x, axes, keepdims)`. Several steps need `widen`."""

    def reduce(xp: Any, node: Node, x: Any, axes: Any = None) -> Any:
        axes = listed(axes, node["axes"]) or range(0 if node["noop_with_empty_axes"] else x.ndim)
        axes = tuple({axis_of(axis, x.ndim) for axis in axes})
        return xp.astype(function(xp, x, axes, bool(node["keepdims"])), x.dtype)

    return Operator(rounded_once(reduce) if widen else reduce, host=[1])


def _sum(xp: Any, x: Any, axes: _Axes, keep: bool) -> Any:
    return xp.sum(x, axes, keepdims=keep)


def _mean(xp: Any, x: Any, axes: _Axes, keep: bool) -> Any:
    if is_float(x) and x.size:
        return xp.mean(x, axes, keepdims=keep)
    return divide(xp, _sum(xp, x, axes, keep), math.prod(x.shape[axis] for axis in axes))


def _extreme(name: str, xp: Any, x: Any, axes: _Axes, keep: bool) -> Any:
    if x.size:
        return getattr(xp, name)(x, axes, keepdims=keep)
    shape = [1 if n in axes else size for n, size in enumerate(x.shape) if keep or n not in axes]
    ends: Any = (-math.inf, math.inf) if is_float(x) else (False, True)
    if x.dtype.kind in "iu":
        ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return xp.full(shape, ends[name == "min"], x.dtype)


def _log_sum_exp(xp: Any, x: Any, axes: _Axes, keep: bool) -> Any:
    top = _extreme("max", xp, x, axes, True)
    top = xp.where(xp.isinf(top), 0, top)
    total = _sum(xp, xp.exp(x - top), axes, keep)
    return xp.log(total) + top.reshape(total.shape)


def _place_of(name: str, xp: Any, node: Node, x: Any) -> Any:
    axis, find = node["axis"], partial(getattr(xp, name), keepdims=bool(node["keepdims"]))
    if node["select_last_index"]:
        return x.shape[axis] - 1 - find(along(x, axis, slice(None, None, -1)), axis)
    return find(x, axis)


def over_rows(function: Callable[[Any, Any, int], Any]) -> Callable[..., Any]:
    """Adapt a function of one axis. Until opset 13 it took in all the axes from that one on."""

    def run(xp: Any, node: Node, x: Any) -> Any:
        axis = axis_of(node["axis"], x.ndim)
        if node.opset >= 13 or axis == x.ndim - 1:
            return function(xp, x, axis)
        return function(xp, flatten(x, axis), 1).reshape(x.shape)

    return run


def _hardmax(xp: Any, x: Any, axis: int) -> Any:
    places = xp.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return xp.astype(places == xp.argmax(x, axis, keepdims=True), x.dtype)


def running(node: Node, x: Any, axis: int, accumulate: Callable[[Any], Any]) -> Any:
    """Accumulate as the node says, by a function that puts the starting value first."""
    backwards = slice(None, None, -1 if node["reverse"] else 1)
    wanted = slice(0, -1) if node["exclusive"] else slice(1, None)
    return along(along(accumulate(along(x, axis, backwards)), axis, wanted), axis, backwards)


def _cumulative_sum(xp: Any, node: Node, x: Any, axis: Any) -> Any:
    add_up = partial(xp.cumulative_sum, axis=axis.item(), dtype=x.dtype)
    if node["exclusive"] or node["reverse"]:
        return running(node, x, axis.item(), partial(add_up, include_initial=True))
    return add_up(x)


def norm(xp: Any, x: Any, axes: _Axes, keep: bool, p: int = 2) -> Any:
    """Return the p-norm."""
    if p == 2:
        return xp.sqrt(_sum(xp, xp.square(x), axes, keep))
    return (
        _sum(xp, xp.abs(x), axes, keep)
        if p == 1
        else _sum(xp, xp.abs(x) ** p, axes, keep) ** (1 / p)
    )


def _normalize(xp: Any, node: Node, x: Any) -> Any:
    length = norm(xp, x, (node["axis"],), True, node["p"])
    return xp.where(length == 0, 0, x / length)


TABLE = {
    "ArgMax": Operator(partial(_place_of, "argmax")),
    "ArgMin": Operator(partial(_place_of, "argmin")),
    "CumSum": Operator(_cumulative_sum, host=[1]),
    "GlobalLpPool": Operator(
        rounded_once(lambda xp, node, x: norm(xp, x, (*range(2, x.ndim),), True, node["p"]))
    ),
    "Hardmax": Operator(over_rows(_hardmax)),
    "LpNormalization": Operator(rounded_once(_normalize)),
    "ReduceL1": _reduction(partial(norm, p=1)),
    "ReduceL2": _reduction(norm, widen=True),
    "ReduceLogSum": _reduction(lambda xp, *arguments: xp.log(_sum(xp, *arguments)), widen=True),
    "ReduceLogSumExp": _reduction(_log_sum_exp, widen=True),
    "ReduceMax": _reduction(partial(_extreme, "max")),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(partial(_extreme, "min")),
    "ReduceProd": _reduction(lambda xp, x, axes, keep: xp.prod(x, axes, keepdims=keep)),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda xp, x, *rest: _sum(xp, xp.square(x), *rest), widen=True),
}
