"""The variance."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, is_float, wide
from hal_core.contract._promotion import computed_in
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations.reduce import axes_of, filled_with, reduced_output
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class VarianceProblem(Problem):
    """The sum over `axes` of squared distances from the mean, over `divisor`.

    y has x's axes, with size 1 on those. x may have any type and strides. Buffers: (x, y).
    """

    x: TensorSpec
    y: TensorSpec
    axes: tuple[int, ...]
    divisor: float

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "y": Role.OUTPUT}

    def reference(self, *inputs: Any) -> Array:
        x = wide(inputs[0])
        distance = x - x.mean(self.axes, keepdims=True)
        return (distance * distance).sum(self.axes, keepdims=True) / self.divisor

    def decompose(self, steps: Steps, x: Place, y: Place) -> None:
        dtype = computed_in(self.y.dtype)
        mean = steps.reduce("mean", lambda x: x.astype(dtype), x, axis=self.axes)
        share = dtype.type(1 / self.divisor)
        steps.reduce(
            "sum",
            lambda x, m, share: (x - m).square() * share,
            x,
            mean,
            share,
            axis=self.axes,
            out=y,
        )


def _describe(
    call: Call, x: TensorSpec, *, axis: Any = None, correction: Any = 0, keepdims: Any = False
) -> Form | Problem:
    axes = axes_of(call, axis, x.shape)
    dtype = x.dtype if is_float(x.dtype) else as_dtype("float32")
    y, count = (
        reduced_output(call, x.shape, axes, keepdims, dtype),
        math.prod(x.shape[a] for a in axes),
    )
    divisor = count - call.real(correction, "correction")
    if divisor <= 0 or not count:
        return filled_with(math.nan)
    return VarianceProblem(x=x, y=y, axes=tuple(axes), divisor=divisor)


VAR = Operation(
    name="var",
    describe=_describe,
    inputs=("x",),
    samples=lambda draw: [{"x": draw(5, 37), "axis": 1}, {"x": draw(9, 4), "correction": 1}],
)
