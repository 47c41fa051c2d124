"""Plans the direct kernel, for forward convolutions with small weights."""

from __future__ import annotations

import math

from hal_core.contract import Run, ceil_div, pad_up
from hal_cpu import tuning
from hal_cpu.entries.correlation import SPATIAL, Correlation
from hal_cpu.entries.machine import Machine
from hal_cpu.entries.matrices import matrix
from hal_cpu.entries.registers import register_tile
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.direct import (
    EDGE_ELEMENTS,
    MOST_LINES,
    UNROLL,
    Direct,
    Variant,
    direct,
    prefetches_per_round,
)
from hal_cpu.kernels.numbers import working_element
from hal_cpu.programs import BUFFERS, NOWHERE, Program, kernel_step


class DirectPlan:
    """It takes the panels that `PackedWeights` makes."""

    def __init__(self, machine: Machine, work: Correlation) -> None:
        self._machine, self._pixels = machine, work.pixels
        self._work = work = _with_longest_rows(work)
        self._outputs, self._channels = work.w.shape[1:3]
        self._weight_bytes = work.w.size * work.w.itemsize
        self._tile = register_tile(machine.form, working_element(work.x.dtype).name, self._outputs)
        self._span = (self._tile.rows - 1) * work.stride[2] + work.w.shape[5]
        self._line = self._channels * work.w.shape[5]
        self._lines = math.prod(work.w.shape[3:5])

    def applies(self) -> bool:
        """Say whether the kernel can take it."""
        work = self._work
        x, y, bias = work.x, work.y, work.bias
        padded = any(work.width_padding)
        return (
            work.groups == 1
            and x.dtype == working_element(x.dtype).name
            and (bias is None or (bias.dtype == x.dtype and bias.is_dense_along(1)))
            and all(image.is_dense_along(2) for image in (x, y, work.residual) if image)
            and x.strides[5] == self._channels
            and work.dilation[2] == 1
            and y.shape[5] >= self._tile.rows
            and self._lines <= MOST_LINES
            and self._span * self._channels * (self._lines if padded else 1) <= EDGE_ELEMENTS
            and self._weight_bytes <= self._machine.l2_bytes * tuning.RESIDENT_SHARE_OF_CACHE
        )

    def pays(self) -> bool:
        """Say whether it is expected to beat the general product."""
        # Not judged by the batch, so that the workspace stays the same for all.
        rows_each = self._pixels / self._machine.threads
        worthwhile = min(tuning.DIRECT_WEIGHT_BYTES, rows_each * tuning.RESIDENT_BYTES_PER_ROW)
        return self._weight_bytes <= worthwhile

    def build(self) -> Run:
        """Return the run that takes the packed weights."""
        work, tile = self._work, self._tile
        variant = Variant(
            dtype=work.x.dtype,
            rows=tile.rows,
            vectors=tile.vectors,
            last_columns=self._outputs % tile.columns,
            odd_depth=self._line % UNROLL,
            has_residual=work.residual is not None,
            activation=work.activation,
        )
        zeros = work.x.zeros(max(self._span * self._channels, self._outputs))
        plan = self._plan()._replace(zeros=zeros.buffer_info()[0])
        bias, residual = (each.place if each else NOWHERE for each in (work.bias, work.residual))
        places = (work.x.place, BUFFERS[1], bias, residual, work.y.place)
        code = kernel(self._machine.form, direct, variant)
        return Program([kernel_step(code, plan, plan.parts, places, [zeros])]).run

    def _plan(self) -> Direct:
        machine, work, tile, width = self._machine, self._work, self._tile, self._work.y.shape[5]
        strips = work.y.size // (self._outputs * width) * ceil_div(width, tile.rows)
        cycles = tile.cycles(tile.rows, self._outputs) * self._line * self._lines
        parts = ceil_div(strips, machine.units_per_tile(strips, cycles))
        ahead = tuning.DIRECT_BYTES_AHEAD // work.x.itemsize
        strip = tile.rows * work.stride[2] * self._channels
        rounds = max(self._line // UNROLL, 1) * self._lines * ceil_div(self._outputs, tile.columns)
        prefetches = rounds * prefetches_per_round(tile.rows, work.x.dtype)
        return Direct(
            work.slides,
            *work.image_strides,
            line=self._line,
            span=self._span,
            whole_panels=self._outputs // tile.columns,
            strips=strips,
            parts=min(pad_up(parts, machine.threads), strips) if parts > 1 else 1,
            input_ahead=pad_up(ahead, strip),
            output_ahead=pad_up(ceil_div(ahead, self._outputs), tile.rows),
            prefetch_step=ceil_div(strip * work.x.itemsize, prefetches),
        )


def _with_longest_rows(work: Correlation) -> Correlation:
    """Make one row of all the pixels of a pointwise convolution, if they are evenly spaced."""
    images = [image for image in (work.x, work.y, work.residual) if image]
    pointwise = math.prod(work.w.shape[3:]) == 1 and work.x.shape[3:] == work.y.shape[3:]
    if not pointwise or any(work.before) or max(work.stride) > 1:
        return work
    pixels = [matrix(image, None, (0, *SPATIAL), ()).rows for image in images]
    if any(len(axes) != 1 for axes in pixels):
        return work
    x, y, *residual = (
        image._replace(
            shape=(1, *image.shape[1:3], 1, 1, axis.size),
            strides=(0, *image.strides[1:3], 0, 0, axis.stride),
        )
        for image, (axis,) in zip(images, pixels, strict=True)
    )
    return work._replace(x=x, y=y, residual=residual[0] if residual else None)
