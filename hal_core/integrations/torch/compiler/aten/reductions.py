"""Reductions, running sums and softmax."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import hal_core as hal
from hal_core import Tensor
from hal_core.integrations.torch.compiler.aten.table import (
    cast,
    is_floating,
    row,
    widened,
    with_axis,
)

Axes = int | Sequence[int] | None


def _reduce(function: Any, x: Tensor, axes: Axes, keepdims: bool, **more: Any) -> Any:
    """No axes mean all, and a tensor without any may name one."""
    every = not x.ndim or (not isinstance(axes, int) and not axes)
    return function(x, None if every else axes, keepdims=bool(keepdims), **more)


def _whole(function: Any) -> Any:
    return lambda x: function(x)


def _accumulate(function: Any, x: Tensor, axes: Axes, keepdims: bool, out_dtype: Any) -> Any:
    x = cast(x, out_dtype)
    if out_dtype.kind == "b":
        function = hal.any if function is hal.sum else hal.all
    return _reduce(function, x, axes, keepdims)


def _accumulate_all(function: Any, x: Tensor, out_dtype: Any) -> Any:
    return _accumulate(function, x, None, False, out_dtype)


def _extreme(value: Any, place: Any, x: Tensor, axis: int, keepdims: bool) -> Any:
    return [functools.partial(_reduce, f, x, axis, keepdims) for f in (value, place)]


for _name in ("amax", "amin"):
    row(_name)(functools.partial(_reduce, getattr(hal, _name[1:])))
for _name, _place in (("max", hal.argmax), ("min", hal.argmin)):
    row(_name)(_whole(getattr(hal, _name)))
    row(f"arg{_name}")(functools.partial(_reduce, _place))
    row(f"{_name}.dim")(functools.partial(_extreme, getattr(hal, _name), _place))
for _name, _overload in (("sum", "dim_IntList"), ("mean", "dim"), ("prod", "dim_int")):
    row(_name)(functools.partial(_accumulate_all, getattr(hal, _name)))
    row(f"{_name}.{_overload}")(functools.partial(_accumulate, getattr(hal, _name)))
row("any")(_whole(hal.any))


@row("any.dim any.dims")
def _any(x: Tensor, axes: Axes, keepdims: bool) -> Any:
    return x != 0 if axes == () else _reduce(hal.any, x, axes, keepdims)


@row("prims:sum")
def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return hal.sum(x, axes) if axes else x


@row("var.correction")
def _var(x: Tensor, axes: Axes, correction: float | None, keepdims: bool) -> Any:
    return _reduce(hal.var, x, axes, keepdims, correction=1 if correction is None else correction)


@row("var_mean.correction")
def _var_mean(x: Tensor, axes: Axes, correction: float | None, keepdims: bool) -> Any:
    return _var(x, axes, correction, keepdims), _reduce(hal.mean, x, axes, keepdims)


@row("cumsum")
def _cumsum(x: Tensor, axis: int, out_dtype: Any) -> Tensor:
    return hal.cumulative_sum(with_axis(cast(x, out_dtype)), axis).reshape(x.shape)


def _softmax(function: Any, x: Tensor, axis: int, half_to_float: bool) -> Any:
    return function(with_axis(widened(x) if half_to_float else x), axis).reshape(x.shape)


def _softmax_backward(log: bool, dy: Tensor, y: Tensor, axis: int) -> Tensor:
    dy = with_axis(cast(dy, y.dtype))
    return hal.softmax_backward(with_axis(y), dy, axis, log=log).reshape(y.shape)


for _name, _log in (("softmax", False), ("log_softmax", True)):
    row(f"_{_name}", when=is_floating)(functools.partial(_softmax, getattr(hal, _name)))
    row(f"_{_name}_backward_data")(functools.partial(_softmax_backward, _log))
