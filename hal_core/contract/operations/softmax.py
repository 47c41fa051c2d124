"""Softmax, log-softmax and their backward pass."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hal_core.contract._arrays import Array, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec, dense_strides


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem(Problem):
    """Softmax along axis 1 of contiguous (outer, length, inner) operands.

    A row that holds NaN or +inf, or only -inf, becomes all NaN. With `dy` it is the backward
    pass: `x` is then the forward pass's result, and `y` receives the gradient.

    Buffers: (x, dy, y).
    """

    x: TensorSpec
    dy: TensorSpec | None = None
    y: TensorSpec
    log: bool = False

    version_1_hook = "hal_softmax_entries"

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "dy": Role.INPUT, "y": Role.OUTPUT}

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return [dict.fromkeys(self.roles, 0)]

    def reference(self, *inputs: Any) -> Array:
        if self.dy is None:
            return softmax(inputs[0], 1, log=self.log)
        return softmax_backward(inputs[0], inputs[1], 1, log=self.log)


def _describe(call: Call, axis: Any, log: Any, **inputs: TensorSpec) -> Form:
    dtype, x, dy = call.common_float(**inputs), next(iter(inputs.values())), inputs.get("dy")
    shape, order = x.shape, x.order
    axis, log = call.axis(axis, shape), call.flag(log, "log")
    if dy and dy.shape != shape:
        raise call.error(f"y has shape {shape}, but dy has {dy.shape}.")
    y = call.output(shape, dtype, order)
    staged = [s and (s if s.is_dense(order) else s.densified(order)) for s in (x, dy, y)]
    sizes, place = [shape[other] for other in order], order.index(axis)
    folded = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    specs: Any = [s and replace(s, shape=folded, strides=dense_strides(folded)) for s in staged]
    return Form(SoftmaxProblem(x=specs[0], dy=specs[1], y=specs[2], log=log), staged)


SOFTMAX = Operation(
    name="softmax",
    describe=lambda call, x, axis=-1: _describe(call, axis, False, x=x),
    inputs=("x", None),
    samples=lambda draw: [{"x": draw(3, 37, 5), "axis": 1}],
)
LOG_SOFTMAX = replace(
    SOFTMAX, name="log_softmax", describe=lambda call, x, axis=-1: _describe(call, axis, True, x=x)
)
SOFTMAX_BACKWARD = Operation(
    name="softmax_backward",
    describe=lambda call, y, dy, axis=-1, *, log=False: _describe(call, axis, log, y=y, dy=dy),
    inputs=("y", "dy"),
    samples=lambda draw: [{"y": draw(5, 37), "dy": draw(5, 37)}],
)


def softmax(x: Array, axis: int = -1, *, log: bool = False) -> Array:
    """Return softmax, or its logarithm."""
    x = wide(x)
    with np.errstate(all="ignore"):
        shifted = x - x.max(axis, keepdims=True)
        terms = np.exp(shifted)
        if not log:
            return np.asarray(terms / terms.sum(axis, keepdims=True))
        # One peak's term of 1 is left out, or it would swamp a near-certain class's small result.
        peaks = shifted == 0
        ties = peaks.sum(axis, keepdims=True) - 1
        return np.asarray(
            shifted - np.log1p(np.where(peaks, 0, terms).sum(axis, keepdims=True) + ties)
        )


def softmax_backward(y: Array, dy: Array, axis: int = -1, *, log: bool = False) -> Array:
    """Return the gradient of softmax's input, from its result `y`."""
    y, dy = wide(y), wide(dy)
    if log:
        return np.asarray(dy - np.exp(y) * dy.sum(axis, keepdims=True))
    return np.asarray(y * (dy - (dy * y).sum(axis, keepdims=True)))
