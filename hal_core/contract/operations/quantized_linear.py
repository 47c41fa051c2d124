"""The linear layer on 8-bit integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations import _quantized as quantized
from hal_core.contract.operations.linear import check_shapes, linear_form
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class QuantizedLinearProblem(quantized.QuantizedProduct):
    """A QuantizedProduct of `x @ w.T`: x is (M, K), w (N, K), and y (M, N)."""

    def _product(self, x: Array, w: Array) -> Array:
        return x @ w.T

    def _float_product(self, steps: Steps, x: Place, w: Place, out: Place) -> None:
        steps.call("linear", x, w, out=out)


def _describe(
    call: Call,
    x: TensorSpec,
    w: TensorSpec,
    bias: TensorSpec | None = None,
    *,
    activation: Any = None,
    y_dtype: Any = "int8",
    **others: Any,
) -> Form:
    given = quantized.take_inputs(x, w, bias, others, call)
    check_shapes(call, x, w)
    dtype = quantized.check_operands(call, given, y_dtype, activation, *w.shape)
    plain = linear_form(call, dtype, activation, x, w, bias, given["residual"])
    return quantized.quantized_form(QuantizedLinearProblem, call, plain, given, activation)


QUANTIZED_LINEAR = Operation(
    name="quantized_linear",
    describe=_describe,
    inputs=quantized.INPUTS,
    samples=lambda draw: [
        quantized.sample(draw, "int32", (2, 5, 37), (9, 37), (), 9),
        quantized.sample(draw, "float32", (1, 1200), (40, 1200), (1, 40), 40),
        quantized.sample(draw, "uint8", (33, 48), (72, 48), (33, 72), 72),
    ],
    types=("uint8",),
)
