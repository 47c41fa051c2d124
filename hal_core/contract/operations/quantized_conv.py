"""Forward convolution of 8-bit integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Rewrite, Steps
from hal_core.contract.operations import _quantized as quantized
from hal_core.contract.operations._windows import IMAGE_LAYOUTS, LIFT
from hal_core.contract.operations.conv import UNFLIP, Shapes, conv
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class QuantizedConvProblem(quantized.QuantizedProduct):
    """A QuantizedProduct with a forward ConvProblem's axes and geometry. Padding is `x_zero`."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    flip: bool = False

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return LIFT, UNFLIP, IMAGE_LAYOUTS

    @property
    def _geometry(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("stride", "padding", "dilation", "groups", "flip")}

    def _product(self, x: Array, w: Array) -> Array:
        return conv(x, w, **self._geometry)

    def _float_product(self, steps: Steps, x: Place, w: Place, out: Place) -> None:
        steps.call("conv", x, w, out=out, **self._geometry)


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
    given = quantized.take_inputs(x, w, bias, others)
    shapes, channels = Shapes(call, x.shape, w.shape, **others), w.shape[0]
    dtype = quantized.check_operands(call, given, y_dtype, activation, channels, w.size // channels)
    plain = shapes.forward(dtype, activation, x, w, bias, given["residual"])
    return quantized.quantized_form(QuantizedConvProblem, call, plain, given, activation)


def _samples(draw: Any) -> list[dict[str, Any]]:
    def sample(result: str, x: Any, w: Any, y: Any, **geometry: Any) -> dict[str, Any]:
        last = {"layout": "channels_last"}
        return quantized.sample(draw, result, x, w, y, w[0]) | last | geometry

    return [
        sample("int32", (2, 9, 7, 6), (20, 3, 2, 3), (), groups=2, padding=(2, 1), flip=True),
        sample("uint8", (1, 9, 8, 64), (24, 3, 3, 64), (1, 5, 4, 24), stride=2, padding=1),
        sample("float32", (2, 11, 19), (19, 3, 1), (2, 11, 19), groups=19, padding=2, dilation=2),
    ]


QUANTIZED_CONV = Operation(
    name="quantized_conv",
    describe=_describe,
    inputs=quantized.INPUTS,
    samples=_samples,
    types=("uint8",),
)
