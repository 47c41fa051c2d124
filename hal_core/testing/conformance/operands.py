"""Test data, laid out in memory between guards."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from hal_core.contract import MAX_ALIGNMENT, NumberSpec, TensorSpec, channels_last_order
from hal_core.contract._arrays import as_dtype
from hal_core.contract.reference import Array
from hal_core.testing.conformance.subject import Subject

GUARD_BYTES = 2048

_Flat = TypeVar("_Flat", bound=Any)


def poison(nbytes: int, slot: int) -> Array:
    """Return bytes that are NaN in every float type, and differ from those of other slots.

    With one pattern for all, an overrun that copies guard to guard would leave no trace.
    """
    return np.full(-(-nbytes // 2), 0xFFF1 + slot % 15, np.uint16).view(np.uint8)[:nbytes]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a view is cut from flat memory. The default is contiguous and aligned."""

    order: tuple[int, ...] | None = None
    """The axes, outermost first."""
    steps: tuple[int, ...] | None = None
    gaps: tuple[int, ...] | None = None
    """Unused places at the end of each axis."""
    shift: int = 0
    """Elements by which the view misses an aligned start."""


DENSE = Layout()


def channels_last(ndim: int) -> Layout:
    """Return the dense layout with axis 1 innermost."""
    return Layout(order=channels_last_order(ndim))


def shifted(subject: Subject, layout: Layout) -> Layout:
    """Return the layout, too misaligned for some vector accesses."""
    return replace(layout, shift=subject.pick([1, 1, 2, 3, 4, 8]))


def scattered(subject: Subject, ndim: int, *, reverse: bool = False) -> Layout:
    """Draw a layout with steps, gaps and any order; with `reverse`, some step is negative."""
    orders = [range(ndim), subject.random.permutation(ndim).tolist()]
    if ndim > 2:
        orders.append(channels_last_order(ndim))
    steps = [subject.pick([1, 1, 1, 2]) for _ in range(ndim)]
    if reverse:
        steps = [step * subject.pick([1, -1]) for step in steps]
        steps[subject.between(0, ndim - 1)] = -1
    return Layout(
        order=tuple(subject.pick(orders)),
        steps=tuple(steps),
        gaps=tuple(subject.pick([0, 0, 1, 3]) for _ in range(ndim)),
        shift=subject.pick([0, 1, 2, 5]),
    )


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """Makes the outermost axis far longer or sparser on the device than in the host's image."""

    count: int
    """Its length on the device. The image's last row is the device's last; the rest lead."""
    stride: int | None = None
    """In elements; None keeps it dense, with zeros in the rows that the image lacks."""
    axis: int = 0
    """Those before it have size 1."""


@dataclass(frozen=True, eq=False)
class Operand:
    """An array with its place in an allocation, all the rest of which is poison."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    layout: Layout = DENSE
    values: Array | None = None
    """None for an output, which is poison throughout."""
    stretch: Stretch | None = None

    @classmethod
    def of(cls, values: Any, dtype: str, layout: Layout = DENSE) -> Operand:
        """Round the values to a type, and make an input of them."""
        rounded = np.asarray(values).astype(as_dtype(dtype))
        return cls(rounded.shape, rounded.dtype, layout, rounded)

    @classmethod
    def output(cls, shape: tuple[int, ...], dtype: str, layout: Layout = DENSE) -> Operand:
        """Make an output."""
        return cls(tuple(shape), as_dtype(dtype), layout)

    def view(self, flat: _Flat) -> _Flat:
        """Cut the operand out of its allocation's elements, be they an array or a Tensor."""
        order, stored, cuts = self._cut
        start = GUARD_BYTES // self.dtype.itemsize + self.layout.shift
        block = flat[start : start + math.prod(stored)].reshape(stored)
        found: _Flat = block[(*cuts, ...)].transpose(
            tuple(order.index(a) for a in range(len(order)))
        )
        return found

    def image(self, slot: int) -> Array:
        """Return the elements of the whole allocation."""
        flat = poison(self._image_bytes, slot).view(self.dtype)
        if self.values is not None:
            self.view(flat)[...] = self.values
        return flat

    @property
    def origin(self) -> int:
        """The byte at which element (0, ..., 0) lies."""
        return self._place[0]

    def spec(self, alignment: int = MAX_ALIGNMENT) -> TensorSpec:
        """Describe it as it lies on a device whose allocations have this alignment."""
        shape, strides = self.shape, self._place[1]
        if self.stretch:
            axis = self.stretch.axis
            shape = (*shape[:axis], self.stretch.count, *shape[axis + 1 :])
            stride = self.stretch.stride or strides[axis]
            strides = (*[stride * self.stretch.count] * axis, stride, *strides[axis + 1 :])
        met = min(MAX_ALIGNMENT, alignment, self.origin & -self.origin)
        return TensorSpec(
            shape=shape, strides=strides, dtype=self.dtype, alignment=max(met, self.dtype.itemsize)
        )

    @cached_property
    def pieces(self) -> list[tuple[int, int, int]]:
        """For each piece of the image: its byte on the device, its first and its end byte."""
        if self.stretch is None:
            return [(0, 0, self._image_bytes)]
        axis = self.stretch.axis
        rows, row_bytes = self.shape[axis], self._place[1][axis] * self.dtype.itemsize
        step = self.spec().strides[axis] * self.dtype.itemsize
        edges = [0, *(self.origin + row * row_bytes for row in range(1, rows)), self._image_bytes]
        places = [0, *(self.origin + row * step for row in range(1, rows - 1))]
        places.append(self.origin + (self.stretch.count - 1) * step)
        return list(zip(places, edges[:-1], edges[1:], strict=True))

    @property
    def device_bytes(self) -> int:
        """The size of its allocation."""
        place, first, end = self.pieces[-1]
        return place + end - first

    @cached_property
    def _cut(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[slice, ...]]:
        ndim, layout = len(self.shape), self.layout
        order = layout.order or tuple(range(ndim))
        steps, gaps = layout.steps or (1,) * ndim, layout.gaps or (0,) * ndim
        spans = [size * abs(step) for size, step in zip(self.shape, steps, strict=True)]
        cuts = [
            slice(0, span, step) if step > 0 else slice(span - 1, None, step)
            for span, step in zip(spans, steps, strict=True)
        ]
        return order, tuple(spans[a] + gaps[a] for a in order), tuple(cuts[a] for a in order)

    @cached_property
    def _image_bytes(self) -> int:
        return (math.prod(self._cut[1]) + self.layout.shift) * self.dtype.itemsize + 2 * GUARD_BYTES

    @cached_property
    def _place(self) -> tuple[int, tuple[int, ...]]:
        flat = np.empty(self._image_bytes, np.uint8).view(self.dtype)
        view = self.view(flat)
        strides = tuple(stride // self.dtype.itemsize for stride in view.strides)
        return view.ctypes.data - flat.ctypes.data, strides


class Number(Operand):
    """An input that travels with the run, and lies in no memory."""

    def spec(self, alignment: int = MAX_ALIGNMENT) -> TensorSpec:
        return NumberSpec(dtype=self.dtype)

    @property
    def scalar(self) -> Any:
        """Its value."""
        return np.asarray(self.values)[()]
