"""Running a batch other than the one that a model declares, without mixing its samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Array, Graph, Node, Value, ValueInfo
from hal_core.integrations.onnx.namespaces import as_array, listed
from hal_core.integrations.onnx.operators import elementwise
from hal_core.integrations.onnx.schedule import schedule

_BY_SAMPLE = frozenset(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool "
    "GroupNormalization InstanceNormalization LRN MaxPool SpaceToDepth".split()
)
_ALONG_AN_AXIS = frozenset(
    "Concat LayerNormalization LogSoftmax RMSNormalization Softmax Split".split()
)


class _Rows(NamedTuple):
    """Data whose first axis goes through the samples in order."""

    rank: int
    is_exact: bool = True
    """Each sample is known to have just one place on that axis."""


def other_batch(feeds: Mapping[ValueInfo, Any]) -> dict[ValueInfo, int]:
    """Return the inputs whose first size is not the declared one, with the size that it is."""
    return {
        info: x.shape[0]
        for info, x in feeds.items()
        if info.shape and isinstance(info.shape[0], int) and info.shape[0] != x.shape[0]
    }


def for_any_batch(graph: Graph, inputs: list[ValueInfo]) -> Graph | None:
    """Return a graph that takes a whole batch of any size, if each node keeps samples apart."""
    shapes: list[Any] = [info.shape for info in inputs]
    if len(batches := {shape[0] for shape in shapes}) != 1:
        return None
    (batch,), constants = batches, schedule(graph, {}).constants
    rows = {value: _Rows(len(shape)) for value, shape in zip(graph.inputs, shapes, strict=True)}
    nodes = []
    for node in graph.nodes:
        if not rows.keys().isdisjoint(node.needs()):
            if node.guard or any(node.outputs[1:]) > (node.kind == "Split"):
                return None
            if not all(v in rows or v in constants or _is_weight(node, v) for v in node.needs()):
                return None
            if not (result := _follow(node, rows, constants, batch)):
                return None
            rows |= dict.fromkeys(filter(None, node.outputs), result)
            if node.kind == "Reshape" and result.is_exact:
                node = replace(node, attributes={**node.attributes, "keeps_batch": True})
        nodes.append(node)
    return Graph(graph.inputs, graph.outputs, nodes)


def _is_weight(node: Node, value: Value) -> bool:
    return node.kind in _BY_SAMPLE and value is not node.inputs[0]


def _follow(
    node: Node, rows: dict[Any, _Rows], constants: dict[Any, Array], batch: int
) -> _Rows | None:
    """Return what a node makes of such data, or None where that is not sure."""
    kind, data = node.kind, [rows[value] for value in node.inputs if value in rows]
    x, arrays = data[0], [constants[value] for value in node.inputs if value in constants]
    shared = all(a.ndim < x.rank or a.shape[0] == 1 == a.ndim - x.rank + 1 for a in arrays)
    if kind in elementwise.TABLE:
        return x if len(set(data)) == 1 and shared else None
    if kind == "Concat":
        return x if len(set(data)) == 1 and not arrays and (node["axis"] or 0) % x.rank else None
    if len(data) > 1 or node.inputs[0] not in rows:
        return None
    axes = (
        listed(constants.get(node.input(1)), node["axes"])
        if kind not in ("Gemm", "MatMul", *_BY_SAMPLE)
        else None
    )
    if kind in _BY_SAMPLE or (kind in _ALONG_AN_AXIS and node["axis"] % x.rank):
        return x
    if kind == "Transpose" and (node["perm"] or [1])[0] == 0:
        return x
    if kind in ("Gemm", "MatMul") and not node["transA"] and x.rank > 1 and arrays[0].ndim == 2:
        return x if all(a.ndim < 2 or a.shape[0] == 1 for a in arrays[1:]) else None
    if kind == "Flatten" and node["axis"] % x.rank == 1:
        return x._replace(rank=2)
    if kind == "Reshape" and axes and (axes[0] == -1 or (x.is_exact and axes[0] in (0, batch))):
        return _Rows(len(axes), axes[0] != -1)
    if kind.startswith("Reduce") and axes and all(axis % x.rank for axis in axes):
        return x._replace(rank=x.rank - len(axes) * (not node["keepdims"]))
    if kind == "Squeeze" and axes and all(axis % x.rank for axis in axes):
        return x._replace(rank=x.rank - len(axes))
    if kind == "Unsqueeze" and axes and all(axis % (x.rank + len(axes)) for axis in axes):
        return x._replace(rank=x.rank + len(axes))
    return None


def sample_by_sample(
    feeds: Mapping[ValueInfo, Any], run: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """Run a model that is declared for one sample on each, and join the results."""
    other = other_batch(feeds)
    first, count = next(iter(other.items()))
    refusal = (
        f"run: the input {first.name!r} has shape {feeds[first].shape}, but the model takes "
        f"{first.shape}, and might mix the samples of another batch. Pass that shape, or export "
        "the model with an open batch size."
    )
    if not count or any(
        size != count or (info.shape or ())[0] != 1 for info, size in other.items()
    ):
        raise hal.ArgumentError(refusal)
    results = []
    for n in range(count):
        results.append(run([x[n : n + 1] if info in other else x for info, x in feeds.items()]))
        if any(y.shape != (1, *z.shape[1:]) for y, z in zip(results[-1], results[0], strict=True)):
            raise hal.ArgumentError(refusal)
    return [np.concatenate([*map(as_array, samples)]) for samples in zip(*results, strict=True)]
