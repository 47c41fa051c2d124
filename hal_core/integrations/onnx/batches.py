"""Running a batch other than the one that a model declares, without mixing its samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import hal_core as hal
from hal_core.integrations.onnx.graph import Array, Graph, Node, ValueInfo, words
from hal_core.integrations.onnx.namespaces import as_array, listed
from hal_core.integrations.onnx.operators import elementwise
from hal_core.integrations.onnx.schedule import schedule

_BY_SAMPLE = words(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool GroupNormalization InstanceNormalization LRN MaxPool SpaceToDepth"
)
_ALONG_AN_AXIS = words("Concat LayerNormalization LogSoftmax RMSNormalization Softmax Split")


class _Rows(NamedTuple):
    """Data whose first axis goes through the samples in order."""

    rank: int
    is_exact: bool = True
    """Each sample is known to have just one place on that axis."""


def other_batch(feeds: Mapping[ValueInfo, Any]) -> dict[ValueInfo, tuple[int, int]]:
    """Return the inputs whose first size is not the declared one, with that and the real one."""
    return {
        info: (info.shape[0], x.shape[0])
        for info, x in feeds.items()
        if info.shape and isinstance(info.shape[0], int) and info.shape[0] != x.shape[0]
    }


def for_any_batch(graph: Graph, inputs: Sequence[ValueInfo]) -> Graph | Node:
    """Return a graph that takes a whole batch of any size, or a node that might mix its samples."""
    shapes: list[Any] = [info.shape for info in inputs]
    rows = {value: _Rows(len(shape)) for value, shape in zip(graph.inputs, shapes, strict=True)}
    constants, nodes = schedule(graph, {}).constants, []
    for node in graph.nodes:
        if not rows.keys().isdisjoint(node.needs()):
            if not (result := _follow(node, rows, constants, shapes[0][0])):
                return node
            rows |= dict.fromkeys(filter(None, node.outputs), result)
            if node.kind == "Reshape" and result.is_exact:
                node = replace(node, attributes=node.attributes | {"keeps_batch": True})
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _follow(
    node: Node, rows: dict[Any, _Rows], constants: dict[Any, Array], batch: int
) -> _Rows | None:
    """Return what a node makes of such data, or None where that is not sure."""
    kind, data = node.kind, [rows[value] for value in node.inputs if value in rows]
    others = [value for value in node.inputs if value and value not in rows]
    if node.guard or len(set(data)) != 1 or (any(node.outputs[1:]) and kind != "Split"):
        return None
    x, is_first = data[0], len(data) == 1 and node.inputs[0] in rows
    if kind in _BY_SAMPLE:
        return x if is_first else None
    if not x.rank or not all(value in constants for value in others):
        return None
    arrays = [constants[value] for value in others]
    are_shared = all(a.ndim < x.rank or (a.ndim == x.rank and len(a) == 1) for a in arrays)
    if kind in elementwise.TABLE:
        return x if are_shared else None
    if kind == "Concat":
        return x if not arrays and (node["axis"] or 0) % x.rank else None
    if not is_first:
        return None
    if kind in _ALONG_AN_AXIS:
        return x if node["axis"] % x.rank and are_shared else None
    if kind in ("Gemm", "MatMul"):
        is_layer = not node["transA"] and x.rank > 1 and arrays[0].ndim == 2
        return x if is_layer and all(a.ndim < 2 or len(a) == 1 for a in arrays[1:]) else None
    if kind == "Transpose":
        return x if (node["perm"] or [1])[0] == 0 else None
    if kind == "Flatten":
        return x._replace(rank=2) if node["axis"] in (1, 1 - x.rank or 1) else None
    if kind not in ("Reshape", "Squeeze", "Unsqueeze") and not kind.startswith("Reduce"):
        return None
    if not (numbers := listed(constants.get(node.input(1)), node["axes"])):
        return None
    if kind == "Reshape":
        is_exact = x.is_exact and numbers[0] in (0, batch)
        return _Rows(len(numbers), is_exact) if is_exact or numbers[0] == -1 else None
    rank = x.rank + len(numbers) * (1 if kind == "Unsqueeze" else 0 if node["keepdims"] else -1)
    return x._replace(rank=rank) if all(n % max(rank, x.rank) for n in numbers) else None


def sample_by_sample(
    feeds: Mapping[ValueInfo, Any], run: Callable[[list[Any]], list[Any]], mixer: Node | None
) -> list[Any]:
    """Run a model that is declared for one sample on each, and join the results."""
    other = other_batch(feeds)
    first, (_, count) = next(iter(other.items()))
    culprit = f"its {mixer.kind} node {mixer.name!r}" if mixer else "it"
    refusal = (
        f"run: the input {first.name!r} has shape {feeds[first].shape}, but the model takes "
        f"{first.shape}, and {culprit} might mix the samples of another batch. Pass that shape, or "
        "export the model with an open batch size."
    )
    if not count or set(other.values()) != {(1, count)}:
        raise hal.ArgumentError(refusal)
    results = []
    for n in range(count):
        results.append(run([x[n : n + 1] if info in other else x for info, x in feeds.items()]))
        if any(y.shape != (1, *z.shape[1:]) for y, z in zip(results[-1], results[0], strict=True)):
            raise hal.ArgumentError(refusal)
    return [np.concatenate([*map(as_array, samples)]) for samples in zip(*results, strict=True)]
