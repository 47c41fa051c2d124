"""Layer norm and RMS norm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array, DType, is_half, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec

ROLES = {"x": Role.INPUT, "weight": Role.INPUT, "bias": Role.INPUT, "y": Role.OUTPUT}


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    """`y = d / sqrt(mean(d * d) + eps) * weight + bias` in each row of contiguous (rows, length).

    d is x less its row's mean if `centred`, and else x. Do not take the variance as a difference of
    means, which cancels. The weight and the bias are contiguous (length,), and each may be float32
    beside a half type.

    Buffers: (x, weight, bias, y).
    """

    x: TensorSpec
    weight: TensorSpec | None = None
    bias: TensorSpec | None = None
    y: TensorSpec
    eps: float
    centred: bool

    @property
    def roles(self) -> Mapping[str, Role]:
        return ROLES

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "y"

    @property
    def label(self) -> str:
        return "layer norm" if self.centred else "RMS norm"

    def reference(self, *inputs: Any) -> Array:
        return normalised(*inputs, axis=1, eps=self.eps, centred=self.centred)

    def decompose(self, steps: Steps, *places: Any) -> None:
        normalise(steps, *places, axis=1, eps=self.eps, centred=self.centred)


def normalised(x: Array, weight: Any, bias: Any, *, axis: Any, eps: float, centred: bool) -> Array:
    """Return the norm over these axes, with a weight and a bias that broadcast."""
    x = wide(x)
    distance = x - x.mean(axis, keepdims=True) if centred else x
    y = distance / np.sqrt((distance * distance).mean(axis, keepdims=True) + eps)
    return y * (1 if weight is None else wide(weight)) + (0 if bias is None else wide(bias))


def normalise(
    steps: Steps,
    x: Place,
    weight: Any,
    bias: Any,
    y: Place,
    *,
    axis: Any,
    eps: float,
    centred: bool,
) -> None:
    """List the steps of the same."""
    mean = steps.reduce("mean", None, x, axis=axis) if centred else 0.0
    spread = steps.reduce("mean", lambda x, mean: (x - mean).square(), x, mean, axis=axis)
    steps.map(
        lambda x, mean, spread, eps, gain, shift: (
            (x - mean) * (spread + eps).rsqrt() * gain + shift
        ),
        *(x, mean, spread, eps, weight or 1.0, bias or 0.0),
        out=y,
    )


def checked_eps(
    call: Call, eps: Any, dtype: DType, shape: tuple[int, ...], **factors: TensorSpec | None
) -> float:
    """Check a norm's weight and bias, and return its eps."""
    allowed = [dtype.name, "float32"] if is_half(dtype) else [dtype.name]
    for name, spec in factors.items():
        if spec and (spec.shape != shape or spec.dtype.name not in allowed):
            raise call.error(
                f"{name} is {spec.dtype} of shape {spec.shape}, but must be {' or '.join(allowed)} "
                f"of shape {shape}."
            )
    if call.real(eps, "eps") < 0:
        raise call.error(f"eps is {eps}, but must not be negative.")
    return float(eps)


def _describe(
    call: Call, x: TensorSpec, weight: Any, bias: Any, axis: Any, eps: Any, centred: bool
) -> Form:
    dtype, axis = call.common_float(x=x), call.axis(axis, x.shape)
    eps = checked_eps(call, eps, dtype, x.shape[axis:], weight=weight, bias=bias)
    staged = [s and s.contiguous() for s in (x, weight, bias, call.output(x.shape, dtype))]
    rows, length = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    shapes = (rows, length), (length,), (length,), (rows, length)
    specs: Any = {n: s and s.reshaped(to) for n, s, to in zip(ROLES, staged, shapes, strict=True)}
    return Form(NormProblem(**specs, eps=eps, centred=centred), staged)


LAYER_NORM = Operation(
    name="layer_norm",
    describe=lambda call, x, weight=None, bias=None, *, axis=-1, eps=1e-5: _describe(
        call, x, weight, bias, axis, eps, True
    ),
    inputs=("x", "weight", "bias"),
    samples=lambda draw: [
        {"x": draw(3, 5, 96), "weight": draw(96), "bias": draw(96)},
        {"x": draw(3, 5, 7), "axis": 1, "eps": 0.5},
        {"x": draw(2, 4099), "bias": draw(4099)},
    ],
)
RMS_NORM = Operation(
    name="rms_norm",
    describe=lambda call, x, weight=None, *, axis=-1, eps=1e-6: _describe(
        call, x, weight, None, axis, eps, False
    ),
    inputs=("x", "weight", None),
    samples=lambda draw: [{"x": draw(7, 768), "weight": draw(768)}, {"x": draw(3, 37), "eps": 0.5}],
)
