"""Winograd's convolution in float32. For 3 x 3 taps, 16 outputs take 36 products in place of 144.

Each transform runs down the columns of a patch and then along its rows, for one vector of channels
at a time. The weights' gradient uses the transposes of the output's and the weights' transforms.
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
from hal_cpu.kernels.polynomials import from_points, outputs_of, points_of, to_points, transforms_of

_FLOAT = element("float32")


class Window(NamedTuple):
    """The taps down and across."""

    height: int
    width: int

    @property
    def points(self) -> int:
        """The products for one patch."""
        return points_of(self.height) * points_of(self.width)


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


def _down_then_across(
    code: Code,
    window: Window,
    matrix: str,
    place: Callable[[Value], Pointer],
    store: Callable[[Value, int, Value], None],
    rows: Value | None = None,
    *,
    back: bool = False,
) -> None:
    """Transform a patch of vectors, each found by its number, and `store(row, column, value)`.

    `matrix` names one of the Transforms, which leads to the points or else `back` from them.
    """
    lanes, transform = code.form.vector_bytes // _FLOAT.size, from_points if back else to_points
    first, second = (getattr(transforms_of(taps), matrix) for taps in window)
    height, width = (len(each if back else each[0]) for each in (first, second))
    halfway = code.stack(_FLOAT, window.points * lanes)
    with code.loop(width) as across:
        column = [place(across + down * width).load(lanes) for down in range(height)]
        column = transform(first, column)
        for down, value in enumerate(column):
            halfway[(across + down * width) * lanes] = value
    with code.loop(len(column) if rows is None else rows) as row:
        line = [(halfway + (row * width + at) * lanes).load(lanes) for at in range(width)]
        for index, value in enumerate(transform(second, line)):
            store(row, index, value)


class Planes(NamedTuple):
    """Panels of a plane a point, each `used` of `stride` elements. A tile is part of a panel."""

    used: Word = 0
    stride: Word = 0
    parts: Word = 1


def winograd_weights(module: Module, window: Window, gradient: bool) -> None:
    """Emit the task that turns taps, in a panel's first planes, into points; or else back."""
    lanes = module.form.vector_bytes // _FLOAT.size
    target_side = window.width if gradient else points_of(window.width)
    with module.function("main", 4) as code:
        planes = code.read(Planes, code.arguments[0])
        panel, part = divmod(code.arguments[2], planes.parts)
        weights = code.pointer(code.pointer(code.arguments[1])[0], _FLOAT)
        start: Pointer = weights + panel * planes.stride * window.points
        first, count = share(part, planes.parts, planes.used // lanes)
        with code.loop(first + count, start=first) as index:

            def place(number: Value) -> Pointer:
                offset: Value = index * lanes + number * planes.stride
                return start + offset

            def store(row: Value, column: int, value: Value) -> None:
                place(row * target_side + column).store(value)

            _down_then_across(code, window, "weights", place, store, back=gradient)


def winograd_patches(module: Module, window: Window, gradient: bool) -> None:
    """Emit the task that transforms an input, or an output's gradient: (image, transforms)."""
    with module.function("main", 4) as code:
        patches, operands = code.read(Patches, code.arguments[0]), code.pointer(code.arguments[1])
        image, target = (code.pointer(operands[index], _FLOAT) for index in range(2))
        first, count = share(code.arguments[2], patches.blocks, patches.number)
        target += first * patches.row
        _transform_patches(code, window, patches, image, target, first, count, gradient=gradient)


def winograd(module: Module, window: Window, activation: str | None) -> None:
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
            _transform_patches(code, window, patches, x, inputs, first, count, gradient=False)

        multiplier = Multiplier(code, code.pointer(code.arguments[0]), _FLOAT, count)
        width, panel_stride = plan.kernels.columns, plan.weight_plane * window.points
        panel, panels = share(group, plan.column_groups, (plan.outputs + width - 1) // width)
        end = ((panel + panels) * width).at_most(plan.outputs)
        with code.loop(end, start=panel * width, step=plan.chunk_columns) as column:
            columns = plan.chunk_columns.at_most(end - column)
            chunk = weights + column // width * panel_stride
            after = weights + ((column + columns) % plan.outputs) // width * panel_stride
            with code.loop(window.points) as point:
                b = chunk + point * plan.weight_plane
                product = Product(
                    a=Rows((inputs + point * patches.plane).address, patches.row),
                    b=Rows(b.address, width),
                    panel_stride=panel_stride,
                    depth=patches.channels,
                    out=Rows((sums + point * plan.sums_plane).address, plan.chunk_columns),
                )
                upcoming = (b + plan.weight_plane).address
                following = point.eq(window.points - 1).select(after.address, upcoming)
                multiplier.by_panels(product, columns, following)
            with _each_patch(code, window, patches, first, count) as (index, *corner):
                source, images = sums + index * plan.chunk_columns, (bias, residual, y)
                _output_patch(
                    code, window, plan, activation, source, corner, column, columns, images
                )


@contextmanager
def _each_patch(
    code: Code, window: Window, patches: Patches, first: Value, count: Value
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over (index in the block, image, first output row, first output column)."""
    with code.loop(count) as index:
        band, column = divmod(patches.first + first + index, patches.grid[1])
        image, row = divmod(band, patches.grid[0])
        yield index, image, row * outputs_of(window.height), column * outputs_of(window.width)


def _transform_patches(
    code: Code,
    window: Window,
    patches: Patches,
    source: Pointer,
    target: Pointer,
    first: Value,
    count: Value,
    *,
    gradient: bool,
) -> None:
    height, width = map(outputs_of if gradient else points_of, window)
    pixels, ahead = code.stack(WORD, window.points), outputs_of(window.width)
    with _each_patch(code, window, patches, first, count) as (index, image, top, left):
        with code.loop(height) as down, code.loop(width) as across:
            y, x = top + down - patches.before[0], left + across - patches.before[1]
            real = y.is_index_of(patches.image.height) & x.is_index_of(patches.image.width)
            address = (source + patches.image.offset(image, y, x)).address
            pixels[down * width + across] = real.select(address, patches.zeros)
        with code.loop(patches.channels, step=code.form.vector_bytes // _FLOAT.size) as channel:

            def place(number: Value) -> Pointer:
                here = code.pointer(pixels[number], _FLOAT) + channel
                (here + patches.image.pixel_stride * ahead).prefetch(level=2)
                return here

            def store(row: Value, column: int, value: Value) -> None:
                point = row * points_of(window.width) + column
                target[index * patches.row + channel + point * patches.plane] = value

            _down_then_across(code, window, "outputs" if gradient else "inputs", place, store)


def _output_patch(
    code: Code,
    window: Window,
    plan: Winograd,
    activation: str | None,
    sums: Pointer,
    corner: Sequence[Value],
    first_column: Value,
    columns: Value,
    operands: Sequence[Pointer],
) -> None:
    lanes, (bias, residual, y) = code.form.vector_bytes // _FLOAT.size, operands
    height = (plan.y.height - corner[1]).at_most(outputs_of(window.height))
    width, ahead = plan.y.width - corner[2], outputs_of(window.width)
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
                    (addend + plan.residual.pixel_stride * ahead).prefetch()
                target = y + plan.y.offset(*pixel) + channel
                target.store(activate(total.value, activation))
                (target + plan.y.pixel_stride * ahead).prefetch()

        _down_then_across(code, window, "outputs", place, store, height, back=True)
