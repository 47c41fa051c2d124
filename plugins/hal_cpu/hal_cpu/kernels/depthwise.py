"""Convolution with one channel in each group, or a few, with vectors along dense channels."""

from __future__ import annotations

from typing import NamedTuple

from hal_core.contract import pad_up
from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import I64, WORD, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.numbers import read, working_element, write
from hal_cpu.kernels.windows import (
    SLIDES,
    RowPart,
    Slide,
    Strides,
    each_row_part,
    place_of_tap,
    prefetch_share,
    steps_within,
)

TABLE_WORDS = 4096


def tap_words(outputs: int) -> int:
    """Return a tap's room in the table: the addresses of its inputs, then of its weights."""
    return pad_up(outputs + 1, 4)


class Depthwise(NamedTuple):
    """A tile is some units (runs, or rows for a gradient) of one block of channels."""

    slides: tuple[Slide, ...] = SLIDES
    x: Strides = Strides()
    y: Strides = Strides()
    residual: Strides = Strides()
    tap_strides: tuple[Word, ...] = (0, 0, 0)
    channels: Word = 1
    block_channels: Word = 1
    units: Word = 1
    parts: Word = 1
    zeros: Word = 0
    """The address of a pixel of padding."""
    prefetched_rows: Word = 0
    """So many of the window's last rows are new to the cache, and asked for one run ahead."""


def tile_range(code: Code, plan: Depthwise) -> tuple[Value, Value, Value, Value, Value]:
    """Return the tile's part, its first and end unit, and its first and end channel."""
    block, part = divmod(code.arguments[2], plan.parts)
    first, units = share(part, plan.parts, plan.units)
    low = block * plan.block_channels
    return part, first, first + units, low, (low + plan.block_channels).at_most(plan.channels)


def depthwise(
    module: Module,
    dtype: str,
    bias_dtype: str,
    activation: str | None,
    lanes: int,
    run: int,
    group: int,
) -> None:
    """Emit the task for operands (x, packed weights, bias, residual, y), of any geometry.

    A run of neighbouring outputs is summed at once. `group` channels make as many outputs, and
    a vector holds whole groups.
    """
    kind, working = element(dtype), working_element(dtype)
    with module.function("main", 4) as code:
        plan, operands = code.read(Depthwise, code.arguments[0]), code.pointer(code.arguments[1])
        kinds = (kind, working, element(bias_dtype), kind, kind)
        x, w, bias, residual, y = (code.pointer(operands[i], each) for i, each in enumerate(kinds))
        _, first, end, low, high = tile_range(code, plan)
        table, width = code.stack(WORD, TABLE_WORDS), plan.slides[2].outputs
        per_row = (width + run - 1) // run
        with (
            each_row_part(code, plan.slides, per_row, first, end) as row,
            code.loop(row.end, start=row.first) as number,
        ):
            # The last run and the last channels move back, and are computed a second time.
            left = (number * run).at_most(width - run)
            used = _list_taps(code, plan, run, row, left, x, w, table)
            target = y + plan.y.offset(row.image, (*row.position, left))
            addend = residual + plan.residual.offset(row.image, (*row.position, left))
            following = (*row.position, left + run)
            corner = [
                at * s.stride - s.before for at, s in zip(following, plan.slides, strict=True)
            ]
            coming = x + plan.x.offset(row.image, corner)
            line_step = plan.slides[1].dilation * plan.x.spatial[1]
            with code.loop(high, start=low, step=lanes) as unclipped:
                channel = unclipped.at_most(plan.channels - lanes)
                with code.loop(plan.prefetched_rows) as back:
                    rows = coming + (plan.slides[1].taps - 1 - back) * line_step
                    prefetch_share(rows, channel, lanes, run)
                with code.when(plan.prefetched_rows > 0):
                    prefetch_share(target + plan.y.spatial[2] * run, channel, lanes, run)
                start = code.variable(code.constant(0, working.storage, lanes))
                with code.when(bias.address.ne(0)):
                    start.value = read(code, bias + channel, lanes)
                sums = [code.variable(start.value) for _ in range(run)]
                with code.loop(used, step=tap_words(run)) as tap:
                    first_weight = code.pointer(table[tap + run], working) + channel
                    weights = [(first_weight + plan.channels * n).load(lanes) for n in range(group)]
                    for index, total in enumerate(sums):
                        place = code.pointer(table[tap + index], kind) + channel
                        for value, weight in zip(
                            _members(code, place, lanes, group), weights, strict=True
                        ):
                            total.value = value.fma(weight, total.value)
                with code.when(residual.address.ne(0)):
                    for index, total in enumerate(sums):
                        place = addend + channel + plan.residual.spatial[2] * index
                        total.value += read(code, place, lanes)
                for index, total in enumerate(sums):
                    place = target + channel + plan.y.spatial[2] * index
                    write(code, place, activate(total.value, activation))


def _members(code: Code, place: Pointer, lanes: int, group: int) -> list[Value]:
    """Return a vector for each member of a group, in which each lane has its own group's."""
    if group == lanes:  # A load spreads a number at no cost.
        return [read(code, place + member).splat(lanes) for member in range(group)]
    value, firsts = read(code, place, lanes), [lane - lane % group for lane in range(lanes)]
    return [value.shuffle(value, [first + member for first in firsts]) for member in range(group)]


def _list_taps(
    code: Code,
    plan: Depthwise,
    run: int,
    row: RowPart,
    left: Value,
    x: Pointer,
    w: Pointer,
    table: Pointer,
) -> Value:
    """Fill the table, so that the loop over channels need not know of padding. Return its size."""
    deep, down, across = plan.slides
    used, numbers = code.variable(0), code.lane_numbers(tap_words(run), I64)
    steps = numbers * across.stride
    distances = steps * (plan.x.spatial[2] * x.element.size)
    with (
        code.loop(deep.taps) as i,
        code.loop(down.taps) as j,
        code.loop(across.taps) as k,
    ):
        corner = place_of_tap(plan.slides, (*row.position, left), (i, j, k))
        inside = corner[0].is_index_of(deep.inputs) & corner[1].is_index_of(down.inputs)
        real = (steps + corner[2]).is_index_of(inside.select(across.inputs, 0))
        start = (x + plan.x.offset(row.image, corner)).address
        table[used.value] = real.select(distances + start, plan.zeros)
        taps = i * plan.tap_strides[0] + j * plan.tap_strides[1] + k * plan.tap_strides[2]
        table[used.value + run] = (w + taps).address
        used.value += tap_words(run)
    return used.value


def depthwise_weight_gradient(module: Module, dtype: str, lanes: int, vectors: int) -> None:
    """Emit the task for operands (x, dy, sums). Each part adds to its own (taps, channels)."""
    kind, working = element(dtype), working_element(dtype)
    with module.function("main", 4) as code:
        plan, operands = code.read(Depthwise, code.arguments[0]), code.pointer(code.arguments[1])
        x, dy = (code.pointer(operands[index], kind) for index in range(2))
        part, first, end, low, high = tile_range(code, plan)
        deep, down, across = plan.slides
        sums = code.pointer(operands[2], working) + part * deep.taps * plan.tap_strides[0]
        with (
            each_row_part(code, plan.slides, code.word(1), first, end) as row,
            code.loop(deep.taps) as i,
            code.loop(down.taps) as j,
            code.loop(across.taps) as k,
        ):
            corner = place_of_tap(plan.slides, (*row.position, code.word(0)), (i, j, k))
            left, right = steps_within(corner[2], across.stride, across.outputs, across.inputs)
            inputs = x + plan.x.offset(row.image, corner)
            gradients = dy + plan.y.offset(row.image, row.position)
            tap = sums + i * plan.tap_strides[0] + j * plan.tap_strides[1] + k * plan.tap_strides[2]
            inside = corner[0].is_index_of(deep.inputs) & corner[1].is_index_of(down.inputs)

            def add(channel: Value, width: int, count: int) -> None:
                zeros = code.constant(0, working.storage, width)
                totals = [code.variable(zeros) for _ in range(count)]
                with code.loop(right, start=left) as output:
                    a = inputs + channel + output * across.stride * plan.x.spatial[2]
                    b = gradients + channel + output * plan.y.spatial[2]
                    for index, total in enumerate(totals):
                        factors = [read(code, each + index * width, width) for each in (a, b)]
                        total.value = factors[0].fma(factors[1], total.value)
                for index, total in enumerate(totals):
                    place = tap + channel + index * width
                    place.store(place.load(width) + total.value)

            with code.when(inside):
                done = low
                for width, count in ((lanes, vectors), (lanes, 1), (1, 1)):
                    stop = high - (high - done) % (width * count)
                    with code.loop(stop, start=done, step=width * count) as channel:
                        add(channel, width, count)
                    done = stop
