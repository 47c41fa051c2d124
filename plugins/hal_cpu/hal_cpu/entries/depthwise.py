"""Depthwise convolution in all three directions, and narrow groups forward, on dense channels."""

from __future__ import annotations

import math

from hal_core.contract import Packing, ceil_div, dense_strides, pad_up
from hal_cpu import tuning
from hal_cpu.entries.correlation import SPATIAL, Correlation, as_packer_input
from hal_cpu.entries.elementwise import copy_step, sum_steps, zero_step
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.depthwise import (
    TABLE_WORDS,
    Depthwise,
    depthwise,
    depthwise_weight_gradient,
    tap_words,
)
from hal_cpu.kernels.depthwise_sliding import Sliding, depthwise_sliding
from hal_cpu.kernels.numbers import lanes_of, working_element
from hal_cpu.programs import BUFFERS, NOWHERE, WORKSPACE, Place, Program, Step, kernel_step

_NARROW_GROUPS = 2, 4, 8  # The matrix product is as fast for wider ones.
_MOST_TAPS_IN_REGISTERS = 7
_MOST_SLIDING_LINES = 64
_SPARSEST_PIXELS = 4
_GRADIENT_VECTORS = 4
_LINE_CYCLES = 12
_CHANNEL_BLOCK = 32


def is_depthwise(work: Correlation) -> bool:
    """Say whether each of several channels is filtered on its own, with a window that fits."""
    return work.groups > 1 and work.w.shape[1:3] == (1, 1) and _fits(work)


def has_narrow_groups(machine: Machine, work: Correlation) -> bool:
    """Say whether groups map a few channels to as many, and a vector holds whole groups."""
    groups, filters, group = work.w.shape[:3]
    is_narrow = group in _NARROW_GROUPS and filters == group <= lanes_of(machine.form, work.x.dtype)
    return groups > 1 and is_narrow and _fits(work) and has_dense_channels(work)


def _fits(work: Correlation) -> bool:
    return math.prod(work.w.shape[3:]) * tap_words(1) <= TABLE_WORDS


def has_dense_channels(work: Correlation) -> bool:
    """Say whether vectors can run along the channels of all its images."""
    images = filter(None, (work.x, work.y, work.residual))
    return all(image.is_dense_along(2) and image.strides[1] == image.shape[2] for image in images)


def taps_by_channel(weights: Strided, place: Place) -> Strided:
    """Return weights of this shape in their working type, with the channels innermost."""
    strides = dense_strides(weights.shape, (*SPATIAL, 2, 0, 1))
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
    channels, group, dtype = _channels(work), work.w.shape[2], work.x.dtype
    lanes = min(lanes_of(machine.form, dtype), 1 << channels.bit_length() - 1)
    run, width = _choose_run(work), work.y.shape[5]
    units = work.y.size // (channels * width) * ceil_div(width, run)
    block = _block_channels(machine, work)
    taps = math.prod(work.w.shape[3:])
    can_slide = _can_slide(work)
    lines = taps // work.w.shape[5] if can_slide else taps
    cycles = ceil_div(block, lanes) * run * (taps * group / 2 + 2) + lines * _LINE_CYCLES
    blocks = ceil_div(channels, block)
    parts = ceil_div(units, machine.units_per_tile(units * blocks, cycles))
    if parts > 1 and blocks == 1:
        parts = min(pad_up(parts, machine.threads), units)
    plan = _plan(work, block, units, parts)
    if block == channels and work.x.size * work.x.itemsize > tuning.DEPTHWISE_PREFETCH_BYTES:
        plan = plan._replace(prefetched_rows=min(work.stride[1], work.w.shape[4]))
    if can_slide:
        sliding = _sliding(work, lanes, run, plan.prefetched_rows)
        code = kernel(machine.form, depthwise_sliding, sliding)
        zeros = work.x.zeros(sliding.inputs * sliding.x_pixel)
    else:
        bias_dtype = work.bias.dtype if work.bias else dtype
        code = kernel(
            machine.form, depthwise, dtype, bias_dtype, work.activation, lanes, run, group
        )
        zeros = work.x.zeros(channels)
    plan = plan._replace(zeros=zeros.buffer_info()[0])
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


def _channels(work: Correlation) -> int:
    return math.prod(work.w.shape[:2])


def _block_channels(machine: Machine, work: Correlation) -> int:
    """Split the channels only where there are too few pixels for the threads."""
    pixels, channels = work.y.size // _channels(work), _channels(work)
    blocks = 1 if pixels >= machine.threads * tuning.OWN_PIXELS else machine.threads
    return min(pad_up(ceil_div(channels, blocks), _CHANNEL_BLOCK), channels)


def _can_slide(work: Correlation) -> bool:
    """Say whether the sliding kernel takes it. Its line of zeros has the pixels' gaps too."""
    return (
        is_depthwise(work)
        and 1 < work.w.shape[5] <= _MOST_TAPS_IN_REGISTERS
        and work.stride[2] <= 2
        and work.dilation[2] == 1
        and math.prod(work.w.shape[3:5]) <= _MOST_SLIDING_LINES
        and work.groups <= work.x.strides[5] <= work.groups * _SPARSEST_PIXELS
    )


def _sliding(work: Correlation, lanes: int, run: int, prefetched_lines: int) -> Sliding:
    return Sliding(
        dtype=work.x.dtype,
        bias_dtype=work.bias.dtype if work.bias else None,
        activation=work.activation,
        lanes=lanes,
        outputs=run,
        lines=math.prod(work.w.shape[3:5]),
        taps=work.w.shape[5],
        stride=work.stride[2],
        padding=work.width_padding,
        x_pixel=work.x.strides[5],
        y_pixel=work.y.strides[5],
        residual_pixel=work.residual.strides[5] if work.residual else None,
        tap_distance=work.w.strides[5],
        prefetched_lines=prefetched_lines,
    )


def _choose_run(work: Correlation) -> int:
    """Return how many neighbouring outputs are summed at once."""
    width, taps = work.y.shape[5], math.prod(work.w.shape[3:])
    streams = work.x.size * work.x.itemsize > tuning.DEPTHWISE_STREAMED_BYTES
    longest = min(width, tuning.DEPTHWISE_STREAMED_RUN) if streams else width
    fitting = [
        run
        for run in tuning.DEPTHWISE_RUNS
        if run <= longest and taps * tap_words(run) <= TABLE_WORDS
    ]
    return min(fitting, key=lambda run: ceil_div(width, run) * (run + 2))


def _plan(work: Correlation, block: int, units: int, parts: int) -> Depthwise:
    tap_strides = work.w.strides[3:]
    return Depthwise(
        work.slides, *work.image_strides, tap_strides, _channels(work), block, units, parts
    )
