"""How one operand lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

MAX_ALIGNMENT = 64
"""Alignments are reported up to this many bytes."""


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Return gapless strides, in elements, for axes that lie in `order`, outermost first."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def channels_last_order(ndim: int) -> tuple[int, ...]:
    """Return the order in memory of channels-first axes whose data lies channels-last."""
    return (0, *range(2, ndim), 1)


def alignment_of(place: int) -> int:
    """Return the greatest power of two, up to the most that matters, that divides `place`."""
    place |= MAX_ALIGNMENT
    return place & -place


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Return the axes from outermost to innermost; those with no say keep their places."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """An operand without its data. Its buffer is the place of element (0, ..., 0).

    The stride of an axis of size 1 means nothing: use the predicates, not `==` on strides.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, not bytes."""
    dtype: np.dtype[Any]
    """A NumPy type; `dtype.name` is `"bfloat16"` for that of ml_dtypes."""
    alignment: int
    """A power of two, from the item size to MAX_ALIGNMENT, that divides the buffer's place."""

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the elements, gaps left out."""
        return self.size * self.dtype.itemsize

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The strides in bytes, as NumPy has them."""
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte touched and the one after the last, counted from the buffer."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low = sum(reach for reach in reaches if reach < 0)
        high = sum(reach for reach in reaches if reach > 0) + 1
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Say whether the axes lie without gaps in `order`, outermost first."""
        wanted = dense_strides(self.shape, order)
        return self.strides == wanted or all(
            size == 1 or stride == dense
            for size, stride, dense in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def is_contiguous(self) -> bool:
        """It lies in row-major order without gaps."""
        return self.is_dense()

    @property
    def is_channels_last(self) -> bool:
        """It lies without gaps, with axis 1 innermost."""
        return self.is_dense(channels_last_order(self.ndim))

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes as they lie in memory, outermost first."""
        return memory_order(self.shape, self.strides)

    def permuted(self, axes: Sequence[int]) -> TensorSpec:
        """Return the view with its axes in this order."""
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return self._viewed(shape, strides)

    def broadcast(self, shape: tuple[int, ...]) -> TensorSpec:
        """Return the view stretched to a shape that it fits."""
        kept = (step * (size != 1) for size, step in zip(self.shape, self.strides, strict=True))
        return self._viewed(shape, (0,) * (len(shape) - self.ndim) + tuple(kept))

    def reshaped(self, shape: tuple[int, ...]) -> TensorSpec:
        """Return the view of the same elements in `shape`, which its strides must allow."""
        strides = reshaped_strides(self, shape)
        if strides is None:
            raise ValueError(f"{self} has no view of shape {shape}. Stage it as `contiguous()`.")
        return self._viewed(shape, strides)

    def densified(
        self, order: Sequence[int] | None = None, dtype: np.dtype[Any] | None = None
    ) -> TensorSpec:
        """Return the spec of a copy, whose axes lie in `order` or else as before."""
        strides = dense_strides(self.shape, self.order if order is None else order)
        dtype = self.dtype if dtype is None else dtype
        return replace(self, strides=strides, dtype=dtype, alignment=MAX_ALIGNMENT)

    def contiguous(self) -> TensorSpec:
        """Return itself, or the spec of a contiguous copy if it is not contiguous."""
        return self if self.is_contiguous else self.densified(range(self.ndim))

    def forwards(self) -> TensorSpec:
        """Return itself, or the spec of a copy if it has a negative stride."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.densified() if any(step < 0 and size > 1 for size, step in steps) else self

    def foldable(self, shape: tuple[int, ...]) -> TensorSpec:
        """Return itself if it has a view of this shape with no negative stride, else a copy's."""
        folds = self.forwards() is self and reshaped_strides(self, shape) is not None
        return self if folds else self.densified(range(self.ndim))

    def canonical(self) -> TensorSpec:
        """Return it with plain strides on axes of size 1, so that equal problems are equal."""
        if self.is_contiguous:
            return self._viewed(self.shape, dense_strides(self.shape))
        steps = list(zip(self.shape, self.strides, strict=True))
        span = max(size * abs(step) for size, step in steps if size != 1)
        return replace(self, strides=tuple(span if size == 1 else step for size, step in steps))

    def _viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> TensorSpec:
        # `replace` takes four times as long, and planning a new shape does this hundreds of times.
        return type(self)(shape=shape, strides=strides, dtype=self.dtype, alignment=self.alignment)


@dataclass(frozen=True, kw_only=True)
class NumberSpec(TensorSpec):
    """An operand that is one number, new in each run: its buffer's `handle`, a NumPy scalar.

    It lies in no device's memory, so pass it to the kernel as an argument. It is never a half type.
    """

    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    alignment: int = MAX_ALIGNMENT


def reshaped_strides(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the strides that show the same elements in `shape`; None if that takes a copy."""
    if spec.size == 0 or spec.is_contiguous:
        return dense_strides(shape)
    old = [axis for axis in zip(spec.shape, spec.strides, strict=True) if axis[0] != 1]
    strides = []
    left, step = 1, 1  # What remains of the evenly spaced run in hand, and its spacing.
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, step = old.pop()
        while left % size:
            outer_size, outer_step = old.pop()
            if outer_step != left * step:
                return None
            left *= outer_size
        strides.append(step)
        left, step = left // size, step * size
    return tuple(reversed(strides))
