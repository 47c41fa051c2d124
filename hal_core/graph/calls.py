"""From a node to the calls that compute it, and from a call to its plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hal_core.contract import Activation, Buffer, Operation, Options
from hal_core.contract._arrays import is_float
from hal_core.contract.operations.elementwise import ACTIVATE, ADD, COPY as COPY, MULTIPLY
from hal_core.contract.operations.map import map_operation
from hal_core.graph.nodes import Node, Number, Use
from hal_core.graph.strides import Window
from hal_core.ops.operands import number_layout
from hal_core.planning import choice
from hal_core.planning.dispatch import state_call
from hal_core.planning.plans import PlanCache, Prepared
from hal_core.runtime.engine.ordering import AccessRecord
from hal_core.runtime.tensors.layout import Layout
from hal_core.runtime.tensors.view import View

ACTIVATIONS = frozenset(map(str, Activation))

_BINARY = {"add": ADD, "multiply": MULTIPLY}
_plans = PlanCache(4096)


class Call(NamedTuple):
    """An operation that writes a node, or the window of it that is given."""

    operation: Operation
    inputs: Sequence[Any]
    parameters: dict[str, Any]
    options: Options
    window: Window | None = None


def copy_call(source: Use, options: Options, window: Window | None = None) -> Call:
    """Return the call of a copy that the function did not ask for."""
    options = options if options.entry is None else replace(options, entry=None)
    return Call(COPY, (source, None), {}, options, window)


def calls_of(node: Node) -> list[Call]:
    """Return what computes a node."""
    inputs, options, function = node.inputs, node.options or Options(), node.function
    if node.operation is not None:
        return [Call(node.operation, inputs, node.parameters, options)]
    if node.kind == "join":
        parts = zip(inputs, node.parameters["windows"], strict=True)
        return [copy_call(use, options, window) for use, window in parts if use is not None]
    if function == "copy":
        return [copy_call(inputs[0], options)]
    # Every backend has these, also one that has no maps.
    tensors = node.uses
    if is_float(node.dtype) and all(use.dtype == node.dtype for use in tensors):
        if function in ACTIVATIONS:
            return [Call(ACTIVATE, (inputs[0], None), {"name": function}, options)]
        if function in _BINARY:
            numbers = [repr(float(x.value)) for x in inputs if type(x) is Number]
            scalar = {"scalar": numbers[0]} if numbers else {}
            return [Call(_BINARY[function], (*tensors, None)[:2], scalar, options)]
    if len(node.origins) > 1 and options.host_fallback:
        options = replace(options, host_fallback=False)  # Its parts may run on the device.
    return [Call(map_operation(len(inputs)), inputs, {"function": node.formula}, options)]


def plan(
    call: Call,
    inputs: Sequence[Layout | None],
    outs: Sequence[Layout],
    *,
    packs_once: bool = False,
    once: bool = False,
) -> Prepared:
    """Return the plan of a call whose operands lie so."""
    operation = call.operation
    settings = operation.describe, call.options, packs_once, once, *call.parameters.items()
    key = *settings, *inputs, *outs
    prepared = _plans.get(key)
    if prepared is None:
        form, outputs = state_call(operation, inputs, call.parameters, outs, packs_once)
        prepared = choice.prepare(
            operation.name, form, outputs, call.options, once=once, shown=False
        )
        _plans.put(key, prepared)
    return prepared


def number_view(number: Number) -> View:
    """Return a number as entries take it."""
    return View(number_layout(number.dtype), Buffer(handle=number.value), AccessRecord())
