"""The weights' gradient by Winograd's method: one matrix product for each of its points."""

from __future__ import annotations

import math

from hal_core.contract import Run, ceil_div
from hal_cpu import tuning
from hal_cpu.entries.correlation import Correlation
from hal_cpu.entries.elementwise import copy_step
from hal_cpu.entries.gemm import Multiplication, Tiling, scratch_bytes
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.entries.matrices import matrix
from hal_cpu.entries.winograd import (
    grid_of,
    patches_of,
    plane_size,
    row_size,
    transform_cycles,
    transform_step,
    window_of,
)
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.kernels.winograd import Planes, winograd_weights
from hal_cpu.programs import WORKSPACE, Program, Step, kernel_step

_TYPE, _SIZE = "float32", 4


class WinogradGradientPlan:
    """Patches are transformed and summed in rounds, so the workspace ignores the batch."""

    def __init__(self, machine: Machine, work: Correlation) -> None:
        self._machine, self._work = machine, work
        self._outputs, self._inputs = outputs, inputs = work.w.shape[1:3]
        self._window = window_of(work)
        self._points = self._window.points
        least, most = tuning.WINOGRAD_ROUND_PATCHES
        fitting = tuning.WINOGRAD_STAGING_BYTES // (self._points * _SIZE * (inputs + outputs))
        self._room = room = min(max(fitting, least), most)
        place, arrays = WORKSPACE.at(scratch_bytes(machine)), []
        for rows, columns, row in (
            (room, inputs, row_size(inputs)),
            (room, outputs, row_size(outputs)),
            (outputs, inputs, inputs),
        ):
            plane = plane_size(rows * row)
            arrays.append(Strided(place, _TYPE, (self._points, rows, columns), (plane, row, 1)))
            place = place.at(self._points * plane * _SIZE)
        self._x, self._dy, self._sums = arrays
        self.workspace_bytes = place.offset

    def pays(self) -> bool:
        """Estimate whether it beats the direct product."""
        if min(self._window) == 1:
            return False  # Too few products are saved to pay for the transforms' trip to memory.
        images, lanes = tuning.WINOGRAD_ASSUMED_BATCH, lanes_of(self._machine.form, _TYPE)
        patches, pair = images * math.prod(grid_of(self._work)), self._inputs * self._outputs
        direct = math.prod(self._window) * images * self._work.pixels * pair / (2 * lanes)
        # The transforms are written out and read back, which costs as much again.
        transforms = 2 * (self._inputs + self._outputs) / lanes * transform_cycles(self._window)
        cycles = patches * (self._points * pair / (2 * lanes) + transforms)
        cycles += 2 * self._sums.size * _SIZE / tuning.MEMORY_BYTES_PER_CYCLE
        return cycles * tuning.WINOGRAD_GAIN < direct

    def build(self) -> Run:
        """Return the run."""
        machine, work, window = self._machine, self._work, self._window
        total = work.x.shape[0] * math.prod(grid_of(work))
        each = ceil_div(total, ceil_div(total, self._room))
        x_owner, x = patches_of(work, work.x, self._room)
        dy_owner, dy = patches_of(work._replace(before=(0, 0, 0)), work.y, self._room)
        products: dict[tuple[int, bool], list[Step]] = {}
        steps = []
        for first in range(0, total, each):
            number = min(each, total - first)
            x, dy = (part._replace(first=first, number=number) for part in (x, dy))
            kind = (number, first > 0)
            if kind not in products:
                products[kind] = self._product_steps(*kind)
            steps += [
                transform_step(machine, window, x, (work.x.place, self._x.place), x_owner),
                transform_step(
                    machine, window, dy, (work.y.place, self._dy.place), dy_owner, gradient=True
                ),
                *products[kind],
            ]
        return Program(steps + self._closing_steps()).run

    def _product_steps(self, patches: int, adds: bool) -> list[Step]:
        sums = matrix(self._sums, 0, (1,), (2,))
        product = Multiplication(
            a=matrix(self._dy.sliced(1, 0, patches), 0, (2,), (1,)),
            b=matrix(self._x.sliced(1, 0, patches), 0, (1,), (2,)),
            out=sums,
            groups=self._points,
            residual=sums if adds else None,
        )
        return Tiling(self._machine, product).steps()

    def _closing_steps(self) -> list[Step]:
        machine, sums, weights = self._machine, self._sums, self._work.w
        per_tile = machine.units_per_tile(self._outputs, self._points * self._inputs)
        plane = sums.strides[0]
        planes = Planes(self._outputs * self._inputs, plane, ceil_div(self._outputs, per_tile))
        code = kernel(machine.form, winograd_weights, self._window, True)
        strides = 0, self._inputs, 1, 0, self._window.width * plane, plane
        taps = Strided(sums.place, _TYPE, weights.shape, strides)
        return [
            kernel_step(code, planes, planes.parts, [sums.place]),
            copy_step(machine, taps, weights),
        ]
