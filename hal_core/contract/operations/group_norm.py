"""Group norm."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arrays import Array
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import WIDEN, Form, Rewrite, Steps
from hal_core.contract.operations._windows import IMAGE_LAYOUTS, Axes
from hal_core.contract.operations.norm import ROLES, checked_eps, normalise, normalised
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


@dataclass(frozen=True, kw_only=True)
class GroupNormProblem(Problem):
    """Layer norm over each sample's groups of channels, with a weight and a bias for each channel.

    x and y are (batch, channels, places), each contiguous or channels-last. The weight and the bias
    are as in NormProblem. Buffers: (x, weight, bias, y).
    """

    x: TensorSpec
    weight: TensorSpec | None = None
    bias: TensorSpec | None = None
    y: TensorSpec
    groups: int
    eps: float

    @property
    def roles(self) -> Mapping[str, Role]:
        return ROLES

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "y"

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        return WIDEN, IMAGE_LAYOUTS

    def reference(self, *inputs: Any) -> Array:
        pairs = zip(inputs, self._grouped_shapes, strict=False)
        grouped: Any = (None if array is None else array.reshape(shape) for array, shape in pairs)
        return normalised(*grouped, axis=(2, 3), eps=self.eps, centred=True).reshape(self.y.shape)

    def decompose(self, steps: Steps, *places: Any) -> None:
        pairs = zip(places, self._grouped_shapes, strict=True)
        grouped = (place and place.reshaped(*shape) for place, shape in pairs)
        normalise(steps, *grouped, axis=(2, 3), eps=self.eps, centred=True)

    @property
    def _grouped_shapes(self) -> list[tuple[int, ...]]:
        batch, channels, places = self.x.shape
        groups = self.groups, channels // self.groups
        return [(batch, *groups, places), (*groups, 1), (*groups, 1), (batch, *groups, places)]


def _describe(
    call: Call,
    x: TensorSpec,
    groups: Any,
    weight: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    *,
    eps: Any = 1e-5,
    layout: Any = "channels_first",
) -> Form:
    dtype, groups = call.common_float(x=x), call.integer(groups, "groups")
    flat = x.ndim == 2  # No spatial axes, so both layouts mean the same.
    axes = Axes(call, layout, "x", (*x.shape, 1) if flat else x.shape)
    y = call.output(x.shape, dtype, None if flat else axes.order_like(x))
    source, target = (spec if flat else axes.inner(spec) for spec in (x, y))
    batch, channels, *sizes = source.shape
    if groups < 1 or channels % groups:
        raise call.error(
            f"groups is {groups}, but must divide the {channels} channels of {x.shape}."
        )
    eps = checked_eps(call, eps, dtype, (channels,), weight=weight, bias=bias)
    given = source, weight, bias, target
    staged = [s and (s if s.ndim > 1 and s.is_channels_last else s.contiguous()) for s in given]
    shapes = (batch, channels, math.prod(sizes)), (channels,), (channels,)
    triples = zip(ROLES, staged, (*shapes, shapes[0]), strict=True)
    specs: Any = {name: spec and spec.reshaped(shape) for name, spec, shape in triples}
    return Form(GroupNormProblem(**specs, groups=groups, eps=eps), staged, given)


GROUP_NORM = Operation(
    name="group_norm",
    describe=_describe,
    inputs=("x", "weight", "bias"),
    samples=lambda draw: [
        {"x": draw(2, 12, 5, 7), "groups": 3, "weight": draw(12), "bias": draw(12)},
        {"x": draw(2, 9, 8), "groups": 2, "weight": draw(8), "layout": "channels_last"},
    ],
)
