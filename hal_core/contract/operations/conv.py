"""Convolution in three directions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from hal_core.contract._arguments import as_shape
from hal_core.contract._arrays import Array, DType, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import WIDEN, Form, Rewrite, Steps
from hal_core.contract.operations import _epilogue as epilogue
from hal_core.contract.operations._epilogue import Activation, activate
from hal_core.contract.operations._windows import (
    IMAGE_LAYOUTS,
    LIFT,
    Axes,
    padded_with,
    slide,
    taps,
)
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec, channels_last_order


class Direction(StrEnum):
    """Which of a convolution's three tensors is computed from the other two."""

    FORWARD = "forward"
    BACKWARD_DATA = "backward_data"
    BACKWARD_WEIGHTS = "backward_weights"


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """`y = activation(conv(x, w) + bias + residual)` in 1 to 3 dimensions, or one gradient.

    Axes are always channels-first, whatever the user's layout: x is (N, C, ...), w is
    (O, C / groups, ...), y is (N, O, ...), and strides say how each lies. In the backward
    directions `y` is the given gradient, and there is no epilogue.

    Buffers: forward (x, w, bias, residual, y); backward data (y, w, x); backward weights (x, y, w).
    """

    direction: Direction = Direction.FORWARD
    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    bias: TensorSpec | None = None
    """(O,), contiguous."""
    residual: TensorSpec | None = None
    """Of y's shape."""
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """Zeros before and after each axis; never negative, but may be wider than the kernel."""
    dilation: tuple[int, ...]
    """1 is dense."""
    groups: int = 1
    flip: bool = False
    """True convolution, with the kernel reversed on each spatial axis."""
    activation: Activation | None = None
    constant_weights: bool = False
    """The weights are packed once for many runs, so the cost of packing does not count."""

    version_1_hook = "hal_conv_entries"

    def __post_init__(self) -> None:
        object.__setattr__(self, "direction", Direction(self.direction))

    @property
    def roles(self) -> Mapping[str, Role]:
        *inputs, output = BUFFERS[self.direction]
        return {n: Role.CONSTANT if n == "w" else Role.INPUT for n in inputs} | {
            output: Role.OUTPUT
        }

    @property
    def contract_version(self) -> int:
        return epilogue.version_with(self.activation)

    def reference(self, *inputs: Any) -> Array:
        names = ("stride", "padding", "dilation", "groups", "flip")
        geometry = {name: getattr(self, name) for name in names}
        if self.direction is Direction.BACKWARD_DATA:
            return conv_backward_data(inputs[0], inputs[1], self.x.shape, **geometry)
        if self.direction is Direction.BACKWARD_WEIGHTS:
            return conv_backward_weights(inputs[0], inputs[1], self.w.shape, **geometry)
        x, w, bias, residual = inputs
        return conv(x, w, bias, residual=residual, activation=self.activation, **geometry)

    @property
    def easier_forms(self) -> Sequence[Sequence[Rewrite]]:
        # Widening precedes the epilogue, so that sums are rounded only once.
        return LIFT, UNFLIP, WIDEN, epilogue.epilogue_apart(1), [Rewrite(2, _pad)], IMAGE_LAYOUTS

    @property
    def batched(self) -> tuple[str, ...]:
        return "x", "y", "residual"

    @property
    def packs_once(self) -> bool:
        return self.constant_weights

    @property
    def label(self) -> str:
        return f"conv {self.direction}"


BUFFERS = {
    Direction.FORWARD: ("x", "w", "bias", "residual", "y"),
    Direction.BACKWARD_DATA: ("y", "w", "x"),
    Direction.BACKWARD_WEIGHTS: ("x", "y", "w"),
}


class Shapes:
    """A convolution's checked geometry. Shapes are in the user's order."""

    def __init__(
        self,
        call: Call,
        x_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        layout: Any = "channels_first",
        flip: Any = False,
    ) -> None:
        self._call = call
        self.axes = axes = Axes(call, layout, "x", x_shape)
        if len(w_shape) != len(x_shape):
            raise call.error(f"x has shape {x_shape} and w {w_shape}; they need as many axes.")
        x, w = axes.inner_shape(x_shape), axes.inner_shape(w_shape)
        self.groups = groups = call.integer(groups, "groups")
        if 0 in w[:2] or groups < 1 or w[0] % groups:
            raise call.error(
                f"w has shape {w_shape} and groups is {groups}, but w must have channels, and "
                "groups must be a positive divisor of its output channels."
            )
        if x[1] != w[1] * groups:
            other = "channels_first" if axes.channels_last else "channels_last"
            raise call.error(
                f"x has {x[1]} channels, but w {w_shape} with groups={groups} expects "
                f'{w[1] * groups}. If x is {other.replace("_", "-")}, pass layout="{other}".'
            )
        self.flip = call.flag(flip, "flip") and max(w[2:]) > 1
        self.geometry = slide(call, x[2:], w[2:], stride, padding, dilation)
        self.y_shape = axes.user_shape((x[0], w[0], *self.geometry.sizes))

    def check_like_y(self, name: str, operand: TensorSpec | None) -> None:
        """Check the shape of a residual or a gradient."""
        if operand and operand.shape != self.y_shape:
            raise self._call.error(
                f"{name} has shape {operand.shape}, but this geometry gives an output of shape "
                f"{self.y_shape}."
            )

    def forward(self, dtype: DType, activation: Any, x: TensorSpec, *others: Any) -> Form:
        """Declare a result of this type, and return the form for x, w, bias and residual."""
        call = self._call
        self.check_like_y("residual", others[-1])
        activation = epilogue.as_activation(call, activation)
        y = call.output(self.y_shape, dtype, self.axes.order_like(x))
        fields = {"activation": activation, "constant_weights": call.packs_once}
        return self.form(Direction.FORWARD, x, *others, y, **fields)

    def form(self, direction: Direction, *operands: TensorSpec | None, **fields: Any) -> Form:
        """Return the form for operands that are in the order of the problem's buffers."""
        if not self.y_shape[0] or not self._call.outputs[0].size:
            return epilogue.empty_sum()
        given = [spec and (spec if spec.ndim == 1 else self.axes.inner(spec)) for spec in operands]
        staged = [s and (s.contiguous() if s.ndim == 1 else s.forwards()) for s in given]
        fields.update(zip(BUFFERS[direction], staged, strict=True))
        fields["stride"], fields["padding"], fields["dilation"], _ = self.geometry
        problem = ConvProblem(direction=direction, groups=self.groups, flip=self.flip, **fields)
        return Form(problem, staged, given)


def _forward(
    call: Call,
    x: TensorSpec,
    w: TensorSpec,
    bias: TensorSpec | None = None,
    *,
    residual: TensorSpec | None = None,
    activation: Any = None,
    **geometry: Any,
) -> Form:
    shapes = Shapes(call, x.shape, w.shape, **geometry)
    dtype = call.common_float(x=x, w=w, residual=residual)
    epilogue.check_bias(call, bias, w.shape[0], dtype)
    return shapes.forward(dtype, activation, x, w, bias, residual)


def _backward_data(
    call: Call, dy: TensorSpec, w: TensorSpec, x_shape: Any, **geometry: Any
) -> Form:
    x_shape = as_shape(x_shape, f"{call.name}: x_shape")
    shapes = Shapes(call, x_shape, w.shape, **geometry)
    shapes.check_like_y("dy", dy)
    dx = call.output(x_shape, call.common_float(dy=dy, w=w), shapes.axes.order_like(dy))
    return shapes.form(Direction.BACKWARD_DATA, dy, w, dx)


def _backward_weights(
    call: Call, x: TensorSpec, dy: TensorSpec, w_shape: Any, **geometry: Any
) -> Form:
    w_shape = as_shape(w_shape, f"{call.name}: w_shape")
    shapes = Shapes(call, x.shape, w_shape, **geometry)
    shapes.check_like_y("dy", dy)
    dw = call.output(w_shape, call.common_float(x=x, dy=dy), shapes.axes.order_like(x))
    return shapes.form(Direction.BACKWARD_WEIGHTS, x, dy, dw)


_X, _W, _Y = (2, 8, 9, 7), (16, 8, 3, 3), (2, 16, 7, 5)
CONV = Operation(
    name="conv",
    describe=_forward,
    inputs=("x", "w", "bias", "residual"),
    samples=lambda draw: [{"x": draw(*_X), "w": draw(*_W), "bias": draw(_W[0])}],
)
CONV_BACKWARD_DATA = Operation(
    name="conv_backward_data",
    describe=_backward_data,
    inputs=("dy", "w"),
    samples=lambda draw: [{"dy": draw(*_Y), "w": draw(*_W), "x_shape": _X}],
)
CONV_BACKWARD_WEIGHTS = Operation(
    name="conv_backward_weights",
    describe=_backward_weights,
    inputs=("x", "dy"),
    samples=lambda draw: [{"x": draw(*_X), "dy": draw(*_Y), "w_shape": _W}],
)


def _unflip(problem: ConvProblem) -> Form | None:
    if not problem.flip:
        return None
    w, number = problem.w, list(problem.roles).index("w")
    last = sum((size - 1) * stride for size, stride in zip(w.shape[2:], w.strides[2:], strict=True))
    strides = (*w.strides[:2], *(-stride for stride in w.strides[2:]))
    inner = replace(problem, w=w.densified(), flip=False)

    def steps(steps: Steps, *places: Any) -> None:
        flipped = places[number].view(w.shape, strides, last)
        steps.solve([*places[:number], flipped, *places[number + 1 :]], inner.operands)

    return Form(inner, steps=steps, name="flip")


UNFLIP = [Rewrite(0.5, _unflip)]


def _pad(problem: ConvProblem) -> Form | None:
    if not any(itertools.chain(*problem.padding)):
        return None
    x, number = problem.x, list(problem.roles).index("x")
    sizes = [size + sum(pair) for size, pair in zip(x.shape[2:], problem.padding, strict=True)]
    order = channels_last_order(x.ndim) if x.is_channels_last else range(x.ndim)
    padded = replace(x, shape=(*x.shape[:2], *sizes)).densified(order)
    first = sum(p[0] * step for p, step in zip(problem.padding, padded.strides[2:], strict=True))

    def steps(steps: Steps, *places: Any) -> None:
        whole = steps.temporary(padded)
        inside = whole.view(x.shape, padded.strides, first)
        if "x" not in problem.outputs:
            steps.clear(whole)
            steps.call("copy", places[number], out=inside)
        steps.solve([*places[:number], whole, *places[number + 1 :]])
        if "x" in problem.outputs:
            steps.call("copy", inside, out=places[number])

    return Form(replace(problem, x=padded, padding=((0, 0),) * len(sizes)), steps=steps, name="pad")


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    flip: bool = False,
    residual: Array | None = None,
    activation: Activation | str | None = None,
) -> Array:
    """Return `activation(conv(x, w) + bias + residual)`."""
    padded, w = padded_with(wide(x), padding), wide(_flipped(w, flip))
    sizes = [
        (size - (width - 1) * gap - 1) // step + 1
        for size, width, gap, step in zip(
            padded.shape[2:], w.shape[2:], dilation, stride, strict=True
        )
    ]
    y = np.zeros((x.shape[0], w.shape[0], *sizes))
    if _has_more_taps(w.shape, y.shape):
        for place, window in taps(sizes, w.shape[2:], dilation, stride):
            sums = _rows(w, groups) @ _grouped(padded[window], groups).reshape(
                len(y), groups, -1, 1
            )
            y[place] = sums.reshape(y.shape[:2])
    else:
        for tap, window in taps(w.shape[2:], sizes, stride, dilation):
            y += (_filters(w[tap], groups) @ _grouped(padded[window], groups)).reshape(y.shape)
    if bias is not None:
        y += wide(bias).reshape(-1, *[1] * len(sizes))
    if residual is not None:
        y += wide(residual)
    return activate(y, activation)


def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """Return the gradient of a convolution with respect to its input."""
    padded, w = padded_with(np.zeros(x_shape), padding), wide(_flipped(w, flip))
    if _has_more_taps(w.shape, dy.shape):
        for place, window in taps(dy.shape[2:], w.shape[2:], dilation, stride):
            share = wide(dy[place]).reshape(len(dy), groups, 1, -1) @ _rows(w, groups)
            padded[window] += share.reshape(padded[window].shape)
    else:
        gradient = _grouped(wide(dy), groups)
        for tap, window in taps(w.shape[2:], dy.shape[2:], stride, dilation):
            share = _filters(w[tap], groups).swapaxes(1, 2) @ gradient
            padded[window] += share.reshape(padded[window].shape)
    inner = [
        slice(before, before + size) for (before, _), size in zip(padding, x_shape[2:], strict=True)
    ]
    return padded[(slice(None), slice(None), *inner)]


def conv_backward_weights(
    x: Array,
    dy: Array,
    w_shape: Sequence[int],
    *,
    stride: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """Return the gradient of a convolution with respect to its weights."""
    padded, gradient = padded_with(wide(x), padding), _grouped(wide(dy), groups)
    dw = np.zeros(w_shape)
    if _has_more_taps(w_shape, dy.shape):
        for place, window in taps(dy.shape[2:], w_shape[2:], dilation, stride):
            met = padded[window].reshape(len(x), groups, -1).swapaxes(0, 1)
            dw += (wide(dy[place]).T.reshape(groups, -1, len(x)) @ met).reshape(w_shape)
    else:
        for tap, window in taps(w_shape[2:], dy.shape[2:], stride, dilation):
            products = gradient @ _grouped(padded[window], groups).swapaxes(2, 3)
            dw[tap] = products.sum(axis=0).reshape(w_shape[:2])
    return _flipped(dw, flip)


def _flipped(w: Array, flip: bool) -> Array:
    return np.flip(w, tuple(range(2, w.ndim))) if flip else w


def _has_more_taps(w_shape: Sequence[int], y_shape: Sequence[int]) -> bool:
    """Say whether a loop over the output's places is shorter than one over the kernel's.

    The two are mirror images, so `taps` serves both, with stride and dilation exchanged.
    """
    return y_shape[0] > 0 and math.prod(w_shape[2:]) > math.prod(y_shape[2:])


def _rows(w: Array, groups: int) -> Array:
    """(O, C / groups, ...) as (groups, O / groups, all else)."""
    return w.reshape(groups, len(w) // groups, -1)


def _grouped(x: Array, groups: int) -> Array:
    """(N, C, ...) as (N, groups, C / groups, places)."""
    shape = (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return np.ascontiguousarray(x).reshape(shape)


def _filters(tap: Array, groups: int) -> Array:
    """(O, C / groups) as (groups, O / groups, C / groups)."""
    return np.ascontiguousarray(tap).reshape(groups, -1, tap.shape[1])
