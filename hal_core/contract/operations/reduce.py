"""Reductions over any axes, of a map of their inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from hal_core.contract._arguments import as_integers
from hal_core.contract._arrays import (
    Array,
    DType,
    as_dtype,
    is_float,
    np,
    wide,
)
from hal_core.contract.calls import Call, Operation
from hal_core.contract.expression import Expression, expression_of, trace
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Form, Rewrite, Steps
from hal_core.contract.operations._variadic import VariadicProblem, input_names
from hal_core.contract.operations._version_1 import mean_by_pool
from hal_core.contract.operations.map import common_shape, tensors_of, with_tensors
from hal_core.contract.specs import TensorSpec
from hal_core.contract.toolkit.axes import merge_axes

SAMPLE_TYPES = ("float32", "float16", "int8", "bool")
"""One of each sort, for an operation that takes every type."""


class Reduction(StrEnum):
    """How many values become one. `any` and `all` are the MAX and MIN of bools."""

    SUM = "sum"
    MEAN = "mean"
    PROD = "prod"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"
    """The int64 place of the first NaN, or else of the first greatest. It has one axis."""
    ARGMIN = "argmin"


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(VariadicProblem):
    """The reduction of `expression(inputs)` over the last `axes` axes, into one result.

    The inputs have the result's shape followed by those axes, or are NumberSpecs. There is at least
    one axis of each sort. Each sort is ordered by strides, widest first, and merged where possible.
    It accumulates in the expression's type, which is never bool for a sum or a product.
    """

    kind: Reduction
    expression: Expression
    axes: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the inputs."""
        return tensors_of(self.inputs)[0].shape

    def reference(self, *inputs: Any) -> Array:
        values = np.broadcast_to(self.expression.evaluate(inputs)[0], self.shape)
        values = (wide(values) if is_float(values.dtype) else values).reshape(*self.y0.shape, -1)
        return np.asarray(getattr(np, self.kind)(values, axis=-1))

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return self._first_axes(self.y0.ndim)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return WIDEN, [*CONTIGUOUS, Rewrite(math.inf, mean_by_pool)]

    @property
    def label(self) -> str:
        return f"reduce {self.kind}"


def axes_of(call: Call, axis: Any, shape: tuple[int, ...]) -> list[int]:
    """Return the axes that an argument names, in order; all for None."""
    if axis is None:
        return list(range(len(shape)))
    axes = sorted(call.axis(one, shape) for one in as_integers(axis, f"{call.name}: the axis"))
    if len(set(axes)) < len(axes):
        raise call.error(f"the axis is {axis}, which names an axis twice.")
    return axes


def merged_on(specs: Sequence[TensorSpec], axes: Sequence[int]) -> list[TensorSpec]:
    """Return the operands' views that have these axes alone, merged."""
    return merge_axes([spec.permuted(axes) for spec in specs])


def joined(first: TensorSpec, second: TensorSpec) -> TensorSpec:
    """Return the view that has the axes of two views of one operand."""
    return replace(first, shape=first.shape + second.shape, strides=first.strides + second.strides)


def reduced_output(
    call: Call, shape: tuple[int, ...], axes: Sequence[int], keepdims: Any, dtype: DType
) -> TensorSpec:
    """Declare the output, and return its view that keeps the axes."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    dropped = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return call.output(kept if call.flag(keepdims, "keepdims") else dropped, dtype).reshaped(kept)


def filled_with(number: Any) -> Form:
    """Return the form of a call whose output is one number throughout."""

    def steps(steps: Steps, *places: Any) -> None:
        steps.map(lambda value: value, number, out=places[-1])

    return Form(None, steps=steps, name="empty")


def sum_type(dtype: DType) -> DType:
    """Return the type of a sum or product of these."""
    return dtype if is_float(dtype) else as_dtype("uint64" if dtype.kind == "u" else "int64")


def describe_reduction(
    call: Call,
    kind: str,
    function: Any,
    axis: Any,
    keepdims: Any = True,
    dtype: DType | None = None,
    **named: TensorSpec,
) -> Form:
    """State the reduction of a Python function of values, or with None of one input."""
    inputs, kind = list(named.values()), Reduction(kind)
    (value,) = trace(function or (lambda x: x), [spec.dtype for spec in inputs])
    shape, finds_place = common_shape(call, inputs), kind in (Reduction.ARGMAX, Reduction.ARGMIN)
    axes = axes_of(call, axis, shape)
    if dtype is None:
        dtype = (
            as_dtype("int64") if finds_place else call.outs[0].dtype if call.outs else value.dtype
        )
    y = reduced_output(call, shape, axes, keepdims, dtype)
    if not math.prod(shape[axis] for axis in axes):
        empty = {Reduction.SUM: 0, Reduction.PROD: 1, Reduction.MEAN: math.nan}.get(kind)
        if empty is None and call.name not in ("any", "all"):
            raise call.error(f"shape {shape} has no elements along the axes {tuple(axes)}.")
        return filled_with(kind is Reduction.MIN if empty is None else empty)
    if finds_place and len(axes) > 1:  # Its place counts in row-major order.
        inputs = [
            *with_tensors(inputs, [x.broadcast(shape).contiguous() for x in tensors_of(inputs)])
        ]
    tensors = [spec.broadcast(shape) for spec in tensors_of(inputs)]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    *outer, result = merged_on([*tensors, y], kept)
    inner = merged_on([*tensors, max(tensors, key=lambda x: x.extent[1] - x.extent[0])], axes)
    problem = ReduceProblem(
        kind=kind,
        expression=expression_of([value if finds_place else value.astype(dtype)]),
        inputs=with_tensors(inputs, list(map(joined, outer, inner))),
        results=(result,),
        axes=inner[0].ndim,
    )
    return Form(problem, (*inputs, *call.outputs))


@functools.cache
def reduce_operation(count: int) -> Operation:
    """Return the operation that reduces any function of this many inputs."""
    inputs = input_names(count)
    return Operation(
        name="reduce", describe=describe_reduction, inputs=inputs, samples=lambda d: []
    )


def _accumulate(
    kind: str,
    call: Call,
    x: TensorSpec,
    *,
    axis: Any = None,
    dtype: Any = None,
    keepdims: Any = False,
) -> Form:
    dtype = sum_type(x.dtype) if dtype is None else as_dtype(dtype)
    if dtype.kind == "b":
        raise call.error("the type is bool, but must be a numeric one. Use `any` or `all`.")
    return describe_reduction(call, kind, None, axis, keepdims, dtype, x=x)


def _select(
    kind: str,
    result: str | None,
    call: Call,
    x: TensorSpec,
    *,
    axis: Any = None,
    keepdims: Any = False,
) -> Form:
    dtype = (
        x.dtype if result is None or (kind == "mean" and is_float(x.dtype)) else as_dtype(result)
    )
    if kind.startswith("arg") and axis is not None:
        call.axis(axis, x.shape)
    return describe_reduction(call, kind, None, axis, keepdims, dtype, x=x)


def _operation(name: str, describe: Any, *arguments: str | None) -> Operation:
    def thinned(x: Array) -> Array:
        return np.where(np.random.default_rng(0).random(x.shape) < 0.5, x, np.zeros((), x.dtype))

    several = 1 if name.startswith("arg") else (0, 2)
    return Operation(
        name=name,
        describe=functools.partial(describe, *arguments),
        inputs=("x",),
        samples=lambda draw: [
            {"x": draw(5, 7 if name == "prod" else 37), "axis": -1},
            {"x": draw(3, 4, 2 if name == "prod" else 33), "axis": several, "keepdims": True},
            {"x": thinned(draw(2, 70)), "axis": 0},
            {"x": draw(2, 3 if name == "prod" else 2500)},
        ],
        types=SAMPLE_TYPES,
    )


SUM = _operation("sum", _accumulate, "sum")
PROD = _operation("prod", _accumulate, "prod")
MEAN = _operation("mean", _select, "mean", "float32")
MAX = _operation("max", _select, "max", None)
MIN = _operation("min", _select, "min", None)
ARGMAX = _operation("argmax", _select, "argmax", "int64")
ARGMIN = _operation("argmin", _select, "argmin", "int64")
ANY = _operation("any", _select, "max", "bool")
ALL = _operation("all", _select, "min", "bool")
