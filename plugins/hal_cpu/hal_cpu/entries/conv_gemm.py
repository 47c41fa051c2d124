"""Convolution as a matrix product with an unfolded image, of which only blocks ever exist."""

from __future__ import annotations

import math

from hal_core.contract import Packing, Run, ceil_div, dense_strides
from hal_cpu.entries.correlation import SPATIAL, Correlation, as_packer_input
from hal_cpu.entries.elementwise import copy_step, zero_step
from hal_cpu.entries.gemm import Multiplication, Tiling, cheapest_steps, multiplies_pairs
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.entries.matrices import Matrix, matrix, unfolded
from hal_cpu.entries.registers import register_tile
from hal_cpu.kernels.numbers import working_element
from hal_cpu.programs import BUFFERS, Program, Step

_PIXELS = (0, *SPATIAL)


def correlate(machine: Machine, work: Correlation, *, on_stack: bool) -> list[Step]:
    """Return the steps of a correlation whose weights are read as they lie."""
    choices = [product_of(work, channels_inside) for channels_inside in (True, False)]
    return cheapest_steps(machine, choices, on_stack=on_stack)


def weight_gradient(
    machine: Machine, work: Correlation, *, on_stack: bool, splits: int = 1
) -> list[Step]:
    """Return the steps that compute `w` from `x` and `y`."""
    choices = [
        Multiplication(
            a=matrix(work.y, 1, (2,), _PIXELS),
            b=_unfolded(work, channels_inside),
            out=matrix(work.w, 0, (1,), _window_axes(channels_inside)),
            groups=work.groups,
        )
        for channels_inside in (True, False)
    ]
    return cheapest_steps(machine, choices, on_stack=on_stack, splits=splits)


class PackedWeights:
    """A correlation whose weights are first cut into panels: (group, panel, window, column).

    Where the processor multiplies pairs, two neighbours in the window lie side by side.
    """

    def __init__(self, machine: Machine, work: Correlation) -> None:
        self._machine, self._work = machine, work
        self._channels_inside = work.x.is_dense_along(2)
        kind = working_element(work.w.dtype)
        groups, outputs = work.w.shape[:2]
        width = register_tile(machine.form, kind.name, outputs).columns
        self._weights = work.w.permuted(0, 1, *_window_axes(self._channels_inside))
        shape = (groups, ceil_div(outputs, width), *self._weights.shape[2:], width)
        self._panels = Strided(BUFFERS[1], kind.name, shape, dense_strides(shape))
        if multiplies_pairs(machine, work.x.dtype, work.w.dtype) and shape[5] % 2 == 0:
            self._weights = self._weights.split(5, shape[5] // 2)
            shape = (*shape[:5], shape[5] // 2, width, 2)
            pairs = Strided(BUFFERS[1], work.w.dtype, shape, dense_strides(shape))
            self._panels = pairs.permuted(*range(6), 7, 6)

    @property
    def packing(self) -> Packing:
        """How the weights are packed."""
        panels = self._panels
        key = f"panels {panels.dtype} {panels.shape} {self._channels_inside}"
        return Packing(nbytes=panels.size * panels.itemsize, build=self._build_packer, key=key)

    def build(self) -> Run:
        """Return the run that takes the packed weights."""
        panels = self._panels
        group_bytes = math.prod(panels.shape[1:]) * panels.itemsize
        group_stride = group_bytes // working_element(panels.dtype).size
        b = Matrix(panels.place, panels.dtype, (), (), group_stride)
        product = product_of(self._work, self._channels_inside)._replace(b=b, packed=True)
        return Program(Tiling(self._machine, product).steps()).run

    def _build_packer(self) -> Run:
        return Program(panel_steps(self._machine, self._weights, self._panels)).run


def panel_steps(machine: Machine, weights: Strided, panels: Strided) -> list[Step]:
    """Pack (group, output, ...) as (group, panel, ..., lane), and fill the last panel with 0."""
    weights = as_packer_input(weights)
    lane, width = len(panels.shape) - 1, panels.shape[-1]
    whole, rest = divmod(weights.shape[1], width)
    steps = [zero_step(machine, panels.sliced(1, whole, 1))] if rest else []
    for first, number, used in ((0, whole, width), (whole, 1, rest)):
        if number and used:
            source = weights.sliced(1, first * width, number * used).split(1, number)
            source = source.permuted(0, 1, *range(3, lane + 1), 2)
            target = panels.sliced(1, first, number).sliced(lane, 0, used)
            steps.append(copy_step(machine, source, target))
    return steps


def _window_axes(channels_inside: bool) -> tuple[int, ...]:
    return (*SPATIAL, 2) if channels_inside else (2, *SPATIAL)


def _unfolded(work: Correlation, channels_inside: bool) -> Matrix:
    return unfolded(work.x, work.y.shape[3:], work.w.shape[3:], work.geometry, channels_inside)


def product_of(work: Correlation, channels_inside: bool) -> Multiplication:
    """Return it as a product whose depth runs over a window, with the channels inside or not."""
    return Multiplication(
        a=_unfolded(work, channels_inside),
        b=matrix(work.w, 0, _window_axes(channels_inside), (1,)),
        out=matrix(work.y, 1, _PIXELS, (2,)),
        groups=work.groups,
        bias=matrix(work.bias, 0, (), (1,)) if work.bias else None,
        residual=matrix(work.residual, 1, _PIXELS, (2,)) if work.residual else None,
        activation=work.activation,
    )
