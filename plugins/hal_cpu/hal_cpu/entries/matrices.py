"""Arrays seen as matrices, and the cheapest way to move a block of one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hal_core.contract import UnsupportedError, ceil_div
from hal_cpu import tuning
from hal_cpu.entries.machine import Strided
from hal_cpu.kernels.views import MOST_AXES, SLACK, Axis, View
from hal_cpu.programs import Place


class Padding(NamedTuple):
    """The words of a View that tell real elements from padding."""

    origin: int = 0
    origin_code: int = 0
    guards: int = 0
    sizes: int = 0


class Matrix(NamedTuple):
    """One matrix for each group. Its rows and columns are nested axes, outermost first."""

    place: Place
    dtype: str
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    group_stride: int = 0
    extent: tuple[int, int] = (0, 0)
    padding: Padding = Padding()

    @property
    def transposed(self) -> Matrix:
        """The same with rows and columns exchanged."""
        return self._replace(rows=self.columns, columns=self.rows)

    @property
    def row_stride(self) -> int:
        """That of a matrix which `is_plain`."""
        return int(self.rows[0].stride) if self.rows else 0

    @property
    def code_bits(self) -> int:
        """The width of the integers that tell its padding apart; 0 if it has none."""
        return 32 * ceil_div(self.padding.guards.bit_length(), 32)

    def is_plain(self, dtype: str) -> bool:
        """Say whether it is evenly spaced dense rows of this type, as a microkernel wants."""
        dense = not self.columns or (len(self.columns) == 1 and self.columns[0].stride == 1)
        return self.dtype == dtype and dense and len(self.rows) <= 1 and not self.padding.guards

    def as_pairs(self) -> Matrix | None:
        """Return it with each two 16-bit neighbours in a row as one element, if they lie so."""
        depth = count(self.columns)
        if not self.is_plain(self.dtype) or (depth | self.row_stride | self.group_stride) % 2:
            return None
        rows = tuple(Axis(axis.size, axis.stride // 2) for axis in self.rows)
        place = self.place.at(self.padding.origin * 2)
        return Matrix(place, "float32", rows, (Axis(depth // 2, 1),), self.group_stride // 2)

    def view(self) -> View:
        """Return it as its kernels read it."""
        rows, columns = (
            (Axis(),) * (MOST_AXES - len(axes)) + axes for axes in (self.rows, self.columns)
        )
        last_code = sum((axis.size - 1) * axis.code for axis in columns)
        return View(rows, columns, *self.padding, *self.extent, last_code, tuning.GATHER_ROWS_AHEAD)


def matrix(
    array: Strided, group: int | None, rows: Iterable[int], columns: Iterable[int]
) -> Matrix:
    """See an array as matrices, given which of its axes play which part."""
    sides = (
        merged(Axis(array.shape[axis], array.strides[axis]) for axis in axes)
        for axes in (rows, columns)
    )
    group_stride = 0 if group is None else array.strides[group]
    return Matrix(array.place, array.dtype, next(sides), next(sides), group_stride, array.extent)


def unfolded(
    image: Strided,
    outputs: Sequence[int],
    taps: Sequence[int],
    geometry: Iterable[tuple[int, int, int]],
    channels_inside: bool,
) -> Matrix:
    """See (N, groups, C, ...) as one row for each output, which holds all that its window meets.

    `geometry` gives (stride, padding before, dilation) for each spatial axis.
    """
    rows, columns = [Axis(image.shape[0], image.strides[0])], []
    origin = origin_code = guards = sizes = 0
    spatial = zip(image.shape[3:], image.strides[3:], outputs, taps, geometry, strict=True)
    for size, stride, count, width, (step, before, gap) in spatial:
        highest = (count - 1) * step + (width - 1) * gap - before
        unit = 0
        if before > 0 or highest >= size:
            unit = 1 << guards.bit_length()
            guard = 1 << max(size + max(before, 0), highest + 1).bit_length()
            origin_code += (guard - before) * unit
            guards += guard * unit
            sizes += size * unit
        origin -= before * stride
        rows.append(Axis(count, step * stride, step * unit))
        columns.append(Axis(width, gap * stride, gap * unit))
    if guards.bit_length() > 62 or abs(origin).bit_length() > 59:
        raise UnsupportedError("The padded image is too large for the CPU's 64-bit coordinates.")
    channels = Axis(image.shape[2], image.strides[2])
    columns = [*columns, channels] if channels_inside else [channels, *columns]
    padding = Padding(origin, origin_code, guards, sizes)
    sides = merged(rows), merged(columns)
    return Matrix(image.place, image.dtype, *sides, image.strides[1], image.extent, padding)


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Drop axes of size 1, and join neighbours that step as one."""
    kept: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if kept and kept[-1][1:] == (axis.stride * axis.size, axis.code * axis.size):
            axis = axis._replace(size=kept.pop().size * axis.size)
        kept.append(axis)
    return tuple(kept)


def count(axes: Sequence[Axis]) -> int:
    """Return the number of rows or columns that these axes make."""
    return int(math.prod(axis.size for axis in axes))


def buffer_stride(columns: int, itemsize: int) -> int:
    """Return a buffer's row stride: an odd number of lines, so a column spreads over all sets."""
    line = 64 // itemsize
    return (ceil_div(columns + SLACK, line) | 1) * line


class Move(NamedTuple):
    """A way to gather or scatter, and its cycles for each element."""

    cycles: float
    pitch: int
    swapped: bool = False


def cheapest_gather(source: Matrix, lanes: int) -> Move:
    """Choose between vectors along the rows, vectors down the columns, and single elements."""
    across, down = _along(source.columns, lanes, (1, 2)), _along(source.rows, lanes, (1, 2))
    return min(across, Move(down.cycles + tuning.TRANSPOSE_CYCLES, down.pitch, True))


def cheapest_scatter(target: Matrix, lanes: int) -> Move:
    """Choose between vectors and single elements."""
    return _along(target.columns, lanes, (1,))


def _along(axes: Sequence[Axis], lanes: int, pitches: Sequence[int]) -> Move:
    overhead = tuning.ROW_MOVE_CYCLES / count(axes)
    singly = Move(tuning.SCALAR_MOVE_CYCLES + overhead, 0)
    if not axes or axes[-1].stride not in pitches:
        return singly
    pitch, run = axes[-1].stride, 1
    for axis in reversed(axes):
        if axis.stride != run * pitch:
            break
        run *= axis.size
    vector = tuning.VECTOR_MOVE_CYCLES + (pitch - 1)
    return min(singly, Move(vector * ceil_div(run, lanes) / run + overhead, pitch))
