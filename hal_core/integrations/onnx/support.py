"""Fitting a graph to a device at `prepare`, by asking its backend about tiny operands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import hal_core as hal
from hal_core.graph.dry_run import check_entries
from hal_core.integrations.onnx.graph import BAD_DATA, Array, Graph, Node, Place, Value
from hal_core.integrations.onnx.operators import basic, elementwise
from hal_core.integrations.onnx.schedule import Schedule, schedule

_MATRIX, _IMAGE = (2, 2), (1, 1, 2, 2)

_SAMPLES: dict[str, list[tuple[int, ...]]] = {
    **{kind: [_MATRIX] * 3 for kind in (*elementwise.TABLE, "Gemm", "MatMul", "Scatter")},
    **{kind: [_MATRIX] * 3 for kind in ("Gather", "GatherElements", "ScatterElements")},
    **{kind: [_MATRIX] for kind in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax")},
    **{f"Reduce{kind}": [_MATRIX] for kind in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    **{f"{kind}Normalization": [_MATRIX, (2,)] for kind in ("Layer", "RMS")},
    **{kind: [_IMAGE] * 2 for kind in ("Conv", "ConvInteger", "ConvTranspose")},
    **{f"{kind}Pool": [_IMAGE] for kind in ("Average", "GlobalAverage", "GlobalMax", "Max")},
    "Attention": [_IMAGE] * 3,
    "ScatterND": [_MATRIX, (2, 1), _MATRIX],
}
"""Shapes for an operator's first inputs. Other operators are not asked about."""

_GEOMETRY = dict.fromkeys(
    ["axes", "dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides"]
) | {"axis": -1, "group": 1}


def schedule_for(xp: Any, graph: Graph, known: Mapping[Value, Array]) -> Schedule:
    """Plan a graph for a device, or raise UnsupportedError for a node that it cannot do."""
    plan = schedule(graph, known)
    refused = dict(_refusals(xp, plan, graph))
    if any(node.kind in basic.TABLE for node in refused):
        nodes = [
            replace(n, operator=basic.TABLE[n.kind])
            if n in refused and n.kind in basic.TABLE
            else n
            for n in graph.nodes
        ]
        plan = schedule(replace(graph, nodes=nodes), known)
        refused = dict(_refusals(xp, plan, graph))
    for node, error in refused.items():
        raise node.failure(error)
    return plan


def _refusals(xp: Any, plan: Schedule, graph: Graph) -> Iterator[tuple[Node, Exception]]:
    """Ask about the nodes that work on data. Work on constants can always fall to the host."""
    data = {value for value in graph.inputs if value not in plan.constants}
    answers: dict[Any, Exception | None] = {}
    for stage in plan.stages:
        for node in [stage] if isinstance(stage, Node) else stage:
            skipped = (*node.operator.host, *node.operator.unread)
            if data.isdisjoint(v for n, v in enumerate(node.inputs) if n not in skipped):
                continue
            data.update(filter(None, node.outputs))
            if (
                node.kind not in _SAMPLES
                or node in plan.on_host
                or node.operator.place is Place.HOST
            ):
                continue
            numbers = [_number(plan, value) for value in node.inputs]
            types = (value and value.dtype for value in (*node.inputs, *node.outputs))
            key = node.kind, *types, *(number is None for number in numbers)
            if key not in answers:
                answers[key] = _ask(xp, node, numbers)
            if error := answers[key]:
                yield node, error


def _number(plan: Schedule, value: Any) -> Any:
    array = plan.constants.get(value)
    return array if array is not None and array.size == 1 else None


def _ask(xp: Any, node: Node, numbers: list[Any]) -> Exception | None:
    sample, operator = replace(node, attributes=node.attributes | _GEOMETRY), node.operator
    shapes, tensors = _SAMPLES[node.kind], {}
    inputs = numbers[: len(shapes)]
    for place, (value, shape) in enumerate(zip(node.inputs, shapes, strict=False)):
        if value and place in operator.host:
            inputs[place] = np.zeros(shape, value.dtype)
        elif value and numbers[place] is None:
            tensors[place] = xp.device.empty(shape, value.dtype)

    def function(*traced: Any) -> Any:
        kept = (*operator.host, *operator.as_is)
        given = {n: x if x is None or n in kept else xp.asarray(x) for n, x in enumerate(inputs)}
        return operator.function(
            xp, sample, *(given | dict(zip(tensors, traced, strict=True))).values()
        )

    try:
        check_entries(function, [*tensors.values()])
    except hal.UnsupportedError as error:
        return error
    except BAD_DATA:  # The sample does not suit this node, so its first run will tell.
        pass
    return None
