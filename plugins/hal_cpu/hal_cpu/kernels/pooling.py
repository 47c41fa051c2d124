"""Max and average pooling, with vectors along the channels. Operands: (x, y)."""

from __future__ import annotations

import math
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import Pointer, Value, element
from hal_cpu.kernels.numbers import read, working_element, write
from hal_cpu.kernels.windows import SLIDES, Slide, Strides, each_row_part, steps_within

_LEAST = {"int8": -128, "uint8": 0}


class Pooling(NamedTuple):
    """A tile is some output pixels of one block of channels."""

    slides: tuple[Slide, ...] = SLIDES
    x: Strides = Strides()
    y: Strides = Strides()
    counted_before: tuple[Word, ...] = (0, 0, 0)
    counted_sizes: tuple[Word, ...] = (0, 0, 0)
    """The padding before, and the whole length, of what an average's divisor counts."""
    channels: Word = 1
    block_channels: Word = 1
    pixels: Word = 1
    pixels_per_tile: Word = 1


class _Taps(NamedTuple):
    """The real inputs of a window, along one axis."""

    offset: Value
    number: Value
    step: Value
    counted: Value


def _taps(plan: Pooling, axis: int, output: Value) -> _Taps:
    slide, stride = plan.slides[axis], plan.x.spatial[axis]
    start = output * slide.stride - slide.before
    first, end = steps_within(start, slide.dilation, slide.taps, slide.inputs)
    counted_start = start + plan.counted_before[axis]
    low, high = steps_within(counted_start, slide.dilation, slide.taps, plan.counted_sizes[axis])
    offset = (start + first * slide.dilation) * stride
    return _Taps(offset, end - first, slide.dilation * stride, high - low)


def pooling(module: Module, dtype: str, average: bool, lanes: int, vectors: int) -> None:
    """Emit the task. There are at least `lanes * vectors` channels, dense unless `lanes` is 1."""
    with module.function("main", 4) as code:
        plan, operands = code.read(Pooling, code.arguments[0]), code.pointer(code.arguments[1])
        x, y = (code.pointer(operands[index], element(dtype)) for index in range(2))
        blocks = (plan.channels + plan.block_channels - 1) // plan.block_channels
        part, block = divmod(code.arguments[2], blocks)
        first, low = part * plan.pixels_per_tile, block * plan.block_channels
        end = (first + plan.pixels_per_tile).at_most(plan.pixels)
        high = (low + plan.block_channels).at_most(plan.channels)
        with each_row_part(code, plan.slides, plan.slides[2].outputs, first, end) as row:
            outer = [_taps(plan, axis, output) for axis, output in enumerate(row.position)]
            with code.loop(row.end, start=row.first) as across:
                window = [*outer, _taps(plan, 2, across)]
                corner = x + row.image * plan.x.batch
                for taps in window:
                    corner += taps.offset
                target = y + plan.y.offset(row.image, (*row.position, across))
                with code.loop(high, start=low, step=lanes * vectors) as unclipped:
                    # The last channels move back, and are computed a second time.
                    channel = unclipped.at_most(plan.channels - lanes * vectors)
                    gap = plan.x.channel if lanes == 1 else lanes
                    source = corner + channel * plan.x.channel
                    results = _reduce(code, source, window, gap, average, lanes, vectors)
                    for index, result in enumerate(results):
                        place = target + (channel + index * lanes) * plan.y.channel
                        if result.is_float:
                            write(code, place, result)
                        else:
                            place.store(result)


def _reduce(
    code: Code,
    corner: Pointer,
    window: list[_Taps],
    gap: Value | int,
    average: bool,
    lanes: int,
    vectors: int,
) -> list[Value]:
    dtype = corner.element.name
    scalar = corner.element.storage if dtype in _LEAST else working_element(dtype).storage
    identity = code.constant(0 if average else _LEAST.get(dtype, -math.inf), scalar, lanes)

    def combine(total: Value, value: Value) -> Value:
        if dtype in _LEAST:
            return value.apply("smax" if dtype == "int8" else "umax", total)
        return total + value if average else value.is_nan().select(value, total.at_least(value))

    totals = [code.variable(identity) for _ in range(vectors)]
    with code.loop(window[0].number) as deep, code.loop(window[1].number) as down:
        line = corner + deep * window[0].step + down * window[1].step
        # A sum for each line keeps the rounding of a large window small.
        parts = [code.variable(identity) for _ in totals] if average else totals
        with code.loop(window[2].number) as across:
            for index, part in enumerate(parts):
                place = line + across * window[2].step + gap * index
                part.value = combine(part.value, read(code, place, lanes))
        for total, part in zip(totals, parts, strict=True) if average else ():
            total.value += part.value
    if not average:
        return [total.value for total in totals]
    counts = [taps.counted.cast("sitofp", scalar) for taps in window]
    divisor = counts[0] * counts[1] * counts[2]
    return [total.value / divisor for total in totals]
