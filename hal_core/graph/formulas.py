"""What a map computes, in a form that is quick to fuse and to compare."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from hal_core.contract._arrays import DType
from hal_core.contract.expression import Expression, Value, apply, expression_of, trace


class Formula(NamedTuple):
    """Expressions in turn, each of the inputs and the earlier results. The last is the result.

    It is a function of `Value`s, as maps and reductions take.
    """

    steps: tuple[tuple[Expression, tuple[int, ...]], ...]
    """Each with its operands: an input's number, or `~n` for the result of step n."""

    def __call__(self, *inputs: Value) -> Value:
        nodes, results = inputs[0].nodes, list[Value]()
        for expression, operands in self.steps:
            values: list[Value] = []
            for node in expression.nodes:
                if node.function == "input":
                    number = operands[int(node.value)]
                    values.append(inputs[number] if number >= 0 else results[~number])
                else:
                    places = tuple(values[number].place for number in node.operands)
                    values.append(Value(nodes, node._replace(operands=places)))
            results.append(values[expression.results[0]])
        return results[-1]


def single(expression: Expression, inputs: int) -> Formula:
    """Return the formula of one expression."""
    return Formula(((expression, tuple(range(inputs))),))


@functools.lru_cache(maxsize=1024)
def formula_of(
    function: str | Callable[..., Any], types: tuple[DType, ...], result: DType
) -> Formula:
    """Return the formula of a scalar function's name, of "copy", or of a function of values."""
    if isinstance(function, str):
        function = (lambda x: x) if function == "copy" else functools.partial(apply, function)
    (value,) = trace(function, types)
    return single(expression_of([value.astype(result)]), len(types))
