"""Convolutions to try: odd ones, and the shapes for which backends keep special entries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hal_core as hal
from hal_core.contract import Activation, Direction, Options
from hal_core.contract.operations.conv import BUFFERS
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.operands import DENSE, Layout, Operand
from hal_core.testing.conformance.subject import Subject

_CALLS = {
    Direction.FORWARD: ("conv", None),
    Direction.BACKWARD_DATA: ("conv_backward_data", "x_shape"),
    Direction.BACKWARD_WEIGHTS: ("conv_backward_weights", "w_shape"),
}


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes of one convolution."""

    batch: int
    channels: int
    filters: int
    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    flip: bool = False

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of x, w and y."""
        axes = zip(self.sizes, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        made = [
            (size + sum(pads) - (taps - 1) * gap - 1) // step + 1
            for size, taps, step, pads, gap in axes
        ]
        return {
            "x": (self.batch, self.channels, *self.sizes),
            "w": (self.filters, self.channels // self.groups, *self.kernel),
            "y": (self.batch, self.filters, *made),
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that problems and the public API share."""
        names = ("stride", "padding", "dilation", "groups", "flip")
        return {name: getattr(self, name) for name in names}


def regular(
    batch: int,
    channels: int,
    filters: int,
    sizes: Sequence[int],
    kernel: int,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    padded: bool = True,
) -> Geometry:
    """Return a geometry that is alike on all axes, as in most networks."""
    pad, rank = kernel // 2 * dilation * padded, len(sizes)
    return Geometry(
        batch=batch,
        channels=channels,
        filters=filters,
        sizes=tuple(sizes),
        kernel=(kernel,) * rank,
        stride=(stride,) * rank,
        padding=((pad, pad),) * rank,
        dilation=(dilation,) * rank,
        groups=groups,
    )


def odd(subject: Subject, rank: int) -> Geometry:
    """Draw a small geometry in which nothing is round or symmetric."""
    groups = subject.pick([1, 1, 2, 3])
    kernel = tuple(subject.between(1, 4 if rank < 3 else 3) for _ in range(rank))
    dilation = tuple(subject.pick([1, 1, 2, 3]) for _ in kernel)
    padding = tuple((subject.between(0, taps + 1), subject.between(0, taps)) for taps in kernel)
    sizes = tuple(
        max(1, (taps - 1) * gap + 1 - sum(pads)) + subject.between(0, (40, 10, 5)[rank - 1])
        for taps, gap, pads in zip(kernel, dilation, padding, strict=True)
    )
    return Geometry(
        batch=subject.between(1, 3),
        channels=groups * subject.pick([1, 2, 3, 5, 9]),
        filters=groups * subject.pick([1, 2, 3, 7, 17]),
        sizes=sizes,
        kernel=kernel,
        stride=tuple(subject.pick([1, 1, 2, 3]) for _ in kernel),
        padding=padding,
        dilation=dilation,
        groups=groups,
        flip=subject.chance(0.3),
    )


def realistic(subject: Subject) -> list[Geometry]:
    """Draw one geometry from each family of layers that networks are made of."""
    pick, between = subject.pick, subject.between

    def layer(
        channels: int, filters: int, least: int, kernel: int, rank: int = 2, **rest: Any
    ) -> Geometry:
        sizes = [between(least, 2 * least) for _ in range(rank)]
        return regular(between(1, 3), channels, filters, sizes, kernel, **rest)

    def wide() -> int:
        return pick([32, 64, 64, 128])

    def ragged() -> int:
        return pick([17, 24, 40, 50, 72])

    depth, groups = pick([32, 48, 96, 144]), pick([2, 4, 8])
    common = [
        layer(wide(), wide(), 7, 1),
        layer(64, pick([32, 64]), 14, 3),
        layer(depth, depth, 7, 3, groups=depth, stride=pick([1, 2])),
        layer(3, 64, 20, 7, stride=2) if subject.chance() else layer(3, 32, 20, 3, stride=2),
        layer(ragged(), ragged(), 9, 3, padded=subject.chance()),
        layer(16, 32, 8, 3, dilation=2),
    ]
    rarer: list[Callable[[], Geometry]] = [
        lambda: layer(wide(), wide(), 7, pick([1, 3]), stride=2),
        lambda: layer(ragged(), pick([24, 100, 200]), 7, 1),
        lambda: layer(groups * pick([4, 16]), groups * pick([4, 16]), 7, 3, groups=groups),
        lambda: layer(depth - 5, depth - 5, 7, pick([3, 5]), groups=depth - 5),
        lambda: layer(16, 32, 7, pick([3, 7]), groups=16),
        lambda: layer(wide(), 32, 40, pick([3, 5]), rank=1),
        lambda: layer(16, 32, 4, 3, rank=3, stride=pick([1, 2])),
        lambda: layer(pick([1, 3, 4]), pick([16, 24]), 12, 5),
        lambda: layer(pick([256, 520]), 64, 3, pick([1, 3])),
        lambda: replace(layer(32, 32, 8, 3, stride=pick([1, 2])), padding=((0, 1), (1, 2))),
        lambda: replace(layer(32, 32, 14, 3), flip=True),
    ]
    chosen = subject.random.permutation(len(rarer))[: len(rarer) if subject.thorough else 2]
    return common + [rarer[index]() for index in chosen]


def conv_case(
    geometry: Geometry,
    direction: Direction,
    dtype: str,
    values: dict[str, Any],
    layout: Callable[[], Layout],
    *,
    bias_type: str | None = None,
    options: Options | None = None,
    constant_weights: bool = False,
    **settings: Any,
) -> Case:
    """Make a case from its inputs' values. `layout` is asked once for each operand."""
    *inputs, output = BUFFERS[direction]
    operands: dict[str, Operand | None] = dict.fromkeys(inputs)
    for name, array in values.items():
        if name == "bias":
            operands[name] = Operand.of(array, bias_type or dtype, DENSE)
        else:
            operands[name] = Operand.of(array, dtype, layout())
    operands[output] = Operand.output(geometry.shapes[output], dtype, layout())
    return Case(
        operation=_CALLS[direction][0],
        operands=operands,
        settings=geometry.settings | settings,
        options=options or Options(),
        shape_argument=_CALLS[direction][1],
        layer=_as_layer if constant_weights else None,
    )


def _as_layer(x: Any, residual: Any, out: Any, **rest: Any) -> tuple[Any, dict[str, Any]]:
    return hal.Conv(**rest), {"x": x, "residual": residual, "out": out}


def random_inputs(subject: Subject, geometry: Geometry, direction: Direction) -> dict[str, Any]:
    """Draw the two inputs, scaled so that the result is of the order of 1."""
    shapes = geometry.shapes
    first, second, output = (name for name in BUFFERS[direction] if name in shapes)
    products = math.prod(shapes["y"]) * math.prod(shapes["w"][1:])
    terms = max(1, products / math.prod(shapes[output]))
    return {
        first: subject.random.standard_normal(shapes[first]),
        second: subject.random.standard_normal(shapes[second]) * 0.6 / math.sqrt(terms),
    }


def random_case(
    subject: Subject,
    geometry: Geometry,
    direction: Direction,
    dtype: str,
    layout: Callable[[], Layout],
    *,
    activation: Activation | None = None,
    constant_weights: bool = False,
) -> Case:
    """Draw the data, and in the forward direction a bias and a residual too."""
    values = random_inputs(subject, geometry, direction)
    settings: dict[str, Any] = {}
    if direction is Direction.FORWARD:
        if subject.chance(0.7):
            values["bias"] = subject.random.standard_normal(geometry.filters) * 0.4
        if subject.chance(0.4):
            values["residual"] = subject.random.standard_normal(geometry.shapes["y"]) * 0.4
        values["w"] *= activation_scale(activation)
        settings = {
            "activation": activation,
            "constant_weights": constant_weights,
            "bias_type": bias_type(subject, dtype),
        }
    options = Options(allow_tf32=dtype == "float32" and subject.chance())
    return conv_case(geometry, direction, dtype, values, layout, options=options, **settings)


def activation_scale(activation: Activation | None) -> float:
    """Return how much larger than 1 the values must be to reach all the activation's bends."""
    return 6.0 if activation in (Activation.RELU6, Activation.HARDSWISH) else 1.0


def bias_type(subject: Subject, dtype: str) -> str:
    """Draw one of the types that a bias may have."""
    return subject.pick([dtype, "float32"]) if dtype.endswith("16") else dtype
