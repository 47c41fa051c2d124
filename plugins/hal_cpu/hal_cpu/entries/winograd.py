"""Plans Winograd's convolution: small windows at stride 1, forward and for the data's gradient."""

from __future__ import annotations

import math
from array import array

from hal_core.contract import Packing, Run, ceil_div, dense_strides, pad_down, pad_up
from hal_cpu import tuning
from hal_cpu.entries.conv_gemm import panel_steps
from hal_cpu.entries.correlation import SPATIAL, Correlation
from hal_cpu.entries.elementwise import copy_step
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.entries.registers import microkernels, register_tile, share_sizes
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.kernels.polynomials import PAIRS, outputs_of
from hal_cpu.kernels.winograd import (
    Image,
    Patches,
    Planes,
    Window,
    Winograd,
    winograd,
    winograd_patches,
    winograd_weights,
)
from hal_cpu.programs import BUFFERS, NOWHERE, WORKSPACE, Place, Program, Step, kernel_step

_TYPE, _SIZE, _LINE = "float32", 4, 16
_STAGING_CYCLES = 0.6
_USUAL_POINTS = Window(3, 3).points
_WINDOWS = {(1, 3, 3), (1, 5, 5)} | {w for n in PAIRS for w in ((1, 1, n), (1, n, 1))}
"""7 x 7 would lose too many digits."""


def applies(machine: Machine, work: Correlation) -> bool:
    """Say whether the kernel can do it."""
    lanes = lanes_of(machine.form, _TYPE)
    return (
        work.x.dtype != "float64"
        and work.groups == 1
        and work.w.shape[3:] in _WINDOWS
        and work.x.shape[3] == work.y.shape[3] == 1
        and work.before[0] == 0
        and work.stride == work.dilation == (1, 1, 1)
        and work.w.shape[1] % lanes == work.w.shape[2] % lanes == 0
    )


class WinogradPlan:
    """Images that are not channels-last float32 pass through the workspace, a few at a time."""

    def __init__(self, machine: Machine, work: Correlation) -> None:
        self._machine, self._work = machine, work
        self._outputs, self._inputs = work.w.shape[1:3]
        self._window = window_of(work)
        self._points = self._window.points
        self._tile = tile = register_tile(machine.form, _TYPE, self._outputs)
        self._panels = ceil_div(self._outputs, tile.columns)
        self._patches_per_image = math.prod(grid_of(work))
        self._weight_plane = plane_size(self._inputs * tile.columns)
        self._weight_bytes = self._panels * self._points * self._weight_plane * _SIZE
        self._far = self._weight_bytes > tuning.WINOGRAD_CACHED_WEIGHT_BYTES
        self._block = tuning.WINOGRAD_PATCHES[self._far] * (1 if min(self._window) > 1 else 3)
        room = machine.l2_bytes * tuning.WINOGRAD_SUMS_SHARE_OF_CACHE
        chunk = max(
            int(room) // (self._points * self._block * _SIZE), tuning.WINOGRAD_COLUMNS[self._far]
        )
        self._chunk = min(
            max(pad_down(chunk, tile.columns), tile.columns), self._panels * tile.columns
        )
        self._input_slot = self._points * plane_size(self._block * row_size(self._inputs))
        self._sums_slot = self._points * plane_size(self._block * self._chunk)
        self._scratch_bytes = machine.threads * (self._input_slot + self._sums_slot) * _SIZE

        self._stages_x = not is_usable(work.x)
        self._stages_y = not all(is_usable(each) for each in (work.y, work.residual) if each)
        staged = work.x.size * self._stages_x + work.y.size * self._stages_y
        self._staged_per_image = staged // work.x.shape[0]
        self._staging_bytes = 0
        if staged:
            self._staging_bytes = max(self._staged_per_image * _SIZE, tuning.WINOGRAD_STAGING_BYTES)
        self._widens_bias = work.bias is not None and work.bias.dtype != _TYPE

    @property
    def workspace_bytes(self) -> int:
        """It does not depend on the batch."""
        return self._scratch_bytes + self._staging_bytes + self._widens_bias * self._outputs * _SIZE

    @property
    def packing(self) -> Packing:
        """How the weights are transformed."""
        key = f"winograd {self._tile.columns}"
        return Packing(nbytes=self._weight_bytes, build=self._build_packer, key=key)

    def pays(self, *, constant_weights: bool) -> bool:
        """Estimate whether it beats the direct product."""
        images = tuning.WINOGRAD_ASSUMED_BATCH
        patches, lanes = images * self._patches_per_image, self._tile.lanes
        direct = (
            math.prod(self._window)
            * self._inputs
            * self._tile.cycles(images * self._work.pixels, self._outputs)
        )
        products = self._points * (self._inputs + 8) * self._tile.cycles(patches, self._outputs)
        one_pass = self._weight_bytes / tuning.MEMORY_BYTES_PER_CYCLE
        cycles = max(products, one_pass) + (0 if constant_weights else one_pass)
        cycles += patches * (self._inputs + self._outputs) / lanes * transform_cycles(self._window)
        cycles += images * self._staged_per_image * _STAGING_CYCLES
        return cycles * tuning.WINOGRAD_GAIN < direct

    def build(self) -> Run:
        """Return the run that takes the transformed weights."""
        machine, work, steps = self._machine, self._work, []
        staging, batch = WORKSPACE.at(self._scratch_bytes), work.x.shape[0]
        if work.bias and self._widens_bias:
            wide = work.bias._replace(place=staging.at(self._staging_bytes), dtype=_TYPE)
            steps.append(copy_step(machine, work.bias, wide))
            work = work._replace(bias=wide)
        at_once = batch
        if self._staging_bytes:
            at_once = self._staging_bytes // (self._staged_per_image * _SIZE)
        for first in range(0, batch, at_once):
            images = min(at_once, batch - first)
            x, y = work.x.sliced(0, first, images), work.y.sliced(0, first, images)
            residual = work.residual.sliced(0, first, images) if work.residual else None
            part = work._replace(x=x, y=y, residual=residual)
            if self._stages_x:
                part = part._replace(x=_channels_last(x, staging))
                steps.append(copy_step(machine, x, part.x))
            if self._stages_y:
                staged = _channels_last(y, staging.at(x.size * _SIZE * self._stages_x))
                part = part._replace(y=staged, residual=staged if residual else None)
                steps += [copy_step(machine, residual, staged)] if residual else []
            steps += self._steps(part)
            steps += [copy_step(machine, part.y, y)] if self._stages_y else []
        return Program(steps).run

    def _steps(self, work: Correlation) -> list[Step]:
        machine, threads = self._machine, self._machine.threads
        patches = work.x.shape[0] * self._patches_per_image
        blocks, groups = ceil_div(patches, self._block), 1
        cycles = self._points * self._inputs * self._tile.cycles(patches, self._outputs)
        parallel = threads > 1 and cycles > 2 * tuning.SMALLEST_TILE_CYCLES
        # With few patches, threads that each took some would all stream the same weights.
        few = blocks <= threads and (self._far or patches < threads * self._block * 0.6)
        if parallel and few:
            groups = min(
                ceil_div(self._outputs, self._chunk), threads * 2 * tuning.TILES_PER_THREAD
            )
            groups = min(pad_up(groups, threads), self._panels)
            blocks = max(blocks, min(ceil_div(threads, groups), ceil_div(patches, self._tile.rows)))
        elif parallel:
            blocks = min(pad_up(blocks, threads), patches)
        heights = share_sizes(patches, blocks)
        kernels, owners = microkernels(machine.form, _TYPE, self._tile, heights, self._outputs)
        shared = groups > 1
        zeros, transforms = patches_of(work, work.x, patches if shared else max(heights))
        plan = Winograd(
            kernels=kernels,
            patches=transforms._replace(number=patches, blocks=blocks),
            input_slot=0 if shared else self._input_slot,
            y=_image(work.y),
            residual=_image(work.residual) if work.residual else Image(),
            outputs=self._outputs,
            column_groups=groups,
            chunk_columns=self._chunk,
            sums_offset=threads * self._input_slot,
            sums_plane=plane_size(max(heights) * self._chunk),
            sums_slot=self._sums_slot,
            weight_plane=self._weight_plane,
        )
        code = kernel(machine.form, winograd, self._window, work.activation)
        bias, residual = (each.place if each else NOWHERE for each in (work.bias, work.residual))
        places = (work.x.place, BUFFERS[1], bias, residual, work.y.place, WORKSPACE)
        step = kernel_step(code, plan, blocks * groups, places, [*owners, zeros])
        if not shared:
            return [step]
        ends = work.x.place, WORKSPACE
        return [transform_step(machine, self._window, plan.patches, ends, zeros), step]

    def _build_packer(self) -> Run:
        machine, width, plane = self._machine, self._tile.columns, self._weight_plane
        shape = (1, self._panels, 1, *self._window, self._inputs, width)
        strides = (0, self._points * plane, 0, self._window.width * plane, plane, width, 1)
        taps = Strided(BUFFERS[1], _TYPE, shape, strides)
        steps = panel_steps(machine, self._work.w.permuted(0, 1, *SPATIAL, 2), taps)
        used = self._inputs * width
        per_tile = machine.units_per_tile(self._panels * self._inputs, self._points * width)
        planes = Planes(used, plane, ceil_div(self._inputs, per_tile))
        code = kernel(machine.form, winograd_weights, self._window, False)
        tiles = self._panels * planes.parts
        return Program([*steps, kernel_step(code, planes, tiles, [BUFFERS[1]])]).run


def window_of(work: Correlation) -> Window:
    """Return its taps."""
    return Window(*work.w.shape[4:])


def transform_cycles(window: Window) -> float:
    """Estimate the cycles for one vector of one patch, in or out."""
    return tuning.WINOGRAD_TRANSFORM_CYCLES * window.points / _USUAL_POINTS


def grid_of(work: Correlation) -> tuple[int, int]:
    """Return the patches of one image, down and across."""
    down, across = map(outputs_of, window_of(work))
    return ceil_div(work.y.shape[4], down), ceil_div(work.y.shape[5], across)


def patches_of(work: Correlation, image: Strided, room: int) -> tuple[object, Patches]:
    """Describe an image's transforms, with room for that many, and give what must outlive them."""
    channels = image.shape[2]
    zeros, row = array("f", bytes(_SIZE * channels)), row_size(channels)
    return zeros, Patches(
        image=_image(image),
        channels=channels,
        before=(work.before[1], work.before[2]),
        grid=grid_of(work),
        row=row,
        plane=plane_size(room * row),
        zeros=zeros.buffer_info()[0],
    )


def transform_step(
    machine: Machine,
    window: Window,
    patches: Patches,
    source_and_target: tuple[Place, Place],
    owner: object,
    *,
    gradient: bool = False,
) -> Step:
    """Return the step in which all threads transform these patches."""
    cycles = patches.channels / lanes_of(machine.form, _TYPE) * transform_cycles(window)
    blocks = ceil_div(patches.number, machine.units_per_tile(patches.number, cycles))
    code = kernel(machine.form, winograd_patches, window, gradient)
    return kernel_step(code, patches._replace(blocks=blocks), blocks, source_and_target, [owner])


def row_size(channels: int) -> int:
    """Return the room for one transformed patch, such that a strip's rows share no cache set."""
    return channels + (0 if channels % 256 else _LINE)


def plane_size(elements: int) -> int:
    """An odd number of cache lines, so that the planes' starts fall in different sets."""
    return pad_up(elements, 2 * _LINE) + _LINE


def is_usable(image: Strided) -> bool:
    """Say whether the transforms can read or write it where it lies."""
    return image.dtype == _TYPE and image.is_dense_along(2)


def _channels_last(image: Strided, place: Place) -> Strided:
    return Strided(place, _TYPE, image.shape, dense_strides(image.shape, (0, *SPATIAL, 1, 2)))


def _image(image: Strided) -> Image:
    return Image(image.shape[4], image.shape[5], image.strides[0], *image.strides[4:])
