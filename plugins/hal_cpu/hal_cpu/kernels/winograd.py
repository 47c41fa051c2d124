"""Winograd's F(4x4, 3x3) in float32: 36 products for a patch of 16 outputs, in place of 144.

The polynomials are evaluated at 0, 1, -1, 2, -2 and infinity. Each transform runs down the columns
of a patch and then along its rows, for one vector of channels at a time. The weights' gradient uses
the transposes of the output's and the weights' transforms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word
from hal_cpu.jit.values import WORD, Pointer, Value, element
from hal_cpu.kernels.functions import activate
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.microkernel import Microkernels, Multiplier, Product, Rows

OUTPUT_SIDE = 4
SIDE = 6
POINTS = SIDE * SIDE
_FLOAT = element("float32")


class Image(NamedTuple):
    """Its channels are dense. Strides count elements."""

    height: Word = 1
    width: Word = 1
    batch_stride: Word = 0
    row_stride: Word = 0
    pixel_stride: Word = 0

    def offset(self, image: Value, row: Value, column: Value) -> Value:
        """Return the offset of a pixel's first channel."""
        pixel: Value = row * self.row_stride + column * self.pixel_stride
        start: Value = image * self.batch_stride
        return start + pixel


class Patches(NamedTuple):
    """Some patches of an image, whose transforms lie as (point, patch, channel)."""

    image: Image = Image()
    channels: Word = 1
    before: tuple[Word, Word] = (0, 0)
    grid: tuple[Word, Word] = (1, 1)
    """The patches of one image, down and across."""
    first: Word = 0
    number: Word = 1
    blocks: Word = 1
    row: Word = 0
    plane: Word = 0
    zeros: Word = 0
    """The address of a pixel of padding."""


class Winograd(NamedTuple):
    """A tile is one block of patches, for one group of output channels.

    Operands: (x, transformed weights, bias, residual, y, workspace).
    """

    kernels: Microkernels = Microkernels()
    patches: Patches = Patches()
    input_slot: Word = 0
    """From one thread's transformed input to the next; 0 if an earlier step made one for all."""
    y: Image = Image()
    residual: Image = Image()
    outputs: Word = 1
    column_groups: Word = 1
    chunk_columns: Word = 1
    """So many output channels are summed, as (point, patch, column), and then transformed."""
    sums_offset: Word = 0
    sums_plane: Word = 0
    sums_slot: Word = 0
    weight_plane: Word = 0
    """The weights are (panel, point, channel, lane)."""


def _transform_input(d: Sequence[Value]) -> list[Value]:
    even, odd = d[2].fma(-4, d[4]), d[1].fma(-4, d[3])
    near, far = d[4] - d[2], d[3] - d[1]
    return [
        d[0].fma(4, d[2].fma(-5, d[4])),
        even + odd,
        even - odd,
        far.fma(2, near),
        far.fma(-2, near),
        d[1].fma(4, d[3].fma(-5, d[5])),
    ]


def _transform_weights(g: Sequence[Value]) -> list[Value]:
    ends, weighted = (g[0] + g[2]) * (-1 / 6), g[0].fma(1 / 24, g[2] * (1 / 6))
    at_one = [g[1].fma(sign / 6, ends) for sign in (-1, 1)]
    at_two = [g[1].fma(sign / 12, weighted) for sign in (1, -1)]
    return [g[0] * 0.25, *at_one, *at_two, g[2]]


def _transform_output(m: Sequence[Value]) -> list[Value]:
    sum_1, gap_1, sum_2, gap_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + sum_1 + sum_2,
        gap_2.fma(2, gap_1),
        sum_2.fma(4, sum_1),
        gap_2.fma(8, gap_1) + m[5],
    ]


def _transform_output_gradient(d: Sequence[Value]) -> list[Value]:
    even_1, odd_1, even_2, odd_2 = d[0] + d[2], d[1] + d[3], d[2].fma(4, d[0]), d[3].fma(4, d[1])
    return [d[0], even_1 + odd_1, even_1 - odd_1, odd_2.fma(2, even_2), odd_2.fma(-2, even_2), d[3]]


def _transform_weight_gradient(m: Sequence[Value]) -> list[Value]:
    sum_1, sum_2 = (m[1] + m[2]) * (-1 / 6), m[3] + m[4]
    return [
        m[0].fma(1 / 4, sum_2.fma(1 / 24, sum_1)),
        (m[2] - m[1]).fma(1 / 6, (m[3] - m[4]) * (1 / 12)),
        sum_2.fma(1 / 6, sum_1) + m[5],
    ]


def _down_then_across(
    code: Code,
    transform: Callable[[Sequence[Value]], list[Value]],
    side: int,
    place: Callable[[Value], Pointer],
    store: Callable[[Value, int, Value], None],
    rows: Value | None = None,
) -> None:
    """Transform a square of vectors, each found by its number, and `store(row, column, value)`."""
    lanes = code.form.vector_bytes // _FLOAT.size
    halfway = code.stack(_FLOAT, POINTS * lanes)
    with code.loop(side) as across:
        column = transform([place(across + down * side).load(lanes) for down in range(side)])
        for down, value in enumerate(column):
            halfway[(across + down * side) * lanes] = value
    with code.loop(len(column) if rows is None else rows) as row:
        line = [(halfway + (row * side + at) * lanes).load(lanes) for at in range(side)]
        for index, value in enumerate(transform(line)):
            store(row, index, value)


class Planes(NamedTuple):
    """Panels of POINTS planes, each `used` of `stride` elements. A tile is part of one panel."""

    used: Word = 0
    stride: Word = 0
    parts: Word = 1


def winograd_weights(module: Module, gradient: bool) -> None:
    """Emit the task that turns taps, in a panel's first 9 planes, into points; or else back."""
    lanes = module.form.vector_bytes // _FLOAT.size
    transform = _transform_weight_gradient if gradient else _transform_weights
    source_side, target_side = (SIDE, 3) if gradient else (3, SIDE)
    with module.function("main", 4) as code:
        planes = code.read(Planes, code.arguments[0])
        panel, part = divmod(code.arguments[2], planes.parts)
        weights = code.pointer(code.pointer(code.arguments[1])[0], _FLOAT)
        start: Pointer = weights + panel * planes.stride * POINTS
        first, count = share(part, planes.parts, planes.used // lanes)
        with code.loop(first + count, start=first) as index:

            def place(number: Value) -> Pointer:
                offset: Value = index * lanes + number * planes.stride
                return start + offset

            def store(row: Value, column: int, value: Value) -> None:
                place(row * target_side + column).store(value)

            _down_then_across(code, transform, source_side, place, store)


def winograd_patches(module: Module, gradient: bool) -> None:
    """Emit the task that transforms an input, or an output's gradient: (image, transforms)."""
    with module.function("main", 4) as code:
        patches, operands = code.read(Patches, code.arguments[0]), code.pointer(code.arguments[1])
        image, target = (code.pointer(operands[index], _FLOAT) for index in range(2))
        first, count = share(code.arguments[2], patches.blocks, patches.number)
        target += first * patches.row
        _transform_patches(code, patches, image, target, first, count, gradient=gradient)


def winograd(module: Module, activation: str | None) -> None:
    """Emit the task. Both numbers of channels are multiples of the vector's lanes."""
    with module.function("main", 4) as code:
        plan, operands = code.read(Winograd, code.arguments[0]), code.pointer(code.arguments[1])
        x, weights, bias, residual, y, workspace = (
            code.pointer(operands[index], _FLOAT) for index in range(6)
        )
        (tile, slot), patches = code.arguments[2:], plan.patches
        group, block = divmod(tile, patches.blocks)
        first, count = share(block, patches.blocks, patches.number)
        shared = plan.input_slot.eq(0)
        inputs = workspace + shared.select(first * patches.row, slot * plan.input_slot)
        sums = workspace + plan.sums_offset + slot * plan.sums_slot
        with code.when(~shared):
            _transform_patches(code, patches, x, inputs, first, count, gradient=False)

        multiplier = Multiplier(code, code.pointer(code.arguments[0]), _FLOAT, count)
        width, panel_stride = plan.kernels.columns, plan.weight_plane * POINTS
        panel, panels = share(group, plan.column_groups, (plan.outputs + width - 1) // width)
        end = ((panel + panels) * width).at_most(plan.outputs)
        with code.loop(end, start=panel * width, step=plan.chunk_columns) as column:
            columns = plan.chunk_columns.at_most(end - column)
            chunk = weights + column // width * panel_stride
            after = weights + ((column + columns) % plan.outputs) // width * panel_stride
            with code.loop(POINTS) as point:
                b = chunk + point * plan.weight_plane
                product = Product(
                    a=Rows((inputs + point * patches.plane).address, patches.row),
                    b=Rows(b.address, width),
                    panel_stride=panel_stride,
                    depth=patches.channels,
                    out=Rows((sums + point * plan.sums_plane).address, plan.chunk_columns),
                )
                upcoming = (b + plan.weight_plane).address
                following = point.eq(POINTS - 1).select(after.address, upcoming)
                multiplier.by_panels(product, columns, following)
            with _each_patch(code, patches, first, count) as (index, *corner):
                source, images = sums + index * plan.chunk_columns, (bias, residual, y)
                _output_patch(code, plan, activation, source, corner, column, columns, images)


@contextmanager
def _each_patch(
    code: Code, patches: Patches, first: Value, count: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over (index in the block, image, first output row, first output column)."""
    with code.loop(count) as index:
        band, column = divmod(patches.first + first + index, patches.grid[1])
        image, row = divmod(band, patches.grid[0])
        yield index, image, row * OUTPUT_SIDE, column * OUTPUT_SIDE


def _transform_patches(
    code: Code,
    patches: Patches,
    source: Pointer,
    target: Pointer,
    first: Value,
    count: Value,
    *,
    gradient: bool,
) -> None:
    transform = _transform_output_gradient if gradient else _transform_input
    side, pixels = OUTPUT_SIDE if gradient else SIDE, code.stack(WORD, POINTS)
    with _each_patch(code, patches, first, count) as (index, image, top, left):
        with code.loop(side) as down, code.loop(side) as across:
            y, x = top + down - patches.before[0], left + across - patches.before[1]
            real = y.is_index_of(patches.image.height) & x.is_index_of(patches.image.width)
            address = (source + patches.image.offset(image, y, x)).address
            pixels[down * side + across] = real.select(address, patches.zeros)
        with code.loop(patches.channels, step=code.form.vector_bytes // _FLOAT.size) as channel:

            def place(number: Value) -> Pointer:
                here = code.pointer(pixels[number], _FLOAT) + channel
                (here + patches.image.pixel_stride * OUTPUT_SIDE).prefetch(level=2)
                return here

            def store(row: Value, column: int, value: Value) -> None:
                point = row * SIDE + column
                target[index * patches.row + channel + point * patches.plane] = value

            _down_then_across(code, transform, side, place, store)


def _output_patch(
    code: Code,
    plan: Winograd,
    activation: str | None,
    sums: Pointer,
    corner: Sequence[Value],
    first_column: Value,
    columns: Value,
    operands: Sequence[Pointer],
) -> None:
    lanes, (bias, residual, y) = code.form.vector_bytes // _FLOAT.size, operands
    height, width = (plan.y.height - corner[1]).at_most(OUTPUT_SIDE), plan.y.width - corner[2]
    with code.loop(columns, step=lanes) as column:
        channel = first_column + column
        shift = code.variable(code.constant(0, _FLOAT.storage, lanes))
        with code.when(bias.address.ne(0)):
            shift.value = (bias + channel).load(lanes)

        def place(point: Value) -> Pointer:
            offset: Value = column + point * plan.sums_plane
            return sums + offset

        def store(down: Value, across: int, value: Value) -> None:
            pixel = (corner[0], corner[1] + down, corner[2] + across)
            with code.when(width > across):
                total = code.variable(value + shift.value)
                with code.when(residual.address.ne(0)):
                    addend = residual + plan.residual.offset(*pixel) + channel
                    total.value += addend.load(lanes)
                    (addend + plan.residual.pixel_stride * OUTPUT_SIDE).prefetch()
                target = y + plan.y.offset(*pixel) + channel
                target.store(activate(total.value, activation))
                (target + plan.y.pixel_stride * OUTPUT_SIDE).prefetch()

        _down_then_across(code, _transform_output, SIDE, place, store, height)
