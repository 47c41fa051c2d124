"""The bias, residual and activation that may follow a product."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Any

from hal_core.contract._arrays import Array, DType, is_half, np, wide
from hal_core.contract.calls import Call
from hal_core.contract.forms import Form, Place, Rewrite, Steps
from hal_core.contract.specs import TensorSpec


class Activation(StrEnum):
    """A function applied to each element. `gelu` is the exact one, by erf."""

    RELU = "relu"
    RELU6 = "relu6"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    SILU = "silu"
    GELU = "gelu"
    HARDSWISH = "hardswish"
    GELU_TANH = "gelu_tanh"
    """Since contract version 2."""


def activate(x: Array, activation: Activation | str | None) -> Array:
    """Apply an activation; None leaves the values as they are."""
    x = wide(x)
    if activation is None:
        return x
    with np.errstate(all="ignore"):
        match Activation(activation):
            case Activation.RELU:
                result = np.maximum(x, 0)
            case Activation.RELU6:
                result = np.clip(x, 0, 6)
            case Activation.SIGMOID:
                result = 1 / (1 + np.exp(-x))
            case Activation.TANH:
                result = np.tanh(x)
            case Activation.SILU:
                result = x / (1 + np.exp(-x))
            case Activation.GELU:
                result = x / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
            case Activation.GELU_TANH:
                result = x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
            case Activation.HARDSWISH:
                result = x * np.clip(x + 3, 0, 6) / 6
    return np.asarray(result)


def version_with(activation: Activation | None) -> int:
    """Return the oldest contract that has an activation."""
    return 2 if activation == Activation.GELU_TANH else 1


def as_activation(call: Call, name: Any, *, optional: bool = True) -> Activation | None:
    """Return the activation of this name."""
    if name is None and optional:
        return None
    if isinstance(name, str) and name.lower() in list(Activation):
        return Activation(name.lower())
    raise call.error(f"the activation is {name!r}, but must be one of: {', '.join(Activation)}.")


def check_bias(call: Call, bias: TensorSpec | None, size: int, dtype: DType) -> None:
    """Check a bias that may be absent."""
    if bias and bias.shape != (size,):
        raise call.error(f"bias has shape {bias.shape}, but must have {(size,)}.")
    allowed = [dtype.name, "float32"] if is_half(dtype) else [dtype.name]
    if bias and bias.dtype.name not in allowed:
        raise call.error(f"bias is {bias.dtype.name}, but must be {' or '.join(allowed)}.")


def epilogue_apart(axis: int) -> list[Rewrite]:
    """Return the rewrites that do the epilogue separately, given y's axis that has the bias."""

    def apply(problem: Any, name: str, fields: tuple[str, ...]) -> Form | None:
        apart = [field for field in fields if getattr(problem, field, None) is not None]
        if not apart or ("bias" in fields and "bias" not in apart):
            return None

        def steps(steps: Steps, *places: Any) -> None:
            named = dict(zip(problem.roles, places, strict=True))
            taken = {field: named.get(field, problem.activation) for field in apart}
            steps.solve([None if field in apart else place for field, place in named.items()])
            _add_epilogue(steps, places[-1], axis, **taken)

        return Form(replace(problem, **dict.fromkeys(apart)), steps=steps, name=name)

    rest = "residual", "activation"
    return [
        Rewrite(1.3, partial(apply, name="epilogue", fields=rest)),
        Rewrite(1.8, partial(apply, name="bias+epilogue", fields=("bias", *rest))),
    ]


def empty_sum(activation: Activation | None = None, given: Any = ()) -> Form:
    """Return the form of a sum without terms. With four operands, the third is a bias."""

    def steps(steps: Steps, *places: Any) -> None:
        total = steps.temporary(places[-1].spec.densified())
        steps.clear(total)
        bias = places[2] if len(places) == 4 else None
        _add_epilogue(steps, total, total.spec.ndim - 1, bias, None, activation)
        steps.call("copy", total, out=places[-1])

    return Form(None, given=given, steps=steps, name="empty_sum")


def _add_epilogue(
    steps: Steps,
    y: Place,
    axis: int,
    bias: Place | None = None,
    residual: Place | None = None,
    activation: Activation | None = None,
) -> None:
    if bias is not None:
        if bias.spec.dtype != y.spec.dtype:
            bias = steps.call("copy", bias, y.spec.dtype)
        strides = [bias.spec.strides[0] * (other == axis) for other in range(y.spec.ndim)]
        steps.call("add", y, bias.view(y.spec.shape, strides), out=y)
    if residual is not None:
        steps.call("add", y, residual, out=y)
    if activation is not None:
        steps.call("activate", y, activation, out=y)
