"""Newer problems by way of older ones, for a backend of contract version 1, which has no maps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hal_core.contract._arrays import is_float
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.specs import NumberSpec


def _negative(steps: Steps, x: Place) -> Any:
    return steps.call("multiply", x, scalar=-1)


def _maximum(steps: Steps, a: Place, b: Place) -> Any:
    """Pool pairs. Unlike `relu(a - b) + b`, that is exact."""
    shape = a.spec.shape
    pairs = steps.temporary(replace(a.spec, shape=(1, 2, a.spec.size)).densified(range(3)))
    for place, x in enumerate((a, b)):
        steps.call("copy", x, out=pairs.along(1, place, 1).reshaped(*shape))
    return steps.call("max_pool", pairs, 2, layout="channels_last").reshaped(*shape)


def _minimum(steps: Steps, a: Place, b: Place) -> Any:
    return _negative(steps, _maximum(steps, _negative(steps, a), _negative(steps, b)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda steps, a, b: steps.call("add", a, b),
    "multiply": lambda steps, a, b: steps.call("multiply", a, b),
    "subtract": lambda steps, a, b: steps.call("add", a, _negative(steps, b)),
    "negative": _negative,
    "square": lambda steps, x: steps.call("multiply", x, x),
    "positive": lambda steps, x: x,
    "tanh": lambda steps, x: steps.call("activate", x, "tanh"),
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda steps, x, low, high: _minimum(steps, _maximum(steps, x, low), high),
}


def map_by_elementwise(problem: Any) -> Form | None:
    """Return the form of a MapProblem that has a step for each node."""
    nodes, shape = problem.expression.nodes, problem.results[0].shape
    if not all(n.function in (*_FUNCTIONS, "input", "cast") and "float" in n.dtype for n in nodes):
        return None

    def steps(steps: Steps, *places: Any) -> None:
        values: list[Any] = []
        for node in nodes:
            operands = [values[number] for number in node.operands] or [places[int(node.value)]]
            if node.function in _FUNCTIONS:
                values.append(_FUNCTIONS[node.function](steps, *operands))
            elif isinstance(operands[0].spec, NumberSpec):
                values.append(steps.store(operands[0]).view(shape, [0] * len(shape)))
            elif operands[0].spec.dtype.name == node.dtype and len(problem.results) == 1:
                values.append(operands[0])
            else:
                values.append(steps.call("copy", operands[0], node.dtype))
        outputs = places[len(problem.inputs) :]
        for number, y in zip(problem.expression.results, outputs, strict=True):
            steps.call("copy", values[number], out=y)

    return Form(None, steps=steps, name="elementwise")


def mean_by_pool(problem: Any) -> Form | None:
    """Return the form of a ReduceProblem that is a plain mean."""
    x, y = problem.inputs[0], problem.results[0]
    is_plain = len(problem.expression.nodes) == 1 and x.dtype == y.dtype and is_float(x.dtype)
    if problem.kind != "mean" or len(problem.inputs) > 1 or not is_plain:
        return None

    def steps(steps: Steps, x: Place, y: Place) -> None:
        length = x.spec.size // y.spec.size
        rows = steps.call("copy", x, order="C").reshaped(1, y.spec.size, length)
        steps.call("copy", steps.call("avg_pool", rows, length).reshaped(*y.spec.shape), out=y)

    return Form(None, steps=steps, name="pool")


def gelu_tanh_by_sigmoid(problem: Any) -> Form | None:
    """Return the form of an ElementwiseProblem of that activation."""

    def steps(steps: Steps, x: Place, _: None, y: Place) -> None:
        x = steps.call("copy", x, "float64" if x.spec.dtype.itemsize == 8 else "float32")
        slope = steps.call("multiply", steps.call("multiply", x, x), scalar=0.044715)
        cubic = steps.call("multiply", x, steps.call("add", slope, scalar=1))
        gate = steps.call("multiply", cubic, scalar=math.sqrt(8 / math.pi))
        steps.call(
            "copy", steps.call("multiply", x, steps.call("activate", gate, "sigmoid")), out=y
        )

    return Form(None, steps=steps, name="sigmoid") if problem.activation == "gelu_tanh" else None
