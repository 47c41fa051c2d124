"""Windows that slide over images: the spellings of their geometry, and what follows from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from hal_core.contract._arguments import as_integers, is_sequence
from hal_core.contract._arrays import Array, np
from hal_core.contract._rounding import ceil_div
from hal_core.contract.calls import Call
from hal_core.contract.errors import ArgumentError
from hal_core.contract.forms import Form, Rewrite, layouts
from hal_core.contract.specs import TensorSpec, channels_last_order

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_MOST = 2**31 - 1
_LAYOUT_NAMES = {
    **dict.fromkeys(["channels_first", "ncw", "ncl", "nchw", "ncdhw"], False),
    **dict.fromkeys(["channels_last", "nwc", "nlc", "nhwc", "ndhwc"], True),
}


class Axes:
    """Translates between the user's order of axes and the contract's channels-first one."""

    def __init__(self, call: Call, layout: Any, name: str, shape: tuple[int, ...]) -> None:
        last = _LAYOUT_NAMES.get(layout.lower()) if isinstance(layout, str) else None
        if last is None:
            raise call.error(
                f'the layout is {layout!r}, but must be "channels_first" ("NCHW") or '
                '"channels_last" ("NHWC").'
            )
        ndim = len(shape)
        if not 3 <= ndim <= 5:
            raise call.error(
                f"{name} has shape {shape}, but must have a batch axis, a channel axis and 1 to 3 "
                "spatial axes."
            )
        self.channels_last = last
        self.rank = ndim - 2
        self._outwards = channels_last_order(ndim) if last else tuple(range(ndim))
        self._inwards = tuple(self._outwards.index(axis) for axis in range(ndim))

    def inner_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a user's shape, channels first."""
        return tuple(shape[axis] for axis in self._inwards)

    def user_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a channels-first shape in the user's order."""
        return tuple(shape[axis] for axis in self._outwards)

    def inner(self, spec: TensorSpec) -> TensorSpec:
        """Return an operand, channels first."""
        return spec.permuted(self._inwards).canonical()

    def order_like(self, spec: TensorSpec) -> tuple[int, ...]:
        """Return the order in memory, of the user's axes, for an output that lies as this does."""
        spec = spec.permuted(self._inwards)
        ndim = spec.ndim
        last = self.channels_last  # Where the strides cannot tell, the layout's name does.
        if spec.shape[1] > 1 and max(spec.shape[2:]) > 1:
            last = [axis for axis in spec.order if spec.shape[axis] > 1][-1] == 1
        return tuple(
            self._inwards[axis] for axis in (channels_last_order(ndim) if last else range(ndim))
        )


class Geometry(NamedTuple):
    """How a window moves over the spatial axes, and how many places it takes on each."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    sizes: tuple[int, ...]


def per_axis(call: Call, value: Any, name: str, rank: int) -> tuple[int, ...]:
    """Return a positive number for each spatial axis."""
    numbers = as_integers(value, f"{call.name}: {name}")
    if len(numbers) not in (1, rank) or not all(1 <= number <= _MOST for number in numbers):
        raise call.error(
            f"{name} is {value!r}, but must be a number from 1 to 2**31 - 1, or {rank} of them."
        )
    return numbers * (rank // len(numbers))


def slide(
    call: Call,
    sizes: tuple[int, ...],
    window: tuple[int, ...],
    stride: Any,
    padding: Any,
    dilation: Any,
    *,
    ceil_mode: bool = False,
) -> Geometry:
    """Check a window's movement over an input of these spatial sizes."""
    rank = len(sizes)
    if 0 in sizes or 0 in window:
        raise call.error(f"the input's sizes {sizes} and the window's {window} must be above 0.")
    steps = per_axis(call, stride, "stride", rank)
    gaps = per_axis(call, dilation, "dilation", rank)
    extents = tuple((taps - 1) * gap + 1 for taps, gap in zip(window, gaps, strict=True))
    pads = _padding(call, padding, sizes, extents, steps)
    places = []
    for size, extent, step, (before, after) in zip(sizes, extents, steps, pads, strict=True):
        room = size + before + after - extent
        count = (ceil_div(room, step) if ceil_mode else room // step) + 1
        if ceil_mode and count > 1 and (count - 1) * step >= size + before:
            count -= 1  # A window must start before the trailing padding, as in PyTorch.
        if count < 1:
            raise call.error(
                f"the window spans {extents}, more than the input's {sizes} with padding {pads}. "
                "Use more padding, or a smaller window or dilation."
            )
        places.append(count)
    return Geometry(steps, pads, gaps, tuple(places))


def _padding(
    call: Call, padding: Any, sizes: Sequence[int], extents: Sequence[int], steps: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    rank = len(sizes)
    mode = padding.lower() if isinstance(padding, str) else None
    if mode == "valid":
        return ((0, 0),) * rank
    if mode in ("same", "same_upper", "same_lower"):
        totals = [
            max((ceil_div(size, step) - 1) * step + extent - size, 0)
            for size, extent, step in zip(sizes, extents, steps, strict=True)
        ]
        befores = [(total + (mode == "same_lower")) // 2 for total in totals]
        return tuple(
            (before, total - before) for before, total in zip(befores, totals, strict=True)
        )
    listed = is_sequence(padding)
    try:
        parts = [as_integers(part, "padding") for part in (padding if listed else [padding])]
    except ArgumentError:
        parts = []
    if rank == 1 and list(map(len, parts)) == [1, 1]:
        parts = [parts[0] + parts[1]]  # The one axis's pair.
    if len(parts) in (1, rank) and all(
        len(part) in (1, 2) and 0 <= min(part) <= max(part) <= _MOST for part in parts
    ):
        return tuple((part[0], part[-1]) for part in parts) * (rank // len(parts))
    raise call.error(
        f"padding is {padding!r}, but must be a number from 0, one or a (before, after) pair for "
        f'each of the {rank} spatial axes, "same", "same_lower" or "valid".'
    )


def padded_with(x: Array, padding: Sequence[tuple[int, int]], value: float = 0) -> Array:
    """Return images with `value` round their spatial axes."""
    return np.pad(x, [(0, 0), (0, 0), *padding], constant_values=value)


def taps(
    kernel: Sequence[int], sizes: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Yield the index of each tap in the weights, and of all that it meets in the padded input."""
    for tap in np.ndindex(*kernel):
        met = (
            slice(place * gap, place * gap + (size - 1) * step + 1, step)
            for place, size, step, gap in zip(tap, sizes, stride, dilation, strict=True)
        )
        yield (..., *tap), (..., *met)


def _lift(problem: Any) -> Form | None:
    """See one dimension as two, the first of size 1. Nothing moves."""
    if problem.x.ndim != 3:
        return None

    def lifted(spec: TensorSpec) -> TensorSpec:
        if spec.ndim != 3:
            return spec
        (n, c, width), (sn, sc, sw) = spec.shape, spec.strides
        return replace(spec, shape=(n, c, 1, width), strides=(sn, sc, width * sw, sw))

    first = {"stride": 1, "padding": (0, 0), "dilation": 1, "window": 1}
    changes = {n: (first[n], *getattr(problem, n)) for n in first if hasattr(problem, n)}
    specs = [spec and lifted(spec) for spec in problem.operands]
    return Form(problem.with_operands(specs, **changes), name="2d")


LIFT = [Rewrite(0.1, _lift)]
IMAGE_LAYOUTS = layouts(channels_last=channels_last_order, channels_first=range)
