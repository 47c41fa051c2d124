"""Activations that arrive in pieces. They are known by their values, so any spelling will do."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from hal_core.contract._arrays import DType, is_float, is_half
from hal_core.contract._promotion import computed_in
from hal_core.contract.expression import expression_of, trace
from hal_core.contract.operations._epilogue import activate
from hal_core.graph.calls import ACTIVATIONS
from hal_core.graph.formulas import Formula
from hal_core.graph.graph import Graph, new_map
from hal_core.graph.nodes import Node, Number, Use

_ARITHMETIC = frozenset(["add", "subtract", "multiply", "divide", "negative", "square", None])
# With one of these among arithmetic, or two bounds, no other function hides between the probes.
_CURVES = frozenset(
    ["erf", "tanh", "sigmoid", "exp", "clip", "relu6", "maximum", "minimum", "relu"]
)
_PROBED = _ARITHMETIC | _CURVES | {"input", "cast"}
_BOUNDS = {"maximum", "minimum"}, {"relu", "minimum"}
_LONGEST = 12


def find_activations(graph: Graph) -> bool:
    """Look at each map that is, by way of other maps, a function of one tensor."""
    chains: dict[Node, list[Use]] = {}  # The views that each is a function of, nearest first.
    has_changed = False
    for node in graph.nodes:
        function = node.function
        if node.kind != "map" or not is_float(node.dtype):
            continue
        if function not in _ARITHMETIC and function not in _CURVES:
            continue
        first, *others = (
            [use, *(chains.get(use.node, ()) if use == use.node.whole else ())] for use in node.uses
        )
        roots = [use for use in first[:_LONGEST] if all(use in other for other in others)]
        chains[node] = roots = [use for use in roots if use.dtype == node.dtype]
        if function in ("multiply", "divide", "clip", "maximum", "minimum"):
            has_changed |= any(_recognise(node, root, chains) for root in reversed(roots))
    return has_changed


def _recognise(node: Node, root: Use, chains: dict[Node, list[Use]]) -> bool:
    members, stack = {node}, [node]
    while stack:
        for use in stack.pop().uses:
            if use != root and use.node not in members:
                members.add(use.node)
                stack.append(use.node)
    curves = [member.function for member in members if member.function in _CURVES]
    if len(members) > _LONGEST or not (
        len(curves) == 1 or (set(curves) in _BOUNDS and len(curves) == 2)
    ):
        return False
    order = sorted(members, key=lambda member: member.index)
    numbers: list[Number] = []
    steps = []
    for member in order:
        operands = []
        for x in member.inputs:
            numbers += [x] * (type(x) is Number)
            operands.append(
                len(numbers) if type(x) is Number else 0 if x == root else ~order.index(x.node)
            )
        assert member.formula is not None
        steps.append((member.formula.steps[0][0], tuple(operands)))
    name = _name_of(Formula(tuple(steps)), tuple(numbers), node.dtype)
    if name is not None:
        node.become(new_map(name, [root], node.layout))
        node.origins = ((name, node.origins[-1][1]),)
        chains[node] = [root] * (name == "relu")  # An upper bound may follow.
    return name is not None


@functools.lru_cache(maxsize=256)
def _name_of(formula: Formula, numbers: tuple[Number, ...], dtype: DType) -> str | None:
    expression = expression_of(
        trace(formula.__call__, [dtype, *(number.dtype for number in numbers)])
    )
    if any(node.function not in _PROBED for node in expression.nodes):
        return None
    probes, expected = _probes(computed_in(dtype))
    with np.errstate(all="ignore"):
        (values,) = expression.evaluate([probes, *(number.value for number in numbers)])
        errors = {
            name: np.max(abs(values - right) / np.maximum(abs(right), 1))
            for name, right in expected.items()
        }
    # A model in a half type has its constants rounded to that.
    limit = 2e-3 if is_half(dtype) else 2e-6 if dtype.itemsize == 4 else 1e-14
    fitting = {name: error for name, error in errors.items() if error <= limit}
    name = min(fitting, key=fitting.__getitem__, default=None)
    if name is None:
        return None
    # A bound or a term near 0, such as keeps a divisor from 0, is no rounding error.
    right = expected[name]
    is_exact = ((right == 0) & np.isin(probes, (0, probes[-1]))) | (name in ("relu", "relu6"))
    return name if np.array_equal(values[is_exact], right[is_exact]) else None


@functools.cache
def _probes(dtype: DType) -> tuple[Any, dict[str, Any]]:
    far = 10.0 ** np.arange(1, 37 if dtype.itemsize == 4 else 307)
    probes = np.concatenate([np.linspace(-8, 8, 257), far, -far]).astype(dtype)
    return probes, {name: activate(probes, name) for name in sorted(ACTIVATIONS)}
