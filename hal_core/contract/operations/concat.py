"""Joining tensors along an axis."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, np
from hal_core.contract._promotion import promote
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Place, Steps
from hal_core.contract.operations._variadic import VariadicProblem, input_names
from hal_core.contract.operations.gather import without_axis
from hal_core.contract.operations.reduce import SAMPLE_TYPES
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class ConcatProblem(VariadicProblem):
    """The inputs, one after another along `axis`, converted to the one result's type.

    They may have any types and strides. An empty one is None.
    """

    axis: int

    def reference(self, *inputs: Any) -> Array:
        return np.concatenate([x.astype(self.y0.dtype) for x in inputs if x is not None], self.axis)

    def decompose(self, steps: Steps, *places: Place) -> None:
        start = 0
        for x in filter(None, places[:-1]):
            size = x.spec.shape[self.axis]
            steps.call("copy", x, out=places[-1].along(self.axis, start, size))
            start += size


def _describe(call: Call, axis: Any = 0, **named: TensorSpec) -> ConcatProblem:
    first, *rest = inputs = list(named.values())
    axis = call.axis(axis, first.shape)
    for x in rest:
        if x.ndim != first.ndim or without_axis(x, axis).shape != without_axis(first, axis).shape:
            raise call.error(
                f"the shapes {first.shape} and {x.shape} may differ on axis {axis} only."
            )
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in inputs), *first.shape[axis + 1 :])
    order = max(inputs, key=lambda x: x.size).order
    y = call.output(shape, promote(x.dtype for x in inputs), order)
    present: Any = tuple(x if x.size else None for x in inputs)
    return ConcatProblem(inputs=present, results=(y,), axis=axis)


@functools.lru_cache(maxsize=256)
def concat_operation(count: int) -> Operation:
    """Return the operation that joins this many tensors."""
    return Operation(
        name="concat",
        describe=_describe,
        inputs=input_names(count),
        samples=lambda draw: [{"x0": draw(3, 5, 7), "x1": draw(3, 2, 7), "axis": 1}],
        types=SAMPLE_TYPES,
    )


CONCAT = concat_operation(2)
