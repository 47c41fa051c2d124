"""Resampling images, as PyTorch's `interpolate` does without antialiasing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hal_core.contract._arguments import as_shape
from hal_core.contract._arrays import Array, DType, as_dtype, np, wide
from hal_core.contract.calls import Call, Operation
from hal_core.contract.expression import Value, expression_of, trace
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations._windows import Axes
from hal_core.contract.operations.pad import index_room, take
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec

_CUBIC_SLOPE = -0.75


def _near(distance: Any) -> Any:
    return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _far(distance: Any) -> Any:
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE


_WEIGHTS: dict[str, Callable[[Any], dict[int, Any]]] = {
    "nearest": lambda t: {0: None},
    "linear": lambda t: {0: 1 - t, 1: t},
    "cubic": lambda t: {-1: _far(t + 1), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)},
}


@dataclass(frozen=True, kw_only=True)
class ResizeProblem(Problem):
    """Along each spatial axis, y's element i is x at the coordinate `i * ratio + offset`.

    Axes are as in ConvProblem. Coordinates are float32, or float64 for that type. "nearest" takes
    the element at the floor, and any type. "linear" weighs two, with a negative coordinate as 0.
    "cubic" weighs four, by Keys's kernel with a = -0.75. Indices stop at the edges.

    Buffers: (x, y).
    """

    x: TensorSpec
    y: TensorSpec
    mode: str
    ratios: tuple[float, ...]
    offsets: tuple[float, ...]

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "y": Role.OUTPUT}

    @property
    def divisible(self) -> Sequence[Mapping[str, int]]:
        return {"x": 0, "y": 0}, {"x": 1, "y": 1}

    def reference(self, *inputs: Any) -> Array:
        x = inputs[0] if self.mode == "nearest" else wide(inputs[0])
        for axis, numbers in self._resized_axes():
            table = expression_of(trace(self._taps, [number.dtype for number in numbers]))
            columns = table.evaluate(numbers, self.y.shape[axis])
            count = len(_WEIGHTS[self.mode](0))
            taken = [np.take(x, indices, axis) for indices in columns[:count]]
            weights = [w.reshape(-1, *[1] * (x.ndim - axis - 1)) for w in columns[count:]]
            x = sum(map(np.multiply, taken, weights)) if weights else taken[0]
        return np.asarray(x)

    def decompose(self, steps: Steps, x: Place, y: Place) -> None:
        axes, count = self._resized_axes(), len(_WEIGHTS[self.mode](0))
        types = ["int32"] * count + [self._coordinate_type] * count * (count > 1)
        if not axes:
            steps.call("copy", x, out=y)
        for axis, numbers in axes:
            length, out = self.y.shape[axis], y if axis == axes[-1][0] else None
            table = [index_room(steps, length, dtype) for dtype in types]
            steps.map(self._taps, *numbers, out=table)
            if count == 1:
                x = take(steps, x, table[0], axis, out)
                continue
            taken = [take(steps, x, indices, axis) for indices in table[:count]]
            weights = [w.reshaped(length, *[1] * (self.x.ndim - axis - 1)) for w in table[count:]]
            x = steps.map(_weighted, *taken, *weights, out=out)

    @property
    def _coordinate_type(self) -> DType:
        return as_dtype("float64" if self.x.dtype.name == "float64" else "float32")

    def _resized_axes(self) -> list[tuple[int, tuple[Any, ...]]]:
        """Return the axes that change, each with its ratio, offset and last index."""
        real, sizes = self._coordinate_type.type, zip(self.x.shape, self.y.shape, strict=True)
        settings = zip(list(sizes)[2:], self.ratios, self.offsets, strict=True)
        return [
            (axis, (real(ratio), real(offset), np.int32(before - 1)))
            for axis, ((before, after), ratio, offset) in enumerate(settings, 2)
            if (before, ratio, offset) != (after, 1, 0)
        ]

    def _taps(self, ratio: Value, offset: Value, last: Value) -> list[Value]:
        """Return an output element's indices, and then their weights."""
        coordinate = ratio.position().astype(ratio.dtype) * ratio + offset
        coordinate = coordinate.maximum(0) if self.mode == "linear" else coordinate
        weights = _WEIGHTS[self.mode](coordinate - coordinate.floor())
        indices = [(coordinate.floor().astype("int32") + tap).clip(0, last) for tap in weights]
        return indices + [weight for weight in weights.values() if weight is not None]


def _weighted(*values: Value) -> Any:
    half = len(values) // 2
    first, *rest = (x * weight for x, weight in zip(values[:half], values[half:], strict=True))
    return sum(rest, first)


def _each_axis(call: Call, value: Any, name: str, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        raise call.error(f"{name} is {value!r}, but x has {rank} spatial axes.")
    return values


def _describe(
    call: Call,
    x: TensorSpec,
    size: Any = None,
    *,
    scale: Any = None,
    mode: Any = "nearest",
    align_corners: Any = False,
    layout: Any = "channels_first",
) -> Form:
    axes, aligned = Axes(call, layout, "x", x.shape), call.flag(align_corners, "align_corners")
    if not isinstance(mode, str) or mode not in _WEIGHTS:
        raise call.error(f"the mode is {mode!r}, but must be one of: {', '.join(_WEIGHTS)}.")
    if (size is None) == (scale is None):
        raise call.error("give either size or scale.")
    if mode != "nearest":
        call.common_float(x=x)
    elif aligned:
        raise call.error('align_corners needs the mode "linear" or "cubic".')
    batch, channels, *before = axes.inner_shape(x.shape)
    scales = [0.0] * axes.rank
    if scale is None:
        after = as_shape(_each_axis(call, size, "size", axes.rank), f"{call.name}: size")
    else:
        scales = [call.real(s, "scale") for s in _each_axis(call, scale, "scale", axes.rank)]
        after = tuple(int(np.clip(n * s, 0, 2**62)) for n, s in zip(before, scales, strict=True))
    if not all(0 < n < 2**31 for n in (*before, *after)):
        raise call.error(f"the sizes {tuple(before)} and {after} must all be from 1 to 2**31 - 1.")
    y = call.output(axes.user_shape((batch, channels, *after)), x.dtype, axes.order_like(x))
    ratios = tuple(
        (m - 1) / max(n - 1, 1) if aligned else 1 / s if s else m / n
        for m, n, s in zip(before, after, scales, strict=True)
    )
    offsets = tuple(0.0 if aligned or mode == "nearest" else (ratio - 1) / 2 for ratio in ratios)
    given = [axes.inner(x), axes.inner(y)]
    source, target = staged = [spec.forwards() for spec in given]
    problem = ResizeProblem(x=source, y=target, mode=mode, ratios=ratios, offsets=offsets)
    return Form(problem, staged, given)


RESIZE = Operation(
    name="resize",
    describe=_describe,
    inputs=("x",),
    samples=lambda draw: [
        {"x": draw(2, 3, 5, 7), "scale": 2},
        {"x": draw(2, 5, 7, 9), "size": (8, 4), "mode": "linear", "layout": "channels_last"},
        {"x": draw(1, 2, 9), "size": 20, "mode": "linear", "align_corners": True},
        {"x": draw(1, 2, 6, 5), "scale": 1.5, "mode": "cubic"},
    ],
)
