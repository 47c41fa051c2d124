"""The map: a scalar expression of each element."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, DType, as_dtype, is_float, np
from hal_core.contract._functions import FUNCTIONS, kind_of
from hal_core.contract._promotion import category, promote
from hal_core.contract.calls import Call, Operation
from hal_core.contract.expression import Expression, Value, apply, expression_of, trace
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Rewrite
from hal_core.contract.operations._variadic import VariadicProblem, input_names
from hal_core.contract.operations._version_1 import map_by_elementwise
from hal_core.contract.specs import NumberSpec, TensorSpec
from hal_core.contract.toolkit.axes import merge_axes


@dataclass(frozen=True, kw_only=True)
class MapProblem(VariadicProblem):
    """`results = expression(inputs)`, on operands of one shape with at least one axis.

    An input may be a NumberSpec instead. Broadcasting shows as strides of 0. Axes are sorted by the
    last result's strides, widest first, and merged where possible. A result may be exactly an
    input, so read all of an element's inputs before writing any of its results.
    """

    expression: Expression

    def reference(self, *inputs: Any) -> tuple[Array, ...]:
        shape = self.results[0].shape
        values = self.expression.evaluate(inputs, shape[0])
        pairs = zip(values, self.results, strict=True)
        return tuple(np.broadcast_to(value, shape).astype(y.dtype) for value, y in pairs)

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        if any(node.function == "position" for node in self.expression.nodes):
            return []
        return self._first_axes(self.results[0].ndim)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return WIDEN, [*CONTIGUOUS, Rewrite(math.inf, map_by_elementwise)]


def tensors_of(inputs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Return the inputs that are no numbers."""
    return [spec for spec in inputs if not isinstance(spec, NumberSpec)]


def with_tensors(inputs: Sequence[TensorSpec], views: Sequence[TensorSpec]) -> tuple[Any, ...]:
    """Return the inputs with these in the places of those that are no numbers."""
    rest = iter(views)
    return tuple(spec if isinstance(spec, NumberSpec) else next(rest) for spec in inputs)


def common_shape(call: Call, specs: Sequence[TensorSpec]) -> tuple[int, ...]:
    """Return the shape that all stretch to."""
    shape: tuple[int, ...] = ()
    for spec in specs:
        shape = call.broadcast(shape, spec.shape, "the shapes")
    return shape


def common_type(specs: Sequence[TensorSpec]) -> DType:
    """Return the type that all are promoted to."""
    numbers = (category(spec.dtype) for spec in specs if isinstance(spec, NumberSpec))
    return promote((spec.dtype for spec in tensors_of(specs)), numbers)


def describe_map(call: Call, function: Any, dtype: Any = None, **named: TensorSpec) -> MapProblem:
    """State a Python function of values. Its results' types are `out`'s, `dtype`, or their own."""
    inputs = list(named.values())
    values, tensors = trace(function, [spec.dtype for spec in inputs]), tensors_of(inputs)
    shape = common_shape(call, [*tensors, *call.outs] if dtype is None else tensors)
    order = next((spec.order for spec in tensors if spec.shape == shape), None)
    types = [spec.dtype for spec in call.outs] or [value.dtype for value in values]
    results = [
        call.output(shape, own if dtype is None else as_dtype(dtype), order) for own in types
    ]
    merged = merge_axes([spec.broadcast(shape) for spec in (*tensors, *results)])
    return MapProblem(
        expression=expression_of([v.astype(y.dtype) for v, y in zip(values, results, strict=True)]),
        inputs=with_tensors(inputs, merged),
        results=tuple(merged[len(tensors) :]),
    )


@functools.cache
def map_operation(count: int) -> Operation:
    """Return the operation that maps any function over this many inputs."""
    inputs = input_names(count)
    return Operation(
        name="map", describe=describe_map, inputs=inputs, samples=lambda draw: [], in_place=True
    )


def operand_type(function: str, common: DType) -> DType:
    """Return the type that a public function's operands get, given their common one."""
    only_floats = FUNCTIONS[function].kinds == "f"
    return as_dtype("float32") if only_floats and not is_float(common) else common


def describe_function(function: str, call: Call, **named: TensorSpec) -> MapProblem:
    """State one scalar function, with the array API's promotion."""
    known, conditions = FUNCTIONS[function], int(function == "where")
    specs = list(named.values())
    if conditions and specs[0].dtype.kind != "b":
        raise call.error(f"the condition is {specs[0].dtype}, but must be bool. Compare it with 0.")
    dtype = operand_type(function, common_type(specs[conditions:]))
    if kind_of(dtype) not in known.kinds:
        words = {"f": "floating-point", "i": "integer", "b": "bool"}
        allowed = " or ".join(words[kind] for kind in known.kinds)
        raise call.error(f"it takes {allowed} data, not {dtype}. Convert it with `astype`.")

    def of(*values: Value) -> Value:
        # A comparison's number is wider than the tensor if that cannot hold it.
        typed = (
            values
            if known.is_test and not is_float(dtype)
            else [*values[:conditions], *(value.astype(dtype) for value in values[conditions:])]
        )
        return apply(function, *typed)

    return describe_map(call, of, "bool" if known.is_test else dtype, **named)


@functools.cache
def function_operation(function: str) -> Operation:
    """Return the operation of one scalar function."""
    names = {1: ("x",), 2: ("a", "b"), 3: ("x", "min", "max")}[FUNCTIONS[function].arity]
    return Operation(
        name=function,
        describe=functools.partial(describe_function, function),
        inputs=("condition", "a", "b") if function == "where" else names,
        samples=lambda draw: [],
        in_place=True,
    )
