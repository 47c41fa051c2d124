"""Elementwise entries, and the copies with which other entries pack and re-lay their data."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import numpy as np

from hal_core.contract import ElementwiseKind, ElementwiseProblem, Entry, Run, TensorSpec, ceil_div
from hal_core.contract.toolkit import merge_axes
from hal_cpu import tuning
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.jit.builder import float_word
from hal_cpu.jit.cache import kernel
from hal_cpu.kernels.elementwise import Access, Axis, Walk, interleaving, mapping, transposition
from hal_cpu.kernels.numbers import SQUARE
from hal_cpu.programs import BUFFERS, NOWHERE, Place, Program, Step, kernel_step

_BYTE = np.dtype(np.uint8)
_ZERO = array("q", [0])
_CHEAP = ("copy", "add", "multiply", "relu", "relu6", "hardswish")
_SHORT_ROW = 4


def entries(machine: Machine, problem: ElementwiseProblem) -> list[Entry]:
    """Offer the one entry, which takes any strides."""

    def build() -> Run:
        a, y = Strided.of(problem.a, BUFFERS[0]), Strided.of(problem.y, BUFFERS[2])
        b = Strided.of(problem.b, BUFFERS[1]) if problem.b else None
        named = problem.activation if problem.kind is ElementwiseKind.ACTIVATE else problem.kind
        return Program([map_step(machine, str(named), a, b, y, problem.scalar)]).run

    return [Entry(name="elementwise", build=build, rank=50)]


def copy_step(machine: Machine, source: Strided, target: Strided) -> Step:
    """Return the step that copies and converts between arrays of one shape."""
    return map_step(machine, "copy", source, None, target)


def zero_step(machine: Machine, target: Strided) -> Step:
    """Return the step that fills an array with zeros."""
    zero = NOWHERE.at(_ZERO.buffer_info()[0])
    return copy_step(machine, target._replace(place=zero, strides=(0,) * len(target.shape)), target)


def sum_steps(machine: Machine, place: Place, dtype: str, parts: int, size: int) -> list[Step]:
    """Return steps that add `parts` (a power of two) neighbouring arrays into the first."""
    steps = []
    while parts > 1:
        parts //= 2
        first = Strided(place, dtype, (parts * size,), (1,))
        second = first._replace(place=place.at(first.size * first.itemsize))
        steps.append(map_step(machine, "add", first, second, first))
    return steps


def map_step(
    machine: Machine,
    operation: str,
    a: Strided,
    b: Strided | None,
    y: Strided,
    scalar: float | None = None,
) -> Step:
    """Return the step for "copy", "add", "multiply" or an activation."""
    source, target = a.dtype, y.dtype
    if operation == "copy" and source == target:
        source = target = f"uint{8 * a.itemsize}"
    other = b or a._replace(place=NOWHERE, strides=(0,) * len(a.shape))
    places, axes = _simplified((a, other, y))
    columns, rows, outer = _choose_inner_axes(axes)

    transposes = operation == "copy" and rows.strides[0] == columns.strides[2] == 1
    accesses = tuple(_access(stride) for stride in columns.strides)
    strided = Access.STRIDED in accesses or accesses[2] is not Access.DENSE
    cycles = max(a.itemsize, y.itemsize) * (0.1 if operation in _CHEAP else 0.4)
    if transposes and strided and min(rows.size, columns.size) >= SQUARE:
        code = kernel(machine.form, transposition, source, target)
    elif operation == "copy" and _interleaves(rows, columns):
        code = kernel(machine.form, interleaving, source, target, rows.size)
    else:
        accesses = (Access.STRIDED,) * 3 if strided else accesses
        cycles *= 4 if strided else 1
        if b is None:
            accesses = (accesses[0], Access.SCALAR, accesses[2])
        code = kernel(machine.form, mapping, operation, source, target, accesses)

    per_tile = machine.units_per_tile(y.size, cycles)
    if strided:
        side = tuning.TRANSPOSE_SIDE
        block_columns = min(columns.size, side * max(side // rows.size, 1))
        block_rows = min(rows.size, side * max(side // block_columns, 1))
    else:
        # Whole cache lines, so that two threads never write the same one.
        block_columns = min(columns.size, ceil_div(per_tile, 64) * 64)
        block_rows = min(rows.size, ceil_div(per_tile, block_columns))
    blocks = ceil_div(rows.size, block_rows) * ceil_div(columns.size, block_columns)
    blocks *= math.prod(axis.size for axis in outer)
    blocks_per_tile = ceil_div(blocks, ceil_div(y.size, per_tile))
    bits = float_word(0.0 if scalar is None else scalar)
    walk = Walk(rows, columns, block_rows, block_columns, blocks, blocks_per_tile, bits, len(outer))
    return kernel_step(code, (walk, *outer), ceil_div(blocks, blocks_per_tile), places)


def _interleaves(rows: Axis, columns: Axis) -> bool:
    is_dense = (columns.strides[0], rows.strides[2], columns.strides[2]) == (1, 1, rows.size)
    return is_dense and 1 < rows.size <= 4 and columns.size >= SQUARE


def _access(stride: int) -> Access:
    return {0: Access.FIXED, 1: Access.DENSE}.get(stride, Access.STRIDED)


def _simplified(operands: Sequence[Strided]) -> tuple[list[Place], list[Axis]]:
    """Make the output's strides positive, and merge axes. They come innermost first."""
    for axis, size in enumerate(operands[-1].shape):
        if operands[-1].strides[axis] < 0:
            operands = [operand.sliced(axis, size - 1, size, -1) for operand in operands]
    a, b, y = merge_axes(
        [TensorSpec(shape=x.shape, strides=x.strides, dtype=_BYTE, alignment=1) for x in operands]
    )
    axes = list(map(Axis, y.shape, zip(a.strides, b.strides, y.strides, strict=True)))
    return [operand.place for operand in operands], axes[::-1]


def _choose_inner_axes(axes: list[Axis]) -> tuple[Axis, Axis, list[Axis]]:
    """Return the columns, the rows and the rest. A block should use whole lines of each operand."""
    columns, *outer = axes
    if not outer:
        return columns, Axis(), []
    scattered = max((0, 1), key=lambda operand: abs(columns.strides[operand]))
    rows = outer[0]
    if abs(columns.strides[scattered]) > 1:
        rows = min(outer, key=lambda axis: abs(axis.strides[scattered]) or math.inf)
    outer.remove(rows)
    if columns.size <= _SHORT_ROW < rows.size:
        return rows, columns, outer
    return columns, rows, outer
