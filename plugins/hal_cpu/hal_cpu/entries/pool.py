"""Max and average pooling."""

from __future__ import annotations

import math

from hal_core.contract import Entry, PoolKind, PoolProblem, Run, ceil_div, pad_up
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.numbers import lanes_of
from hal_cpu.kernels.pooling import Pooling, pooling
from hal_cpu.kernels.windows import Slide, Strides
from hal_cpu.programs import BUFFERS, Program, kernel_step

_VECTORS = 4
_PIXEL_CYCLES = 50


def entries(machine: Machine, problem: PoolProblem) -> list[Entry]:
    """Offer the one entry. It takes any strides, but has vectors only along dense channels."""
    x = Strided.of(problem.x, BUFFERS[0]).padded_to(5, at=2)
    y = Strided.of(problem.y, BUFFERS[1]).padded_to(5, at=2)
    lanes = lanes_of(machine.form, x.dtype)
    while "int" in x.dtype and 2 * lanes <= min(x.shape[1], machine.form.vector_bytes):
        lanes *= 2
    dense = x.is_dense_along(1) and y.is_dense_along(1)
    # Changing the layout pays only where windows overlap, so that inputs are read repeatedly.
    overlaps = y.size * math.prod(problem.window) > x.size
    rank = 50 if dense or x.shape[1] < lanes or not overlaps else -1
    lanes = lanes if dense and x.shape[1] >= lanes else 1
    return [Entry(name="pool", build=lambda: _build(machine, problem, x, y, lanes), rank=rank)]


def _build(machine: Machine, problem: PoolProblem, x: Strided, y: Strided, lanes: int) -> Run:
    missing, channels = 5 - problem.x.ndim, x.shape[1]
    padding = ((0, 0),) * missing + problem.padding
    window, stride, dilation = (
        (1,) * missing + sizes for sizes in (problem.window, problem.stride, problem.dilation)
    )
    slides = tuple(
        Slide(size, count, taps, step if count > 1 else 1, before, gap if taps > 1 else 1)
        for size, count, taps, step, (before, _), gap in zip(
            x.shape[2:], y.shape[2:], window, stride, padding, dilation, strict=True
        )
    )
    counted = padding if problem.count_padding else ((0, 0),) * 3
    vectors = _VECTORS if channels >= _VECTORS * lanes else 1
    pixels = y.size // channels
    block = lanes * vectors
    if x.is_dense_along(1):
        block = pad_up(ceil_div(channels, ceil_div(machine.threads, pixels)), block)
    cycles = math.prod(window) * ceil_div(block, lanes) * 2 + _PIXEL_CYCLES
    blocks = ceil_div(channels, block)
    per_tile = min(machine.units_per_tile(pixels * blocks, cycles), pixels)
    plan = Pooling(
        slides=slides,
        x=Strides(x.strides[0], x.strides[1], x.strides[2:]),
        y=Strides(y.strides[0], y.strides[1], y.strides[2:]),
        counted_before=tuple(before for before, _ in counted),
        counted_sizes=tuple(
            size + sum(pad) for size, pad in zip(x.shape[2:], counted, strict=True)
        ),
        channels=channels,
        block_channels=block,
        pixels=pixels,
        pixels_per_tile=per_tile,
    )
    average = problem.kind is PoolKind.AVERAGE
    code = kernel(machine.form, pooling, x.dtype, average, lanes, vectors)
    return Program([kernel_step(code, plan, ceil_div(pixels, per_tile) * blocks, BUFFERS[:2])]).run
