"""Resampling along the last two spatial axes, by tables that the plan keeps."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import Entry, ResizeProblem, Run
from hal_cpu import tuning
from hal_cpu.entries import walks
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.numbers import working_element
from hal_cpu.kernels.resize import Tables, Taps, resize, resize_lanes
from hal_cpu.kernels.walks import WIDEST_BLOCK, Axis
from hal_cpu.programs import BUFFERS, Program, kernel_step

_LONGEST_TABLE = 1 << 18
_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_KEYS_SLOPE = -0.75


class _Scaling(NamedTuple):
    before: int
    after: int
    ratio: float = 1
    offset: float = 0

    @property
    def changes(self) -> bool:
        return self != _Scaling(self.after, self.after)


def entries(machine: Machine, problem: ResizeProblem) -> list[Entry]:
    """Offer the entry if y's rows are dense, with or without the channels in them."""
    x, y = (
        Strided.of(spec, place).padded_to(4, 2)
        for spec, place in zip((problem.x, problem.y), BUFFERS, strict=False)
    )
    sizes = problem.x.shape[2:], problem.y.shape[2:]
    *earlier, down, across = _Scaling(1, 1), *map(_Scaling, *sizes, problem.ratios, problem.offsets)
    if problem.mode == "nearest":
        x = x._replace(dtype=f"uint{8 * x.itemsize}")
    channels = y.shape[1] if y.is_dense_along(1) and y.strides[-1] == y.shape[1] else 1
    lanes = resize_lanes(machine.form, x.dtype)
    pitch = lanes if channels % lanes == 0 and x.strides[1] == 1 else 1
    if (
        any(scaling.changes for scaling in earlier)
        or not (channels > 1 or y.is_dense_along(-1))
        or max(down.after, across.after * channels // pitch) > _LONGEST_TABLE
    ):
        return []

    def build() -> Run:
        real = working_element(y.dtype).name
        rows, (sources, weights) = (_taps(problem.mode, axis, real) for axis in (down, across))
        # The lanes past the last column repeat it.
        columns = np.arange(0, across.after * channels + lanes, pitch)
        pixel, channel = np.divmod(np.minimum(columns, across.after * channels - pitch), channels)
        offsets = sources[:, pixel] * x.strides[-1] + channel * x.strides[1]
        arrays = [np.ascontiguousarray(table) for table in (*rows, offsets, weights[:, pixel])]
        addresses = [table.ctypes.data for table in arrays]
        tables = Tables(
            Taps(addresses[0], addresses[1], down.after),
            Taps(addresses[2], addresses[3], len(columns)),
            x.strides[-2],
        )
        outer = [axis for axis in range(len(y.shape) - 2) if axis != 1 or channels == 1]
        axes = [
            Axis(across.after * channels, (0, 1)),
            Axis(down.after, (0, y.strides[-2])),
            *(Axis(y.shape[axis], (x.strides[axis], y.strides[axis])) for axis in outer[::-1]),
        ]
        cycles = len(sources) * tuning.SCALAR_MOVE_CYCLES / pitch
        walk = walks.plan_walk(machine, axes, cycles, columns=(walks.LINE_BYTES, WIDEST_BLOCK))
        code = kernel(machine.form, resize, x.dtype, len(rows[0]), len(sources), pitch > 1)
        return Program([kernel_step(code, (*walk, tables), walk[0].tiles, BUFFERS[:2], arrays)]).run

    return [Entry(name="resize", build=build, rank=50)]


def _taps(mode: str, scaling: _Scaling, real: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the indices and the weights, each of shape (taps, outputs)."""
    outputs, number = np.arange(scaling.after), np.dtype(real).type
    if not scaling.changes:  # A weight of 0 would turn a neighbour's infinity into NaN.
        return outputs[None], np.ones((1, scaling.after), real)
    coordinate = outputs.astype(real) * number(scaling.ratio) + number(scaling.offset)
    coordinate = np.maximum(coordinate, 0) if mode == "linear" else coordinate
    whole, offsets = np.floor(coordinate), np.array(_OFFSETS[mode])[:, None]
    distance = abs(coordinate - whole - offsets)
    if mode == "cubic":
        near = (distance - 1) * (((_KEYS_SLOPE + 2) * distance - 1) * distance - 1)
        weights = np.where(distance <= 1, near, _KEYS_SLOPE * (distance - 1) * (distance - 2) ** 2)
    else:
        weights = 1 - distance
    return np.clip(whole.astype(np.int64) + offsets, 0, scaling.before - 1), weights.astype(real)
