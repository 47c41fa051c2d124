"""Depthwise convolution in all three directions, for images whose channels are dense."""

from __future__ import annotations

import math
from array import array

from hal_core.contract import Packing, ceil_div, dense_strides, pad_up
from hal_cpu import tuning
from hal_cpu.entries.correlation import SPATIAL, Correlation, as_packer_input
from hal_cpu.entries.elementwise import copy_step, sum_steps, zero_step
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.depthwise import (
    TABLE_WORDS,
    Depthwise,
    Run,
    depthwise,
    depthwise_weight_gradient,
)
from hal_cpu.kernels.numbers import lanes_of, working_element
from hal_cpu.kernels.windows import Slide, Strides
from hal_cpu.programs import BUFFERS, NOWHERE, WORKSPACE, Place, Program, Step, kernel_step

_MOST_TAPS_IN_REGISTERS = 7
_GRADIENT_VECTORS = 4
_LINE_CYCLES = 12
_CHANNEL_BLOCK = 32


def is_depthwise(work: Correlation) -> bool:
    """Say whether each of several channels is filtered on its own, with a window that fits."""
    fits = math.prod(work.w.shape[3:]) * Run(1).words <= TABLE_WORDS
    return work.groups > 1 and work.w.shape[1:3] == (1, 1) and fits


def has_dense_channels(work: Correlation) -> bool:
    """Say whether vectors can run along the channels of all its images."""
    return all(image.is_dense_along(1) for image in (work.x, work.y, work.residual) if image)


def taps_by_channel(weights: Strided, place: Place) -> Strided:
    """Return weights of this shape in their working type, with the channels innermost."""
    strides = dense_strides(weights.shape, (1, 2, *SPATIAL, 0))
    return Strided(place, working_element(weights.dtype).name, weights.shape, strides)


def packing(machine: Machine, weights: Strided) -> Packing:
    """Return the packing that makes `taps_by_channel`."""
    packed = taps_by_channel(weights, BUFFERS[1])
    return Packing(
        nbytes=packed.size * packed.itemsize,
        build=lambda: Program([copy_step(machine, as_packer_input(weights), packed)]).run,
        key="taps by channel",
    )


def correlate(machine: Machine, work: Correlation) -> list[Step]:
    """Return the step of a correlation whose weights are packed."""
    channels, dtype = work.groups, work.x.dtype
    lanes = min(lanes_of(machine.form, dtype), 1 << channels.bit_length() - 1)
    run, width = _choose_run(work), work.y.shape[5]
    units = work.y.size // (channels * width) * ceil_div(width, run.outputs)
    block = _block_channels(machine, work)
    taps = math.prod(work.w.shape[3:])
    cycles = ceil_div(block, lanes) * run.outputs * (taps / 2 + 2) + taps / run.taps * _LINE_CYCLES
    blocks = ceil_div(channels, block)
    parts = ceil_div(units, machine.units_per_tile(units * blocks, cycles))
    if parts > 1 and blocks == 1:
        parts = min(pad_up(parts, machine.threads), units)
    zeros = array("d", bytes(8 * channels))
    plan = _plan(work, block, units, parts)._replace(zeros=zeros.buffer_info()[0])
    if block == channels and work.x.size * work.x.itemsize > tuning.DEPTHWISE_PREFETCH_BYTES:
        plan = plan._replace(prefetched_rows=min(work.stride[1], work.w.shape[4]))
    bias_dtype = work.bias.dtype if work.bias else dtype
    code = kernel(machine.form, depthwise, dtype, bias_dtype, work.activation, lanes, run)
    operands = (work.x, work.w, work.bias, work.residual, work.y)
    places = [operand.place if operand else NOWHERE for operand in operands]
    return [kernel_step(code, plan, parts * blocks, places, [zeros])]


def gradient_workspace_bytes(machine: Machine, work: Correlation) -> int:
    """Return the room for each part's sums. It does not depend on the batch."""
    return _most_parts(machine) * work.w.size * working_element(work.w.dtype).size


def weight_gradient(machine: Machine, work: Correlation) -> list[Step]:
    """Return the steps that compute `w` from `x` and `y`."""
    sums, lanes = taps_by_channel(work.w, WORKSPACE), lanes_of(machine.form, work.x.dtype)
    rows = work.y.size // (work.groups * work.y.shape[5])
    per_tile = machine.units_per_tile(rows, sums.size * work.y.shape[5] / lanes)
    parts = min(_most_parts(machine), 1 << ceil_div(rows, per_tile).bit_length() - 1)
    block = _block_channels(machine, work)
    plan = _plan(work._replace(w=sums), block, rows, parts)
    code = kernel(machine.form, depthwise_weight_gradient, work.x.dtype, lanes, _GRADIENT_VECTORS)
    tiles = parts * ceil_div(work.groups, block)
    return [
        zero_step(machine, Strided(WORKSPACE, sums.dtype, (parts * sums.size,), (1,))),
        kernel_step(code, plan, tiles, (work.x.place, work.y.place, WORKSPACE)),
        *sum_steps(machine, WORKSPACE, sums.dtype, parts, sums.size),
        copy_step(machine, sums, work.w),
    ]


def _most_parts(machine: Machine) -> int:
    return 1 << (machine.threads * tuning.TILES_PER_THREAD - 1).bit_length()


def _block_channels(machine: Machine, work: Correlation) -> int:
    """Split the channels only where there are too few pixels for the threads."""
    pixels, channels = work.y.size // work.groups, work.groups
    blocks = 1 if pixels >= machine.threads * tuning.OWN_PIXELS else machine.threads
    return min(pad_up(ceil_div(channels, blocks), _CHANNEL_BLOCK), channels)


def _choose_run(work: Correlation) -> Run:
    width, taps, stride = work.y.shape[5], work.w.shape[5], work.stride[2]
    slides = 1 < taps <= _MOST_TAPS_IN_REGISTERS and stride <= 2 and work.dilation[2] == 1
    streams = work.x.size * work.x.itemsize > tuning.DEPTHWISE_STREAMED_BYTES
    longest = min(width, tuning.DEPTHWISE_STREAMED_RUN) if streams else width
    lengths = [length for length in tuning.DEPTHWISE_RUNS if length <= longest]
    runs = [Run(n, taps, stride) if slides else Run(n) for n in lengths]
    window = math.prod(work.w.shape[3:])
    fitting = [run for run in runs if window // run.taps * run.words <= TABLE_WORDS] or [Run(1)]
    return min(fitting, key=lambda run: ceil_div(width, run.outputs) * (run.outputs + 2))


def _plan(work: Correlation, block: int, units: int, parts: int) -> Depthwise:
    x, y, residual = (
        Strides(image.strides[0], 1, image.strides[3:]) if image else Strides()
        for image in (work.x, work.y, work.residual)
    )
    slides = tuple(
        Slide(work.x.shape[axis], work.y.shape[axis], work.w.shape[axis], *geometry)
        for axis, geometry in zip(SPATIAL, work.geometry, strict=True)
    )
    return Depthwise(slides, x, y, residual, work.w.strides[3:], work.groups, block, units, parts)
