"""The matrix product."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from hal_core.contract import MatmulProblem, TensorSpec
from hal_core.ops import checks
from hal_core.ops.dispatch import Call, Operand, Operator
from hal_core.ops.task import Task
from hal_core.runtime.layout import Layout
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor
from hal_core.runtime.views import reshaped_strides


def matmul(
    a: Operand,
    b: Operand,
    bias: Operand | None = None,
    *,
    activation: str | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(a @ b + bias)`, with NumPy's rules for vectors and batches."""
    return _MATMUL.run((a, b, bias), (activation,), out, stream)


def _describe(call: Call, a: Layout, b: Layout, bias: Layout | None, activation: Any) -> Task:
    dtype = checks.common_float(call, a=a, b=b)
    activation = checks.as_activation(call, activation)
    a_shape, b_shape = a.spec.shape, b.spec.shape
    if not a_shape or not b_shape or a_shape[-1] != b_shape[-min(len(b_shape), 2)]:
        raise call.error(
            f"a has shape {a_shape} and b {b_shape}, but a's columns must be as many as b's rows."
        )
    batch = checks.broadcast_shape(call, a_shape[:-2], b_shape[:-2], "the batch axes")
    rows, columns = a_shape[-2:-1], b_shape[1:][-1:]  # Each is empty for a vector.
    m, k, n = math.prod(rows), a_shape[-1], math.prod(columns)
    checks.check_bias(call, bias, n, dtype)
    y = checks.output_of(call, a, (*batch, *rows, *columns), dtype, None)
    if not y.nbytes:
        return Task(y)
    y_spec, bias_spec = _reshaped(y.spec, (*batch, m, n)), None if bias is None else bias.spec
    if not k:
        specs = [a.spec, b.spec, bias_spec, y_spec]
        return Task(y, shortcut=functools.partial(checks.empty_sum, specs, activation=activation))
    a_spec = checks.broadcast(_reshaped(a.spec, (*a_shape[:-2], m, k)), (*batch, m, k))
    b_spec = _reshaped(b.spec, (*b_shape[:-2], k, n))
    count = math.prod(batch)
    shapes = [(count, m, k), (count, k, n), (count, m, n)]
    if (
        b_spec.size == k * n
        and _fits(a_spec, (1, count * m, k))
        and _fits(y_spec, (1, count * m, n))
    ):
        shapes = [(1, count * m, k), (1, k, n), (1, count * m, n)]  # One tall product.
    else:
        b_spec = checks.broadcast(b_spec, (*batch, k, n))
    given = [a_spec, b_spec, y_spec]
    staged = [
        spec if _fits(spec, shape) else checks.contiguous(spec)
        for spec, shape in zip(given, shapes, strict=True)
    ]
    folded = [
        checks.canonical(_reshaped(spec, shape)) for spec, shape in zip(staged, shapes, strict=True)
    ]
    staged_bias = checks.contiguous(bias_spec)
    problem = MatmulProblem(
        a=folded[0],
        b=folded[1],
        bias=staged_bias,
        y=folded[2],
        activation=activation,
        options=call.options,
    )
    return Task(
        y, problem, (*given[:2], bias_spec, given[2]), (*staged[:2], staged_bias, staged[2])
    )


def _fits(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    return checks.forwards(spec) is spec and reshaped_strides(spec, shape) is not None


def _reshaped(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    strides = reshaped_strides(spec, shape)
    assert strides is not None
    return replace(spec, shape=shape, strides=strides)


_MATMUL = Operator("matmul", _describe, ("a", "b", "bias"), optional=("bias",))
