"""Winograd's F(4x4, 3x3) in float32: 36 products for a patch of 16 outputs, in place of 144.

The polynomials are evaluated at 0, 1, -1, 2, -2 and infinity. Each transform runs down the columns
of a patch and then along its rows, for one vector of channels at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
        return image * self.batch_stride + row * self.row_stride + column * self.pixel_stride


class Winograd(NamedTuple):
    """A tile is one block of patches, for one group of output channels.

    Operands: (x, transformed weights, bias, residual, y, workspace).
    """

    kernels: Microkernels = Microkernels()
    x: Image = Image()
    y: Image = Image()
    residual: Image = Image()
    before: tuple[Word, Word] = (0, 0)
    inputs: Word = 1
    outputs: Word = 1
    patches: Word = 1
    blocks: Word = 1
    column_groups: Word = 1
    chunk_columns: Word = 1
    """So many output channels are summed, then transformed."""
    transforms_input: Word = 1
    multiplies: Word = 1
    """A step that does only one of the two shares the transformed input among all threads."""
    input_row: Word = 0
    input_plane: Word = 0
    input_slot: Word = 0
    """The transformed input is (point, patch, channel), and the sums (point, patch, column)."""
    sums_offset: Word = 0
    sums_plane: Word = 0
    sums_slot: Word = 0
    weight_plane: Word = 0
    """The weights are (panel, point, channel, lane)."""
    zeros: Word = 0
    """The address of a pixel of padding."""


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


class Planes(NamedTuple):
    """Panels of POINTS planes, each `used` of `stride` elements. A tile is part of one panel."""

    used: Word = 0
    stride: Word = 0
    parts: Word = 1


def winograd_weights(module: Module) -> None:
    """Emit the task that turns the 3 x 3 taps in each panel's first planes into all its planes."""
    lanes = module.form.vector_bytes // _FLOAT.size
    with module.function("main", 4) as code:
        planes = code.read(Planes, code.arguments[0])
        panel, part = divmod(code.arguments[2], planes.parts)
        start = code.pointer(code.pointer(code.arguments[1])[0], _FLOAT)
        start += panel * planes.stride * POINTS
        first, count = share(part, planes.parts, planes.used // lanes)
        halfway = code.stack(_FLOAT, SIDE * 3 * lanes)
        with code.loop(first + count, start=first) as index:
            place = start + index * lanes
            with code.loop(3) as column:
                taps = [
                    (place + (column + 3 * row) * planes.stride).load(lanes) for row in range(3)
                ]
                for row, value in enumerate(_transform_weights(taps)):
                    halfway[(column + 3 * row) * lanes] = value
            with code.loop(SIDE) as row:
                taps = [(halfway + (row * 3 + tap) * lanes).load(lanes) for tap in range(3)]
                for point, value in enumerate(_transform_weights(taps)):
                    place[(row * SIDE + point) * planes.stride] = value


def winograd(module: Module, activation: str | None) -> None:
    """Emit the task. Both numbers of channels are multiples of the vector's lanes."""
    with module.function("main", 4) as code:
        plan, operands = code.read(Winograd, code.arguments[0]), code.pointer(code.arguments[1])
        x, weights, bias, residual, y, workspace = (
            code.pointer(operands[index], _FLOAT) for index in range(6)
        )
        tile, slot = code.arguments[2:]
        group, block = divmod(tile, plan.blocks)
        first, patches = share(block, plan.blocks, plan.patches)
        shared = plan.transforms_input.ne(plan.multiplies)
        inputs = workspace + shared.select(first * plan.input_row, slot * plan.input_slot)
        sums = workspace + plan.sums_offset + slot * plan.sums_slot
        with code.when(plan.transforms_input.ne(0)):
            _input_patches(code, plan, x, inputs, first, patches)
        with code.when(plan.multiplies.eq(0)):
            code.give()

        multiplier = Multiplier(code, code.pointer(code.arguments[0]), _FLOAT, patches)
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
                    a=Rows((inputs + point * plan.input_plane).address, plan.input_row),
                    b=Rows(b.address, width),
                    panel_stride=panel_stride,
                    depth=plan.inputs,
                    out=Rows((sums + point * plan.sums_plane).address, plan.chunk_columns),
                )
                following = point.eq(POINTS - 1).select(
                    after.address, (b + plan.weight_plane).address
                )
                multiplier.by_panels(product, columns, following)
            with _each_patch(code, plan, first, patches) as (index, *corner):
                source = sums + index * plan.chunk_columns
                operands_here = (bias, residual, y)
                _output_patch(
                    code, plan, activation, source, corner, column, columns, operands_here
                )


@contextmanager
def _each_patch(
    code: Code, plan: Winograd, first: Value, count: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over (index in the block, image, first output row, first output column)."""
    down, across = ((size + OUTPUT_SIDE - 1) // OUTPUT_SIDE for size in plan.y[:2])
    with code.loop(count) as index:
        band, column = divmod(first + index, across)
        image, row = divmod(band, down)
        yield index, image, row * OUTPUT_SIDE, column * OUTPUT_SIDE


def _input_patches(
    code: Code, plan: Winograd, x: Pointer, inputs: Pointer, first: Value, count: Value
) -> None:
    lanes = code.form.vector_bytes // _FLOAT.size
    pixels, halfway = code.stack(WORD, POINTS), code.stack(_FLOAT, POINTS * lanes)
    with _each_patch(code, plan, first, count) as (index, image, top, left):
        with code.loop(SIDE) as down, code.loop(SIDE) as across:
            row, column = top + down - plan.before[0], left + across - plan.before[1]
            real = row.is_index_of(plan.x.height) & column.is_index_of(plan.x.width)
            address = (x + plan.x.offset(image, row, column)).address
            pixels[down * SIDE + across] = real.select(address, plan.zeros)
        with code.loop(plan.inputs, step=lanes) as channel:
            with code.loop(SIDE) as across:
                places = [
                    code.pointer(pixels[across + down * SIDE], _FLOAT) + channel
                    for down in range(SIDE)
                ]
                for down, value in enumerate(_transform_input([at.load(lanes) for at in places])):
                    halfway[(across + down * SIDE) * lanes] = value
            target = inputs + index * plan.input_row + channel
            with code.loop(SIDE) as row:
                line = [(halfway + (row * SIDE + at) * lanes).load(lanes) for at in range(SIDE)]
                for point, value in enumerate(_transform_input(line)):
                    target[(row * SIDE + point) * plan.input_plane] = value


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
    halfway = code.stack(_FLOAT, OUTPUT_SIDE * SIDE * lanes)
    height, width = (plan.y.height - corner[1]).at_most(OUTPUT_SIDE), plan.y.width - corner[2]
    with code.loop(columns, step=lanes) as column:
        channel = first_column + column
        with code.loop(SIDE) as across:
            line = [
                (sums + (across + down * SIDE) * plan.sums_plane + column).load(lanes)
                for down in range(SIDE)
            ]
            for down, value in enumerate(_transform_output(line)):
                halfway[(across + down * SIDE) * lanes] = value
        shift = code.variable(code.constant(0, _FLOAT.storage, lanes))
        with code.when(bias.address.ne(0)):
            shift.value = (bias + channel).load(lanes)
        with code.loop(height) as row:
            line = [(halfway + (row * SIDE + at) * lanes).load(lanes) for at in range(SIDE)]
            for step, value in enumerate(_transform_output(line)):
                pixel = (corner[0], corner[1] + row, corner[2] + step)
                with code.when(width > step):
                    total = code.variable(value + shift.value)
                    with code.when(residual.address.ne(0)):
                        total.value += (residual + plan.residual.offset(*pixel) + channel).load(
                            lanes
                        )
                    target = y + plan.y.offset(*pixel) + channel
                    target.store(activate(total.value, activation))
                    (target + plan.y.pixel_stride * OUTPUT_SIDE).prefetch()
