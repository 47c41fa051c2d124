"""Running sums along an axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, is_float, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.expression import Expression, expression_of, trace
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations._variadic import VariadicProblem
from hal_core.contract.operations.reduce import SAMPLE_TYPES, joined, merged_on, sum_type
from hal_core.contract.problem import Problem
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class ScanProblem(VariadicProblem):
    """The running sum of `expression(inputs)` along the last axis, each element's own included.

    The one result and the inputs, but for NumberSpecs, have one shape of at least two axes. It
    accumulates in the expression's type, which is never bool.
    """

    expression: Expression

    def reference(self, *inputs: Any) -> Array:
        values = np.broadcast_to(self.expression.evaluate(inputs)[0], self.y0.shape)
        return np.cumsum(wide(values) if is_float(values.dtype) else values, axis=-1)

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return self._first_axes(self.y0.ndim - 1)


def _describe(
    call: Call, x: TensorSpec, *, axis: Any = None, dtype: Any = None, include_initial: Any = False
) -> Form | Problem:
    if axis is None and x.ndim != 1:
        raise call.error(f"x has shape {x.shape}, so the axis must be given.")
    along = call.axis(0 if axis is None else axis, x.shape)
    initial = call.flag(include_initial, "include_initial")
    dtype = sum_type(x.dtype) if dtype is None else as_dtype(dtype)
    if dtype.kind == "b":
        raise call.error("the type is bool, but must be a numeric one.")
    shape = tuple(size + (initial and number == along) for number, size in enumerate(x.shape))
    y = call.output(shape, dtype, x.order)

    def after_a_zero(steps: Steps, source: Place, sums: Place) -> None:
        steps.map(lambda zero: zero, 0, out=sums.along(along, 0, 1))
        rest = sums.along(along, 1, x.shape[along])
        steps.call("cumulative_sum", source, axis=along, dtype=dtype, out=rest)

    if initial:
        return Form(None, steps=after_a_zero, name="initial")
    outer = merged_on([x, y], [number for number in range(x.ndim) if number != along])
    x, y = map(joined, outer, (spec.permuted([along]) for spec in (x, y)))
    expression = expression_of(trace(lambda value: value.astype(dtype), [x.dtype]))
    return ScanProblem(expression=expression, inputs=(x,), results=(y,))


CUMULATIVE_SUM = Operation(
    name="cumulative_sum",
    describe=_describe,
    inputs=("x",),
    samples=lambda draw: [{"x": draw(3, 37, 5), "axis": 1}, {"x": draw(2500)}],
    types=SAMPLE_TYPES,
)
