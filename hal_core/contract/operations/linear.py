"""The linear layer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, DType, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import CONTIGUOUS, WIDEN, Form, Place, Rewrite, Steps
from hal_core.contract.operations import _epilogue as epilogue
from hal_core.contract.operations._epilogue import Activation, activate
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class LinearProblem(Problem):
    """`y = activation(x @ w.T + bias + residual)`: x is (M, K), w (N, K), and y (M, N).

    Buffers: (x, w, bias, residual, y).
    """

    x: TensorSpec
    w: TensorSpec
    bias: TensorSpec | None = None
    """(N,), contiguous."""
    residual: TensorSpec | None = None
    y: TensorSpec
    activation: Activation | None = None
    constant_weights: bool = False
    """The weights are packed once for many runs, so the cost of packing does not count."""

    @property
    def roles(self) -> Mapping[str, Role]:
        addends = {"bias": Role.INPUT, "residual": Role.INPUT}
        return {"x": Role.INPUT, "w": Role.CONSTANT, **addends, "y": Role.OUTPUT}

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "residual", "y"

    @property
    def packs_once(self) -> bool:
        return self.constant_weights

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return WIDEN, epilogue.epilogue_apart(1), CONTIGUOUS

    def reference(self, *inputs: Any) -> Array:
        x, w, *addends = inputs
        total = wide(x) @ wide(w).T + sum(wide(addend) for addend in addends if addend is not None)
        return activate(total, self.activation)

    def decompose(
        self, steps: Steps, x: Place, w: Place, bias: Any, residual: Any, y: Place
    ) -> None:
        columns = w._replace(spec=w.spec.permuted((1, 0)))
        steps.call("matmul", x, columns, bias, None if residual else self.activation, out=y)
        if residual:
            steps.call("add", y, residual, out=y)
            if self.activation:
                steps.call("activate", y, self.activation, out=y)


def _describe(
    call: Call,
    x: TensorSpec,
    w: TensorSpec,
    bias: TensorSpec | None = None,
    *,
    residual: TensorSpec | None = None,
    activation: Any = None,
) -> Form:
    dtype = call.common_float(x=x, w=w, residual=residual)
    check_shapes(call, x, w)
    epilogue.check_bias(call, bias, w.shape[0], dtype)
    return linear_form(call, dtype, activation, x, w, bias, residual)


def check_shapes(call: Call, x: TensorSpec, w: TensorSpec) -> None:
    """Raise unless the two can be multiplied."""
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise call.error(
            f"x has shape {x.shape} and w {w.shape}, but w must be (out, in), and x (..., in)."
        )


def linear_form(call: Call, dtype: DType, activation: Any, *operands: Any) -> Form:
    """Declare a result of this type, and return the form for x, w, bias and residual."""
    x, w, bias, residual = operands
    y = call.output((*x.shape[:-1], w.shape[0]), dtype)
    if residual and residual.shape != y.shape:
        raise call.error(f"residual has shape {residual.shape}, but the result has {y.shape}.")
    rows = math.prod(x.shape[:-1])

    def folded(spec: Any) -> Any:
        return spec and spec.reshaped((rows, spec.shape[-1])).canonical()

    x, y = x.foldable((rows, w.shape[1])), y.foldable((rows, w.shape[0]))
    residual = residual and residual.foldable((rows, w.shape[0]))
    w, bias = w.forwards(), bias and bias.contiguous()
    problem = LinearProblem(
        x=folded(x),
        w=w.canonical(),
        bias=bias,
        residual=folded(residual),
        y=folded(y),
        activation=epilogue.as_activation(call, activation),
        constant_weights=call.packs_once,
    )
    if not w.shape[1]:  # No entry is asked for a sum without terms.
        return Form(None, steps=problem.decompose, name="empty_sum")
    return Form(problem, (x, w, bias, residual, y))


LINEAR = Operation(
    name="linear",
    describe=_describe,
    inputs=("x", "w", "bias", "residual"),
    samples=lambda draw: [
        {"x": draw(2, 5, 37), "w": draw(9, 37)},
        {"x": draw(1, 64), "w": draw(40, 64), "bias": draw(40), "activation": "gelu"},
        {
            "x": draw(33, 48),
            "w": draw(72, 48),
            "bias": draw(72),
            "residual": draw(33, 72),
            "activation": "relu",
        },
    ],
)
