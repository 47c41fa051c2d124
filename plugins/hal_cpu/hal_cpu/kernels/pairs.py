"""Blocks of bfloat16 in which two neighbours along a product's depth share each 32-bit element."""

from __future__ import annotations

from hal_cpu.jit.builder import Code, Module
from hal_cpu.jit.values import I16, I32, INT32, Value, element
from hal_cpu.kernels.microkernel import Rows
from hal_cpu.kernels.numbers import each_vector, lanes_of, load
from hal_cpu.kernels.views import Block, View

_HALF = element("bfloat16")


def pair_columns(code: Code, block: Rows, rows: Value, columns: Value) -> None:
    """Narrow a gathered block to bfloat16 again, in place. A gather has put 0 after each row."""
    lanes = lanes_of(code.form, "float32")
    with code.loop(rows) as row:
        wide = code.pointer(block.address, INT32) + row * block.stride
        with code.loop(columns, step=lanes) as column:
            halves = (wide + column).load(lanes) >> 16
            wide.to(_HALF)[column] = halves.cast("trunc", I16)


def pair_rows(code: Code, block: Rows, rows: Value, columns: Value) -> None:
    """Merge each two rows of a gathered block into one of pairs, in place."""
    lanes, start = lanes_of(code.form, "float32"), code.pointer(block.address, INT32)
    with code.loop(rows, step=2) as row:
        upper, target = start + row * block.stride, start + (row >> 1) * block.stride
        has_lower = row + 1 < rows
        with code.loop(columns, step=lanes) as column:
            lower = has_lower.select((upper + block.stride + column).load(lanes), 0)
            target[column] = (upper + column).load(lanes) >> 16 | lower


def gather_pairs(module: Module) -> None:
    """Emit `main(view, block)`: a gather and `pair_rows` at once, for an even number of rows.

    The view must be evenly spaced dense rows.
    """
    lanes = lanes_of(module.form, "float32")
    with module.function("main", 2) as code:
        view, block = code.read(View, code.arguments[0]), code.read(Block, code.arguments[1])
        stride, start = view.rows[-1].stride, view.origin + block.offset + block.first_column
        with code.loop(block.rows, step=2) as row:
            upper = code.pointer(block.address, _HALF) + start + (block.first_row + row) * stride
            target = code.pointer(block.buffer, INT32) + (row >> 1) * block.buffer_stride
            for column, count in each_vector(code, block.columns, lanes):
                halves = []
                for place in (upper + column, upper + stride + column):
                    (place + view.rows_ahead * stride).prefetch()
                    halves.append(load(code, place, lanes, count).cast("zext", I32))
                target[column] = halves[0] | halves[1] << 16
