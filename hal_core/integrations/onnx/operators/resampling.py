"""Resizing, and sampling at given points."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import hal_core as hal
from hal_core.integrations._sampling import grid_sample, tap_weight
from hal_core.integrations.onnx.graph import Array, Node, Operator, Place
from hal_core.integrations.onnx.namespaces import HOST, is_float, listed, rounded_once, widened

_ROUNDING: dict[str, Any] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
}


class _Axis(NamedTuple):
    """How one axis changes. `start` and `end` bound the region, as fractions of it."""

    old: int
    new: int
    scale: float
    start: float = 0
    end: float = 1


def _resize(
    xp: Any, node: Node, x: Any, region: Any = None, scales: Any = None, sizes: Any = None
) -> Any:
    if node.opset < 11:
        region, scales = None, region
    axes = _axes(node, x.shape, listed(region, None), listed(scales, node["scales"]), sizes)
    if (whole := _whole(node, x, axes)) is not None:
        return whole
    mode, dtype = _mode(node), x.dtype
    if mode != "nearest":
        x = widened(xp, x) if is_float(x) else xp.astype(x, "float32")
    for place, axis in enumerate(axes):
        if axis == _Axis(axis.old, axis.old, 1):
            continue
        # ONNX Runtime finds the nearest in float32, and that decides the ties.
        points = _points(node, axis, np.float32 if mode == "nearest" else np.float64)
        lined_up = (-1, *[1] * (x.ndim - 1 - place))
        if mode == "nearest":
            x = hal.take(x, xp.asarray(_nearest(node, axis, points)), place)
        else:
            terms = (
                hal.take(x, xp.asarray(sources), place)
                * xp.asarray(weights.astype(x.dtype).reshape(lined_up))
                for sources, weights in zip(*_filter(node, axis, points), strict=True)
            )
            x = functools.reduce(hal.add, terms)
        if _coordinates(node) == "tf_crop_and_resize":
            inside = ((points >= 0) & (points <= axis.old - 1)).reshape(lined_up)
            x = hal.where(xp.asarray(inside), x, x.dtype.type(node["extrapolation_value"]))
    return xp.astype(x, dtype)


def _mode(node: Node) -> Any:
    return "linear" if node["mode"] == "bilinear" else node["mode"]


def _coordinates(node: Node) -> Any:
    return node["coordinate_transformation_mode"] or "asymmetric"


def _axes(node: Node, shape: Any, region: Any, scales: Any, sizes: Any) -> list[_Axis]:
    places = node["axes"] or range(len(shape))
    old, new = [shape[place] for place in places], listed(sizes, None)
    if new:
        scales = [after / before for after, before in zip(new, old, strict=True)]
        if pick := {"not_larger": min, "not_smaller": max}.get(node["keep_aspect_ratio_policy"]):
            scales = [pick(scales)] * len(old)
            new = [int(scales[0] * size + 0.5) for size in old]
    elif scales and min(scales) > 0:
        new = [int(np.float32(scale) * size) for scale, size in zip(scales, old, strict=True)]
    else:
        raise hal.ArgumentError(f"it needs sizes or positive scales, but the scales are {scales}.")
    axes = [_Axis(size, size, 1) for size in shape]
    for n, place in enumerate(places):
        bounds = region[n :: len(old)] if _coordinates(node) == "tf_crop_and_resize" else ()
        axes[place] = _Axis(old[n], new[n], scales[n], *bounds)
    return axes


def _whole(node: Node, x: Any, axes: list[_Axis]) -> Any:
    """Return the result by `hal.resize`, if that means the same."""
    mode, kind, spatial = _mode(node), _coordinates(node), axes[2:]
    sizes = [axis.new for axis in spatial]
    if not 1 <= len(spatial) <= 3 or not all(sizes) or any(a.scale != 1 for a in axes[:2]):
        return None
    if mode == "nearest":
        repeats = kind != "tf_crop_and_resize" and all(
            np.array_equal(
                _nearest(node, axis, _points(node, axis, np.float32)),
                np.arange(axis.old).repeat(axis.new // axis.old),
            )
            for axis in spatial
        )
        return hal.resize(x, sizes) if repeats else None
    if not is_float(x) or node["antialias"] or node["exclude_outside"]:
        return None
    if mode == "cubic" and node["cubic_coeff_a"] != -0.75:
        return None
    if kind == "align_corners":
        return hal.resize(x, sizes, mode=mode, align_corners=True)
    if kind == "half_pixel" or (kind == "pytorch_half_pixel" and 1 not in sizes):
        if all(axis.new / axis.old == axis.scale for axis in spatial):
            return hal.resize(x, sizes, mode=mode)
        if all(axis.new == int(axis.old * axis.scale) for axis in spatial):
            return hal.resize(x, scale=[axis.scale for axis in spatial], mode=mode)
    return None


def _points(node: Node, axis: _Axis, real: Any) -> Any:
    """Return where each new element lies on the old axis."""
    old, new, scale, start, end = axis
    kind, places, scale = _coordinates(node), np.arange(new, dtype=real), real(scale)
    if kind == "asymmetric":
        return places / scale
    if kind == "tf_half_pixel_for_nn":
        return (places + 0.5) / scale
    if kind == "align_corners":
        return places * (old - 1) / max(new - 1, 1)
    if kind == "tf_crop_and_resize":
        return (start + (places / (new - 1) if new > 1 else places + 0.5) * (end - start)) * (
            old - 1
        )
    if kind == "pytorch_half_pixel" and new == 1:
        return places
    shifts = {"half_pixel": 0, "pytorch_half_pixel": 0, "half_pixel_symmetric": old - new / scale}
    return (places + 0.5) / scale - 0.5 + shifts[kind] / 2


def _nearest(node: Node, axis: _Axis, points: Array) -> Any:
    rounding = _ROUNDING[node["nearest_mode"] or ("ceil" if axis.scale < 1 else "floor")]
    return rounding(points).clip(0, axis.old - 1).astype(np.int64)


def _filter(node: Node, axis: _Axis, points: Array) -> tuple[Any, Any]:
    """Return, for each tap, the element that each point takes and its weight."""
    squeeze = min(axis.scale, 1) if node["antialias"] else 1
    reach = math.ceil({"linear": 1, "cubic": 2}[_mode(node)] / squeeze)
    sources = np.floor(points) + np.arange(1 - reach, reach + 1)[:, None]
    weights = tap_weight(HOST, _mode(node), abs(sources - points) * squeeze, node["cubic_coeff_a"])
    inside = sources.clip(0, axis.old - 1)
    if node["exclude_outside"]:
        weights = np.where(inside == sources, weights, 0)
    return inside.astype(np.int64), weights / weights.sum(0)


@rounded_once
def _grid_sample(xp: Any, node: Node, x: Any, grid: Any) -> Any:
    settings = node["mode"].removeprefix("bi"), node["padding_mode"], node["align_corners"]
    return xp.astype(grid_sample(x, grid, *settings), x.dtype)


TABLE = {
    "GridSample": Operator(_grid_sample, Place.DEVICE),
    "Resize": Operator(_resize, Place.DEVICE, host=[1, 2, 3]),
    "Upsample": Operator(_resize, Place.DEVICE, host=[1]),
}
