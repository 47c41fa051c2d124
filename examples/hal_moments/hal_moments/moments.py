"""The definition, which is all that the core, the simulator and the conformance suite know."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hal_core.contract import Call, Form, Operation, Place, Problem, Role, Steps, TensorSpec


@dataclass(frozen=True, kw_only=True)
class MomentsProblem(Problem):
    """The mean and variance of each row of contiguous (rows, length), as two of (rows, 1)."""

    x: TensorSpec
    mean: TensorSpec
    variance: TensorSpec
    correction: int = 0

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "mean": Role.OUTPUT, "variance": Role.OUTPUT}

    @property
    def batched(self) -> tuple[str, ...]:
        return ("x", "mean", "variance")

    def reference(self, x: Any) -> tuple[Any, Any]:
        x = x.astype("float64")
        return x.mean(1, keepdims=True), x.var(1, ddof=self.correction, keepdims=True)

    def decompose(self, steps: Steps, x: Place, mean: Place, variance: Place) -> None:
        rows, length = x.spec.shape

        def average(place: Place) -> Place:
            """Pooling wants (batch, channels, width)."""
            pooled = steps.call(
                "avg_pool", place.view((rows, 1, length), (length, length, 1)), length
            )
            return pooled.view((rows, 1), (1, 1))

        if x.spec.dtype.itemsize < 4:  # Half precision is computed in float32, and rounded once.
            x = steps.call("copy", x, "float32")
        centre = average(x)
        steps.call("copy", centre, out=mean)
        distance = steps.call("add", x, steps.call("multiply", centre, scalar=-1))
        spread = average(steps.call("multiply", distance, distance, out=distance))
        steps.call("multiply", spread, scalar=length / (length - self.correction), out=spread)
        steps.call("copy", spread, out=variance)


def describe(call: Call, x: TensorSpec, correction: int = 0) -> Form:
    """Return the mean and the variance along the last axis.

    Args:
        x: Floating-point data, with any strides.
        correction: The squares are divided by the length less this: 1 for a sample's variance.
    """
    dtype, correction = call.common_float(x=x), call.integer(correction, "correction")
    if not x.shape or not 0 <= correction < x.shape[-1]:
        raise call.error(
            f"x has shape {x.shape}, but its last axis must be over {correction} long."
        )
    outputs = [call.output(x.shape[:-1], dtype) for _ in ("mean", "variance")]
    # The core copies an operand that does not lie as it is staged, so entries see one layout.
    staged = [spec.contiguous() for spec in (x, *outputs)]
    rows = math.prod(x.shape[:-1])
    mean, variance = (spec.reshaped((rows, 1)) for spec in staged[1:])
    x = staged[0].reshaped((rows, x.shape[-1]))
    return Form(MomentsProblem(x=x, mean=mean, variance=variance, correction=correction), staged)


MOMENTS = Operation(
    name="moments",
    describe=describe,
    inputs=("x",),
    samples=lambda draw: [{"x": draw(3, 5, 37)}, {"x": draw(4, 300) + 1, "correction": 1}],
)
