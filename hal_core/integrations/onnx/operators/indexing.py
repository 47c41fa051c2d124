"""Gathers and scatters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Node, Operator, Place
from hal_core.integrations.onnx.namespaces import HOST, along, axis_of, is_float

_COMBINE = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def _gather(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    if xp is HOST:
        return x.take(indices, node["axis"])
    if not isinstance(indices, hal.Tensor) and indices.size:
        axis, first = axis_of(node["axis"], x.ndim), int(indices.flat[0])
        if not indices.ndim:
            return along(x, axis, first)
        run = range(first, first + indices.size)  # Such as positions, for which a view will do.
        if 0 <= first < run.stop <= x.shape[axis] and indices.ravel().tolist() == [*run]:
            rows = along(x, axis, slice(first, run.stop))
            return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return xp.take(x, xp.asarray(indices), node["axis"])


def _gather_elements(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    axis = axis_of(node["axis"], x.ndim)
    covered = (slice(None if n == axis else size) for n, size in enumerate(indices.shape))
    return xp.take_along_axis(x[tuple(covered)], indices, axis)


def _positions(xp: Any, shape: Any, axis: int) -> Any:
    """Return each element's place along an axis, in a form that broadcasts to the shape."""
    return xp.arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - 1 - axis))


def _coordinates(xp: Any, indices: Any, batch_axes: int = 0) -> tuple[Any, ...]:
    batch = (_positions(xp, indices.shape[:-1], axis) for axis in range(batch_axes))
    return (*batch, *(indices[..., axis] for axis in range(indices.shape[-1])))


def _gather_nd(xp: Any, node: Node, x: Any, indices: Any) -> Any:
    if not (coordinates := _coordinates(xp, indices, node["batch_dims"] or 0)):
        return xp.broadcast_to(x, (*indices.shape[:-1], *x.shape))
    return x[coordinates]


def _reduction(node: Node) -> Any:
    return None if node["reduction"] == "none" else node["reduction"]


def _scatter_on_host(node: Node, x: Any, index: Any, updates: Any) -> Any:
    if node["reduction"] == "mean":
        total, count = x.astype("float64" if is_float(x) else object), np.ones(x.shape, np.int64)
        np.add.at(total, index, updates.astype(total.dtype))
        np.add.at(count, index, 1)
        return (total / count if is_float(x) else total // count).astype(x.dtype)
    y = np.array(x)
    if _reduction(node):
        _COMBINE[node["reduction"]].at(y, index, updates)
    else:
        y[index] = updates
    return y


def _scatter_elements(xp: Any, node: Node, x: Any, indices: Any, updates: Any) -> Any:
    if xp is not HOST:
        return hal.scatter(x, indices, updates, axis=node["axis"], reduce=_reduction(node))
    index = list(np.indices(indices.shape, sparse=True))
    index[node["axis"]] = indices
    return _scatter_on_host(node, x, tuple(index), updates)


def _scatter_nd(xp: Any, node: Node, x: Any, indices: Any, updates: Any) -> Any:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    rows, rest = math.prod(x.shape[:depth]), x.shape[depth:]
    # Looking the rows up checks each coordinate against its own axis.
    numbers = xp.arange(rows).reshape(x.shape[:depth])
    chosen = numbers[_coordinates(xp, indices)] if depth else xp.full([count], 0, "int64")
    flat, updates = x.reshape(rows, *rest), updates.reshape(count, *rest)
    if xp is HOST:
        return _scatter_on_host(node, flat, chosen.reshape(count), updates).reshape(x.shape)
    spread = xp.broadcast_to(chosen.reshape(count, *[1] * len(rest)), updates.shape)
    return hal.scatter(flat, spread, updates, reduce=_reduction(node)).reshape(x.shape)


def _scatter(function: Any) -> Operator:
    return Operator(
        function,
        obstacle=lambda node: node["reduction"] in ("mean", "mul"),
        otherwise=Operator(function, Place.HOST),
    )


def _write_cache(xp: Any, node: Node, cache: Any, update: Any, starts: Any = None) -> Any:
    axis = axis_of(node["axis"], cache.ndim)
    places = _positions(xp, update.shape, axis)
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.ndim - 1))
    if node["mode"] == "circular":
        places = places % cache.shape[axis]
    return hal.scatter(cache, xp.broadcast_to(places, update.shape), update, axis=axis)


def _one_hot(xp: Any, node: Node, indices: Any, depth: Any, values: Any) -> Any:
    axis, count = axis_of(node["axis"], indices.ndim + 1), int(depth.item())
    indices = xp.astype(indices, "int64")[(slice(None),) * axis + (None,)]
    places = _positions(xp, (count, *indices.shape[axis + 1 :]), 0)
    return xp.where((indices == places) | (indices == places - count), values[1], values[0])


def _reverse_sequence(xp: Any, node: Node, x: Any, lengths: Any) -> Any:
    time = _positions(xp, x.shape, node["time_axis"])
    lengths = lengths.reshape(-1, *[1] * (x.ndim - 1 - node["batch_axis"]))
    sources = xp.where(time < lengths, lengths - 1 - time, time)
    return xp.take_along_axis(x, sources, node["time_axis"])


TABLE = {
    "Gather": Operator(_gather, as_is=[1]),
    "GatherElements": Operator(_gather_elements),
    "GatherND": Operator(_gather_nd),
    "OneHot": Operator(_one_hot, host=[1], grows=True),
    "ReverseSequence": Operator(_reverse_sequence),
    "Scatter": _scatter(_scatter_elements),
    "ScatterElements": _scatter(_scatter_elements),
    "ScatterND": _scatter(_scatter_nd),
    "TensorScatter": Operator(_write_cache, Place.DEVICE),
}
