"""The matrix product of 8-bit integers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations import _quantized as quantized
from hal_core.contract.operations.matmul import checked_columns, matmul_form
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class QuantizedMatmulProblem(quantized.QuantizedProduct):
    """A QuantizedProduct of `x @ w`: (B, M, K) by (B, K, N). An input's strides may be 0."""

    _w_axis = _y_axis = 2

    @property
    def terms(self) -> int:
        return self.w.shape[1]

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "w", "residual", "y"

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return dict.fromkeys(self.batched, 0), {"x": 1, "residual": 1, "y": 1}

    def _product(self, x: Array, w: Array) -> Array:
        return x @ w

    def _float_product(self, steps: Steps, x: Place, w: Place, out: Place) -> None:
        steps.call("matmul", x, w, out=out)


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
    columns = checked_columns(call, x, w)
    dtype = quantized.check_operands(call, given, y_dtype, activation, columns, x.shape[-1])
    plain = matmul_form(call, dtype, activation, x, w, bias)
    return quantized.quantized_form(QuantizedMatmulProblem, call, plain, given, activation)


QUANTIZED_MATMUL = Operation(
    name="quantized_matmul",
    describe=_describe,
    inputs=quantized.INPUTS,
    samples=lambda draw: [
        quantized.sample(draw, "int32", (2, 1, 5, 37), (3, 37, 9), (), 9),
        quantized.sample(draw, "float32", (2, 7, 64), (64, 40), (2, 7, 40), 40),
    ],
    types=("uint8",),
)
