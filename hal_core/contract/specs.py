"""How one operand lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
        step *= max(shape[axis], 1)
    return tuple(strides)


def channels_last_order(ndim: int) -> tuple[int, ...]:
    """Return the order in memory of channels-first axes whose data lies channels-last."""
    return (0, *range(2, ndim), 1)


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
        return all(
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
