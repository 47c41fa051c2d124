"""One set of names for arrays and for tensors, so that an operator is written once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Array, words

LARGEST_ON_HOST = 2**26
"""The elements of an array that is made only to work out a shape."""

HALVES = (np.dtype("float16"), np.dtype(hal.bfloat16))

_SHARED = words(
    "abs acos acosh add argmax argmin asin asinh atan atanh bitwise_and bitwise_invert "
    "bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_to ceil clip "
    "concat copysign cos cosh divide equal exp expm1 floor floor_divide greater "
    "greater_equal isinf isnan less less_equal log log1p logaddexp logical_and logical_not "
    "logical_or logical_xor max maximum mean min minimum multiply negative pow prod "
    "reciprocal remainder round sign sin sinh sqrt square stack subtract sum take "
    "take_along_axis tan tanh where"
)


def _bounded(shape: Any) -> Any:
    if math.prod(shape) > LARGEST_ON_HOST:
        raise hal.UnsupportedError(
            f"a shape depends on an array of shape {tuple(shape)}, but the limit is "
            f"{LARGEST_ON_HOST} elements."
        )
    return shape


def _host_range(count: int) -> Array:
    return np.arange(*_bounded([count]), dtype=np.int64)


def _host_pad(x: Array, widths: Any, mode: Any, value: Any) -> Any:
    _bounded([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    return (
        np.pad(x, widths, constant_values=value) if mode == "constant" else np.pad(x, widths, mode)
    )


HOST: Any = SimpleNamespace(
    **{name: getattr(np, name) for name in _SHARED if name != "broadcast_to"},
    arange=_host_range,
    asarray=np.asarray,
    astype=lambda x, dtype: x.astype(dtype, copy=False),
    broadcast_to=lambda x, shape: np.broadcast_to(x, _bounded(shape)),
    copy=np.array,
    cumulative_sum=np.cumulative_sum,
    full=lambda shape, value, dtype: np.full(_bounded(shape), value, dtype),
    pad=_host_pad,
)


def device_namespace(device: hal.Device) -> Any:
    """Return the same names for the tensors of a device."""
    return SimpleNamespace(
        **{name: getattr(hal, name) for name in _SHARED},
        arange=device.arange,
        asarray=lambda x: x.to(device) if isinstance(x, hal.Tensor) else device.tensor(x),
        astype=lambda x, dtype: x if x.dtype == dtype else hal.astype(x, dtype),
        copy=hal.copy,
        cumulative_sum=hal.cumulative_sum,
        device=device,
        full=device.full,
        pad=hal.pad,
    )


def as_array(x: Any) -> Any:
    """Return a tensor's values, which waits for them, and anything else as it is."""
    return x.numpy() if isinstance(x, hal.Tensor) else x


def is_float(x: Any) -> bool:
    """Say whether an array or tensor has a floating-point type."""
    return x.dtype.kind not in "iub"


def widened(xp: Any, x: Any) -> Any:
    """Return half precision as float32, and anything else as it is."""
    return xp.astype(x, "float32") if x is not None and x.dtype in HALVES else x


def rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make an operator of several steps work on half precision in float32."""

    @functools.wraps(function)
    def wrapper(xp: Any, node: Any, x: Any, *others: Any) -> Any:
        if x.dtype not in HALVES:
            return function(xp, node, x, *others)
        y = function(xp, node, *(widened(xp, operand) for operand in (x, *others)))
        if type(y) is tuple:
            return tuple(xp.astype(part, x.dtype) for part in y)
        return xp.astype(y, x.dtype)

    return wrapper


def axis_of(axis: int, ndim: int) -> int:
    """Return an axis counted from the front."""
    if not -ndim <= axis < ndim:
        raise hal.ArgumentError(f"the axis is {axis}, but there are {ndim} axes.")
    return axis % ndim


def along(x: Any, axis: int, index: Any) -> Any:
    """Return a view that is indexed on one axis."""
    return x[(slice(None),) * axis_of(axis, x.ndim) + (index,)]


def listed(given: Any, attribute: Any) -> Any:
    """Return numbers that are an input in newer opsets, and an attribute in older ones."""
    return attribute if given is None else given.ravel().tolist()
