"""A survey of a model before anything is expanded: how large it gets, and what it uses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

import hal_core as hal

DEEPEST = 24
"""Subgraphs and calls of the model's functions, one inside another."""
MOST_NODES = 500_000
"""With every call expanded."""

FunctionKey = tuple[str, str, str]


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    """Return the model's own functions, by what `called` gives."""
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def called(node: onnx.NodeProto) -> FunctionKey:
    """Return what names a node's operator."""
    return node.domain, node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Give a node's branches or its body."""
    return (a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)


def check_limits(nodes: int, depth: int) -> None:
    """Refuse a model that has come this far."""
    if depth > DEEPEST:
        raise hal.UnsupportedError(
            f"The model nests subgraphs and functions more than {DEEPEST} deep, which is the "
            "limit, or a function calls itself. Flatten it."
        )
    if nodes > MOST_NODES:
        raise hal.UnsupportedError(
            f"The model has more than {MOST_NODES} nodes with its functions expanded, which is "
            "the limit. Split it."
        )


def survey(model: onnx.ModelProto) -> set[tuple[str, str]]:
    """Check the limits, reading each function once. Return each operator's domain and name."""
    functions, operators = local_functions(model), set()
    measured: dict[FunctionKey, tuple[int, int]] = {}

    def measure(nodes: Iterable[Any], depth: int) -> tuple[int, int]:
        check_limits(0, depth)
        count = height = 0
        for node in nodes:
            inner = [measure(graph.node, depth + 1) for graph in subgraphs(node)]
            if (key := called(node)) in functions:
                if key not in measured:
                    measured[key] = measure(functions[key].node, depth + 1)
                inner.append(measured[key])
            else:
                operators.add(key[:2])
            count += 1
            for size, levels in inner:
                count, height = count + size, max(height, levels + 1)
            check_limits(count, depth + height)
        return count, height

    measure(model.graph.node, 0)
    return operators
