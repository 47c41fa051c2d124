"""Asking whether a device could run a function, without building a kernel for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hal_core.graph.calls import calls_of, number_view
from hal_core.graph.compiling import compile_call
from hal_core.graph.constants import Constants
from hal_core.graph.graph import Graph
from hal_core.graph.nodes import Use
from hal_core.planning.choice import check_offered
from hal_core.planning.dispatch import state_call
from hal_core.runtime.tensors.layout import Layout, layout_of
from hal_core.runtime.tensors.tensor import Tensor, view_of


def check_entries(function: Callable[..., Any], tensors: Sequence[Tensor]) -> None:
    """Raise UnsupportedError if no entry is on offer for some step of `function(*tensors)`."""
    compile_call(function, (tensors, {}), [*map(view_of, tensors)], Constants(), _check)


def _check(graph: Graph, *unused: Any) -> None:
    for node in graph.nodes:
        if node.kind not in ("argument", "other", "join"):
            (call,) = calls_of(node)
            inputs = [None if x is None else _layout(x) for x in call.inputs]
            outs = [node.layout] if node.kind == "map" else []
            form, outputs = state_call(call.operation, inputs, call.parameters, outs)
            check_offered(call.operation.name, form, outputs, call.options)


def _layout(operand: Any) -> Layout:
    if type(operand) is not Use:
        return number_view(operand).layout
    device, dtype = operand.node.layout.device, operand.dtype
    return layout_of(device, operand.shape, operand.strides, dtype, dtype.itemsize)
