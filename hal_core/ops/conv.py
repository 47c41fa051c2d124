"""Convolution in three directions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from hal_core.contract import ConvProblem, Direction, Options, TensorSpec
from hal_core.ops import checks
from hal_core.ops.dispatch import Call, Operand, Operator
from hal_core.ops.geometry import Axes, Geometry, Padding, Sizes, slide
from hal_core.ops.task import Task
from hal_core.runtime.layout import Layout, as_flag, as_integer, as_shape
from hal_core.runtime.stream import Stream
from hal_core.runtime.tensor import Tensor


def conv(
    x: Operand,
    w: Operand,
    bias: Operand | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    residual: Operand | None = None,
    activation: str | None = None,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return `activation(conv(x, w) + bias + residual)`, in 1 to 3 dimensions by x's rank.

    It is a cross-correlation unless `flip`. The output lies in memory as x does.
    """
    parameters = (activation, stride, padding, dilation, groups, layout, flip)
    return _FORWARD.run((x, w, bias, residual), parameters, out, stream)


def conv_backward_data(
    dy: Operand,
    w: Operand,
    x_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of a convolution's input, given that of its output."""
    parameters = (x_shape, stride, padding, dilation, groups, layout, flip)
    return _BACKWARD_DATA.run((dy, w), parameters, out, stream)


def conv_backward_weights(
    x: Operand,
    dy: Operand,
    w_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    out: Operand | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """Return the gradient of a convolution's weights, given that of its output."""
    parameters = (w_shape, stride, padding, dilation, groups, layout, flip)
    return _BACKWARD_WEIGHTS.run((x, dy), parameters, out, stream)


def conv_output_shape(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
) -> tuple[int, ...]:
    """Return the shape of a convolution's output. It needs no device."""
    call = Call("conv_output_shape", None, Options())
    shapes = as_shape(x_shape, "x_shape"), as_shape(w_shape, "w_shape")
    return Shapes(call, *shapes, stride, padding, dilation, groups, layout, flip).y_shape


class Shapes:
    """A convolution's checked geometry. Shapes are in the user's order."""

    def __init__(
        self,
        call: Call,
        x_shape: tuple[int, ...],
        w_shape: tuple[int, ...],
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        layout: Any,
        flip: Any,
    ) -> None:
        self._call = call
        self.axes = axes = Axes(call, layout, "x", x_shape)
        if len(w_shape) != len(x_shape):
            raise call.error(f"x has shape {x_shape} and w {w_shape}; they need as many axes.")
        x, w = axes.inner_shape(x_shape), axes.inner_shape(w_shape)
        self.groups = groups = as_integer(groups, f"{call.name}: groups")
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
        self.flip = as_flag(flip, f"{call.name}: flip") and max(w[2:]) > 1
        self.geometry: Geometry = slide(call, x[2:], w[2:], stride, padding, dilation)
        self.y_shape = axes.user_shape((x[0], w[0], *self.geometry.sizes))

    def check_like_y(self, name: str, operand: Layout | None) -> None:
        """Check the shape of a residual or a gradient."""
        if operand is not None and operand.spec.shape != self.y_shape:
            raise self._call.error(
                f"{name} has shape {operand.spec.shape}, but this geometry gives an output of "
                f"shape {self.y_shape}."
            )

    def task(self, output: Layout, operands: dict[str, Layout | None], **fields: Any) -> Task:
        """Return the task for operands that are named and ordered as the problem has them."""
        if not output.nbytes:
            return Task(output)
        given: dict[str, TensorSpec | None] = {
            name: None
            if layout is None
            else layout.spec
            if name == "bias"
            else self.axes.spec(layout)
            for name, layout in operands.items()
        }
        if not self.y_shape[0]:
            return Task(output, shortcut=functools.partial(checks.empty_sum, list(given.values())))
        staged = {
            name: checks.contiguous(spec) if name == "bias" else checks.forwards(spec)
            for name, spec in given.items()
        }
        problem = ConvProblem(
            **staged,
            **fields,
            stride=self.geometry.stride,
            padding=self.geometry.padding,
            dilation=self.geometry.dilation,
            groups=self.groups,
            flip=self.flip,
            options=self._call.options,
        )
        return Task(output, problem, tuple(given.values()), tuple(staged.values()))


def describe_forward(
    call: Call,
    x: Layout,
    w: Layout,
    bias: Layout | None,
    residual: Layout | None,
    activation: Any,
    *geometry: Any,
    constant_weights: bool = False,
) -> Task:
    """Check a forward convolution."""
    shapes = Shapes(call, x.spec.shape, w.spec.shape, *geometry)
    dtype = checks.common_float(call, x=x, w=w, residual=residual)
    checks.check_bias(call, bias, w.spec.shape[0], dtype)
    shapes.check_like_y("residual", residual)
    activation = checks.as_activation(call, activation)
    y = checks.output_of(call, x, shapes.y_shape, dtype, shapes.axes.order_like(x))
    operands = {"x": x, "w": w, "bias": bias, "residual": residual, "y": y}
    return shapes.task(y, operands, activation=activation, constant_weights=constant_weights)


def _describe_backward_data(
    call: Call, dy: Layout, w: Layout, x_shape: Any, *geometry: Any
) -> Task:
    x_shape = as_shape(x_shape, f"{call.name}: x_shape")
    shapes = Shapes(call, x_shape, w.spec.shape, *geometry)
    shapes.check_like_y("dy", dy)
    dtype = checks.common_float(call, dy=dy, w=w)
    dx = checks.output_of(call, dy, x_shape, dtype, shapes.axes.order_like(dy))
    return shapes.task(dx, {"y": dy, "w": w, "x": dx}, direction=Direction.BACKWARD_DATA)


def _describe_backward_weights(
    call: Call, x: Layout, dy: Layout, w_shape: Any, *geometry: Any
) -> Task:
    w_shape = as_shape(w_shape, f"{call.name}: w_shape")
    shapes = Shapes(call, x.spec.shape, w_shape, *geometry)
    shapes.check_like_y("dy", dy)
    dtype = checks.common_float(call, x=x, dy=dy)
    dw = checks.output_of(call, x, w_shape, dtype, shapes.axes.order_like(x))
    return shapes.task(dw, {"x": x, "y": dy, "w": dw}, direction=Direction.BACKWARD_WEIGHTS)


FORWARD_INPUTS = ("x", "w", "bias", "residual")
_FORWARD = Operator("conv", describe_forward, FORWARD_INPUTS, optional=FORWARD_INPUTS[2:])
_BACKWARD_DATA = Operator("conv_backward_data", _describe_backward_data, ("dy", "w"))
_BACKWARD_WEIGHTS = Operator("conv_backward_weights", _describe_backward_weights, ("x", "dy"))
