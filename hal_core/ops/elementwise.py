"""Sums, products, activations and copies."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, ElementwiseKind, ElementwiseProblem
from hal_core.contract.toolkit import merge_axes
from hal_core.ops import checks
from hal_core.ops.dispatch import Call, Operand, Operator
from hal_core.ops.task import Task
from hal_core.runtime.dtypes import as_dtype
from hal_core.runtime.layout import Layout
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor


def add(
    a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `a + b`, with NumPy's broadcasting. `b` may be a number, and `out` an input."""
    return _binary(_ADD, _ADD_NUMBER, a, b, out, stream)


def multiply(
    a: Operand, b: Operand, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Return `a * b`, with NumPy's broadcasting. `b` may be a number, and `out` an input."""
    return _binary(_MULTIPLY, _MULTIPLY_NUMBER, a, b, out, stream)


def activate(
    x: Operand, name: str, *, out: Operand | None = None, stream: Stream | None = None
) -> Tensor:
    """Apply relu, relu6, sigmoid, tanh, silu, gelu or hardswish. `out` may be exactly `x`."""
    return _ACTIVATE.run_simple(x, name, out, stream)


def copy(
    x: Operand,
    dtype: Any = None,
    *,
    order: str = "K",
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return a dense copy, of type `dtype`, else `out`'s, else x's.

    Its axes lie in memory as x's do, or in row-major order with `order="C"`.
    """
    return _COPY.run((x, None), (dtype, order), out, stream)


def _binary(tensors: Operator, number: Operator, a: Any, b: Any, out: Any, stream: Any) -> Tensor:
    if type(b) is Tensor or not _is_number(b):
        return tensors.run((a, b), (), out, stream)
    try:
        # As text, because 0.0 equals -0.0 and NaN equals nothing.
        return number.run_simple(a, float(b).hex(), out, stream)
    except OverflowError:
        raise ArgumentError(f"{number.name}: b is too large for any floating-point type.") from None


def _is_number(value: object) -> bool:
    if isinstance(value, numbers.Real):
        return True
    return isinstance(value, np.generic) and value.dtype.name == "bfloat16"


def _describe_binary(call: Call, a: Layout, b: Layout | None, number: str | None = None) -> Task:
    dtype = checks.common_float(call, a=a, b=b)
    shape = checks.broadcast_shape(call, a.spec.shape, b.spec.shape if b else (), "the shapes")
    order = next((x.order for x in (a, b) if x is not None and x.spec.shape == shape), None)
    y = checks.output_of(call, a, shape, dtype, order)
    scalar = None if number is None else float.fromhex(number)
    return _task(call, ElementwiseKind(call.name), a, b, y, scalar=scalar)


def _describe_activate(call: Call, x: Layout, absent: None, name: Any) -> Task:
    y = checks.output_of(call, x, x.spec.shape, checks.common_float(call, x=x), x.order)
    activation = checks.as_activation(call, name, optional=False)
    return _task(call, ElementwiseKind.ACTIVATE, x, None, y, activation=activation)


def _describe_copy(call: Call, x: Layout, absent: None, dtype: Any, order: Any) -> Task:
    if not isinstance(order, str) or order not in ("K", "C"):
        raise call.error(f'the order is {order!r}, but must be "K" (keep) or "C" (row-major).')
    dtype = (call.out or x).spec.dtype if dtype is None else as_dtype(dtype)
    y = checks.output_of(call, x, x.spec.shape, dtype, x.order if order == "K" else None)
    return _task(call, ElementwiseKind.COPY, x, None, y)


def _task(
    call: Call, kind: ElementwiseKind, a: Layout, b: Layout | None, y: Layout, **fields: Any
) -> Task:
    if not y.nbytes:
        return Task(y)
    given = tuple(None if layout is None else layout.spec for layout in (a, b, y))
    staged = given if kind is ElementwiseKind.COPY else tuple(map(checks.forwards, given))
    specs = merge_axes([checks.broadcast(spec, y.spec.shape) for spec in staged if spec])
    problem = ElementwiseProblem(
        kind=kind,
        a=specs[0],
        b=specs[1] if b else None,
        y=specs[-1],
        options=call.options,
        **fields,
    )
    return Task(y, problem, given, staged)


_ADD = Operator("add", _describe_binary, ("a", "b"), in_place=True)
_MULTIPLY = Operator("multiply", _describe_binary, ("a", "b"), in_place=True)
# Apart from the others, so that ever new numbers cannot push out their plans.
_ADD_NUMBER = Operator("add", _describe_binary, ("a", "b"), optional=("b",), in_place=True)
_MULTIPLY_NUMBER = Operator(
    "multiply", _describe_binary, ("a", "b"), optional=("b",), in_place=True
)
_ACTIVATE = Operator("activate", _describe_activate, ("x", "b"), optional=("b",), in_place=True)
_COPY = Operator("copy", _describe_copy, ("x", "b"), optional=("b",), in_place=True)
