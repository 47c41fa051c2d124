"""The matrix product."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, DType, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Form, Rewrite
from hal_core.contract.operations import _epilogue as epilogue
from hal_core.contract.operations._epilogue import Activation, activate
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class MatmulProblem(Problem):
    """`y = activation(a @ b + bias)`: (B, M, K) by (B, K, N). An input's strides may be 0.

    Buffers: (a, b, bias, y).
    """

    a: TensorSpec
    b: TensorSpec
    bias: TensorSpec | None = None
    """(N,), contiguous."""
    y: TensorSpec
    activation: Activation | None = None

    version_1_hook = "hal_matmul_entries"

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"a": Role.INPUT, "b": Role.CONSTANT, "bias": Role.INPUT, "y": Role.OUTPUT}

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return {"a": 0, "b": 0, "y": 0}, {"a": 1, "y": 1}, {"b": 2, "bias": 0, "y": 2}

    @property
    def contract_version(self) -> int:
        return epilogue.version_with(self.activation)

    def reference(self, *inputs: Any) -> Array:
        return matmul(*inputs, activation=self.activation)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return WIDEN, epilogue.epilogue_apart(2), CONTIGUOUS


def _describe(
    call: Call, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None = None, activation: Any = None
) -> Form:
    dtype = call.common_float(a=a, b=b)
    epilogue.check_bias(call, bias, checked_columns(call, a, b), dtype)
    return matmul_form(call, dtype, activation, a, b, bias)


def checked_columns(call: Call, a: TensorSpec, b: TensorSpec) -> int:
    """Return the number of the product's columns, or raise if there is no product."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise call.error(
            f"a has shape {a.shape} and b {b.shape}, but a's columns must be as many as b's rows."
        )
    return b.shape[-1] if b.ndim > 1 else 1


def matmul_form(call: Call, dtype: DType, activation: Any, *operands: Any) -> Form:
    """Declare a result of this type, and return the form for a, b and bias."""
    a, b, bias = operands
    activation = epilogue.as_activation(call, activation)
    batch = call.broadcast(a.shape[:-2], b.shape[:-2], "the batch axes")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]  # Each is empty for a vector.
    m, k, n = math.prod(rows), a.shape[-1], math.prod(columns)
    y = call.output((*batch, *rows, *columns), dtype).reshaped((*batch, m, n))
    if not k or not y.size:
        return epilogue.empty_sum(activation, (a, b, bias, y))
    a = a.reshaped((*a.shape[:-2], m, k)).broadcast((*batch, m, k))
    b = b.reshaped((*b.shape[:-2], k, n))
    count = math.prod(batch)
    shapes = [(count, m, k), (count, k, n), (count, m, n)]
    if b.size == k * n and (a.foldable((1, count * m, k)), y.foldable((1, count * m, n))) == (a, y):
        shapes = [(1, count * m, k), (1, k, n), (1, count * m, n)]  # One tall product.
    else:
        b = b.broadcast((*batch, k, n))
    staged = [s.foldable(to) for s, to in zip((a, b, y), shapes, strict=True)]
    folded = [spec.reshaped(to).canonical() for spec, to in zip(staged, shapes, strict=True)]
    problem = MatmulProblem(
        a=folded[0],
        b=folded[1],
        bias=bias and bias.contiguous(),
        y=folded[2],
        activation=activation,
    )
    return Form(problem, (*staged[:2], problem.bias, staged[2]), (a, b, bias, y))


MATMUL = Operation(
    name="matmul",
    describe=_describe,
    inputs=("a", "b", "bias"),
    samples=lambda draw: [
        {"a": draw(5, 37), "b": draw(37, 9), "bias": draw(9)},
        {"a": draw(2, 1, 5, 37), "b": draw(3, 37, 9)},
    ],
)


def matmul(
    a: Array, b: Array, bias: Array | None = None, *, activation: Activation | str | None = None
) -> Array:
    """Return `activation(a @ b + bias)`."""
    y = wide(a) @ wide(b)
    return activate(y if bias is None else y + wide(bias), activation)
