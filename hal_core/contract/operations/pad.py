"""Padding, as in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hal_core.contract._arrays import Array, as_dtype, np
from hal_core.contract.calls import Call, Operation
from hal_core.contract.forms import Form, Place, Steps
from hal_core.contract.operations.reduce import SAMPLE_TYPES
from hal_core.contract.problem import Problem, Role
from hal_core.contract.specs import TensorSpec


def _folded(place: Any, period: Any, turn: Any) -> Any:
    return (place % period).minimum(turn - place % period)


_SOURCES: dict[str, Callable[[Any, Any], Any]] = {
    "edge": lambda place, size: place.clip(0, size - 1),
    "wrap": lambda place, size: place % size,
    "reflect": lambda place, size: _folded(place, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda place, size: _folded(place, 2 * size, 2 * size - 1),
}


@dataclass(frozen=True, kw_only=True)
class PadProblem(Problem):
    """`numpy.pad(x, widths, mode)`, of any type and strides. Buffers: (x, value, y)."""

    x: TensorSpec
    value: TensorSpec | None = None
    """The NumberSpec of the mode "constant"; None is 0."""
    y: TensorSpec
    widths: tuple[tuple[int, int], ...]
    mode: str = "constant"

    @property
    def roles(self) -> Mapping[str, Role]:
        return {"x": Role.INPUT, "value": Role.NUMBER, "y": Role.OUTPUT}

    def reference(self, *inputs: Any) -> Array:
        x, value = inputs
        filling: Any = {"constant_values": 0 if value is None else value}
        mode: Any = self.mode
        return (
            np.pad(x, self.widths, mode, **(filling if mode == "constant" else {})) if x.ndim else x
        )

    @property
    def tunable(self) -> bool:
        return False

    def decompose(self, steps: Steps, x: Place, value: Place | None, y: Place) -> None:
        padded = [axis for axis, pair in enumerate(self.widths) if any(pair)]
        if self.mode == "constant" or not padded:
            for axis in padded:
                before, after = self.widths[axis]
                size = x.spec.shape[axis]
                for border in (y.along(axis, 0, before), y.along(axis, before + size, after)):
                    steps.map(lambda number: number, value or 0, out=border)
                y = y.along(axis, before, size)
            steps.call("copy", x, out=y)
            return
        source = _SOURCES[self.mode]
        for axis in padded:
            indices = index_room(steps, y.spec.shape[axis], "int64")
            before, size = self.widths[axis][0], x.spec.shape[axis]
            steps.map(lambda skip, n: source(skip.position() - skip, n), before, size, out=indices)
            x = take(steps, x, indices, axis, y if axis == padded[-1] else None)


def index_room(steps: Steps, length: int, dtype: Any) -> Place:
    """Reserve a temporary with one axis."""
    spec = TensorSpec(shape=(length,), strides=(1,), dtype=as_dtype(dtype), alignment=1)
    return steps.temporary(spec.densified())


def take(steps: Steps, x: Place, indices: Place, axis: int, out: Place | None = None) -> Place:
    """Add a gather by indices that are known to be in range."""
    shape = (*x.spec.shape[:axis], indices.spec.size, *x.spec.shape[axis + 1 :])
    out = out or steps.temporary(replace(x.spec, shape=shape).densified(x.spec.order))
    steps.call("take", x, indices, axis=axis, out=(out, index_room(steps, 1, "int32").reshaped()))
    return out


def _describe(
    call: Call,
    x: TensorSpec,
    widths: Any,
    value: TensorSpec | None = None,
    *,
    mode: Any = "constant",
) -> Form | Problem:
    if not isinstance(mode, str) or mode not in ("constant", *_SOURCES):
        raise call.error(f"the mode is {mode!r}, but must be constant, {', '.join(_SOURCES)}.")
    try:
        given = np.broadcast_to(np.asarray(widths, object), (x.ndim, 2)).tolist()
    except ValueError:
        given = [[-1, -1]]
    pairs = tuple((call.integer(a, "a width"), call.integer(b, "a width")) for a, b in given)
    if any(min(pair) < 0 for pair in pairs):
        raise call.error(
            f"the widths are {widths!r}, but must be a number from 0, a (before, after) pair, or "
            f"one pair for each of the {x.ndim} axes."
        )
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    y = call.output(shape, x.dtype, x.order)
    if x.size or not y.size:
        return PadProblem(x=x, value=value, y=y, widths=pairs, mode=mode)
    if mode != "constant":
        raise call.error(f'x has shape {x.shape}, so only the mode "constant" can pad it.')

    def fill(steps: Steps, _: Place, number: Place | None, result: Place) -> None:
        steps.map(lambda number: number, number or 0, out=result)

    return Form(None, steps=fill, name="empty")


PAD = Operation(
    name="pad",
    describe=_describe,
    inputs=("x", "value"),
    samples=lambda draw: [
        {"x": draw(3, 5), "widths": ((1, 0), (2, 9)), "mode": mode}
        for mode in ("constant", *_SOURCES)
    ],
    types=SAMPLE_TYPES,
)
