"""The innermost loops of 8-bit products, and the packing of their weights.

A panel is a few vectors' width of output channels. It holds each column's sum as an int32, and then
for each step in depth, the `Dot.depth` neighbouring weights of each column as signed bytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Variable, Word
from hal_cpu.jit.forms import Dot
from hal_cpu.jit.values import BYTE, I8, I16, I32, INT32, Value, call_external, vector

CHANNELWISE = Dot(depth=1)
"""What a depthwise convolution uses, whose every lane has its own x."""


def multiply_add(code: Code, total: Value, x: Value, w: Value) -> Value:
    """Add to each lane the products of its word of `x` and its bytes of `w`. Sums wrap.

    x86 has an instruction that adds pairs of bytes' products in 16 bits, but it saturates.
    """
    dot, builder = code.form.dot, code.builder
    x = Value(builder, builder.bitcast(x.raw, vector(I8 if dot.depth == 4 else I16, w.lanes)))
    w = w.cast("sext", x.scalar)
    if dot.intrinsic:
        operands = [total.raw, x.raw, w.raw] if dot.depth == 4 else [x.raw, w.raw]
        result = Value(builder, call_external(builder, dot.intrinsic, total.raw.type, operands))
        return result if dot.depth == 4 else total + result
    products = x.cast("sext" if dot.signed or dot.depth == 2 else "zext", I32) * w.cast("sext", I32)
    parts = [products.shuffle(products, range(n, w.lanes, dot.depth)) for n in range(dot.depth)]
    return total + sum(parts[1:], parts[0])


def _ones(code: Code) -> Value:
    """Return a word of x whose every element is 1."""
    return code.constant(0x01010101 if code.form.dot.depth == 4 else 0x00010001, I32)


def _tiles(code: Code, vectors: int) -> Iterator[list[list[Variable]]]:
    """Yield the sums of each height that a strip can have, and store them afterwards."""
    (most, widest), lanes = code.form.register_tiles[0], code.form.vector_bytes // 4
    height, target = code.arguments[4], code.pointer(code.arguments[5], INT32)
    for rows in range(most, 0, -1):
        with code.when(height.eq(rows)):
            zero = code.constant(0, I32, lanes)
            sums = [[code.variable(zero) for _ in range(vectors)] for _ in range(rows)]
            yield sums
            for row, totals in enumerate(sums):
                for index, total in enumerate(totals):
                    (target + (row * widest + index) * lanes).store(total.value)
            code.give()


def strip_sums(module: Module, vectors: int) -> None:
    """Emit `main(x, row_bytes, weights, steps, height, sums, ahead, ahead_step)`.

    It multiplies a strip of rows by a panel, and prefetches from `ahead` on.
    """
    lanes = module.form.vector_bytes // 4
    nbytes = lanes * module.form.dot.depth
    with module.function("main", 8) as code:
        x, row_bytes, weights, steps, _, _, first_ahead, ahead_step = code.arguments
        for sums in _tiles(code, vectors):
            rows = [code.pointer(x + row_bytes * row, INT32) for row in range(len(sums))]
            panel, ahead = code.variable(weights), code.variable(first_ahead)
            with code.loop(steps) as step:
                code.pointer(ahead.value).prefetch(level=2)
                place = code.pointer(panel.value, BYTE)
                factors = [(place + index * nbytes).load(nbytes) for index in range(vectors)]
                for row, totals in zip(rows, sums, strict=True):
                    word = row[step].splat(lanes)
                    for total, factor in zip(totals, factors, strict=True):
                        total.value = multiply_add(code, total.value, word, factor)
                panel.value += vectors * nbytes
                ahead.value += ahead_step


def channelwise_sums(module: Module, vectors: int) -> None:
    """Emit `main(x, row_bytes, weights, taps, height, sums, w_zeros, tap_bytes)`."""
    lanes = module.form.vector_bytes // 4
    with module.function("main", 8) as code:
        x, row_bytes, weights, taps, _, _, w_zeros, tap_bytes = code.arguments
        for sums in _tiles(code, vectors):
            with code.loop(taps) as tap:
                for index in range(vectors):
                    place = code.pointer(weights, BYTE) + (tap * vectors + index) * lanes
                    zeros = (code.pointer(w_zeros, INT32) + index * lanes).load(lanes)
                    # Knowing that 16 bits hold it, LLVM picks a cheaper multiplication.
                    factor = (place.load(lanes).cast("sext", I32) - zeros).cast("trunc", I16)
                    for row, totals in enumerate(sums):
                        start = code.pointer(x + row_bytes * row + tap * tap_bytes, BYTE)
                        values = (start + index * lanes).load(lanes).cast("zext", I32)
                        totals[index].value += values * factor.cast("sext", I32)


class Panels(NamedTuple):
    """How the packed weights lie."""

    columns: Word = 1
    """Of one group."""
    count: Word = 1
    """The same."""
    steps: Word = 1
    nbytes: Word = 0
    """From one panel to the next."""


class Weights(NamedTuple):
    """What is packed. A tile is one panel."""

    panels: Panels = Panels()
    group_stride: Word = 0
    column_stride: Word = 0
    sizes: tuple[Word, ...] = (1, 1, 1, 1)
    """Of the taps' three axes and the channels."""
    strides: tuple[Word, ...] = (0, 0, 0, 0)
    flip: Word = 0
    """The bits that make bytes signed."""


def pack(module: Module, depth: int, unit: int) -> None:
    """Emit the task, which moves `unit` neighbouring channels at once. Operands: (w, packed)."""
    lanes = module.form.vector_bytes // 4
    widest = module.form.register_tiles[0][1] * lanes
    with module.function("main", 4) as code:
        plan, operands = code.read(Weights, code.arguments[0]), code.pointer(code.arguments[1])
        panels, sizes, strides = plan.panels, plan.sizes, plan.strides
        group, number = divmod(code.arguments[2], panels.count)
        columns = (panels.columns - number * widest).at_most(widest)
        width = columns + lanes - 1 & -lanes
        first = code.pointer(operands[0], BYTE) + group * plan.group_stride
        totals = code.pointer(operands[1] + code.arguments[2] * panels.nbytes, INT32)
        packed, flip = (totals + width).to(BYTE), plan.flip.cast("trunc", I8)
        code.call("memset", packed, 0, panels.steps * width * depth)
        term = code.variable(0)
        with (
            code.loop(sizes[0]) as i,
            code.loop(sizes[1]) as j,
            code.loop(sizes[2]) as k,
            code.loop(sizes[3], step=unit) as channel,
        ):
            source = first + (i * strides[0] + j * strides[1] + k * strides[2])
            source += channel * strides[3] + number * widest * plan.column_stride
            step, within = divmod(term.value, depth)
            target = packed + (step * width * depth + within)
            with code.loop(columns) as column:
                values = (source + column * plan.column_stride).load(unit)
                (target + column * depth).store(values ^ flip)
            term.value += unit
        with code.loop(width, step=lanes) as column:
            total = code.variable(code.constant(0, I32, lanes))
            with code.loop(panels.steps) as step:
                values = (packed + (step * width + column) * depth).load(lanes * depth)
                if depth == 1:
                    total.value += values.cast("sext", I32)
                else:
                    total.value = multiply_add(code, total.value, _ones(code).splat(lanes), values)
            (totals + column).store(total.value)
