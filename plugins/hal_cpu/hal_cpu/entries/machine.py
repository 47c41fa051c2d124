"""What a plan needs to know about the processor, and about its operands."""

from __future__ import annotations

import functools
import math
from array import array
from typing import TYPE_CHECKING, Any, NamedTuple

from hal_core.contract import TensorSpec, ceil_div
from hal_cpu import tuning
from hal_cpu.jit.forms import Form
from hal_cpu.jit.values import element
from hal_cpu.programs import Place

if TYPE_CHECKING:
    import numpy as np


class Machine(NamedTuple):
    """The vector unit, the number of threads and one core's second-level cache."""

    form: Form
    threads: int
    l2_bytes: int

    def units_per_tile(self, units: int, cycles_each: float) -> int:
        """Share out equal pieces of work: enough tiles for all threads, none tiny or long."""
        cycles = units * cycles_each
        wanted = self.threads * tuning.TILES_PER_THREAD if self.threads > 1 else 1
        tiles = min(wanted, cycles // tuning.SMALLEST_TILE_CYCLES)
        return ceil_div(units, int(max(tiles, cycles // tuning.LARGEST_TILE_CYCLES, 1)))


class Strided(NamedTuple):
    """An array whose first element is at `place`. Strides count elements."""

    place: Place
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, spec: TensorSpec, place: Place) -> Strided:
        """Describe one of a problem's operands."""
        return cls(place, dtype_name(spec.dtype), spec.shape, spec.strides)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return element(self.dtype).size

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of the lowest element, and of the one after the highest."""
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + 1

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> Strided:
        """Keep `size` elements of an axis, from `start` on and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        place = self.place.at(start * strides[axis] * self.itemsize)
        shape[axis], strides[axis] = size, strides[axis] * step
        return Strided(place, self.dtype, tuple(shape), tuple(strides))

    def split(self, axis: int, outer: int) -> Strided:
        """Make two axes of one."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        return self._replace(
            shape=(*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :]),
        )

    def permuted(self, *axes: int) -> Strided:
        """Put the axes in this order."""
        return self._replace(
            shape=tuple(self.shape[axis] for axis in axes),
            strides=tuple(self.strides[axis] for axis in axes),
        )

    def padded_to(self, ndim: int, at: int) -> Strided:
        """Insert axes of size 1 before axis `at`, until there are `ndim`."""
        missing = ndim - len(self.shape)
        return self._replace(
            shape=(*self.shape[:at], *[1] * missing, *self.shape[at:]),
            strides=(*self.strides[:at], *[0] * missing, *self.strides[at:]),
        )

    def zeros(self, count: int) -> array[int]:
        """Return so many zeros of its type, for a kernel to read in place of padding."""
        return array("B", bytes(count * self.itemsize))

    def is_dense_along(self, axis: int) -> bool:
        """Say whether neighbours on this axis are neighbours in memory."""
        return self.shape[axis] == 1 or self.strides[axis] == 1


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return `dtype.name`, which NumPy works out anew each time."""
    return dtype.name
