"""What the primitives' planners share: axes, blocks, and programs with any number of operands."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from hal_core.contract import (
    Buffer,
    Entry,
    Expression,
    NumberSpec,
    Run,
    TensorSpec,
    ceil_div,
    pad_up,
)
from hal_cpu import tuning
from hal_cpu.entries.machine import Machine, dtype_name
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.values import WORD, element
from hal_cpu.kernels.elementwise import Access
from hal_cpu.kernels.expressions import cycles_of
from hal_cpu.kernels.layout import OPERANDS
from hal_cpu.kernels.walks import Axis, Operand, Walk, is_strided, note_operands
from hal_cpu.programs import BUFFERS, WORKSPACE, Place, Program, Step, kernel_step

LINE_BYTES = 64


class Array(NamedTuple):
    """An operand without its axes."""

    place: Place
    dtype: str
    is_number: bool = False

    def along(self, stride: int) -> Operand:
        """Describe it to a kernel whose vectors lie along an axis with this stride."""
        access = {0: Access.FIXED, 1: Access.DENSE}.get(stride, Access.STRIDED)
        return Operand(self.dtype, Access.SCALAR if self.is_number else access)


class Task(NamedTuple):
    """A step whose kernel, `generator(module, *arguments)`, is yet to be compiled."""

    generator: Callable[..., None]
    arguments: tuple[Hashable, ...]
    arrays: Sequence[Array]
    parameters: tuple[Any, ...]
    """A Walk, and what follows it."""

    def steps(self, machine: Machine) -> list[Step]:
        """Compile it. Operands that are too many for a step go through the workspace's start."""
        places, walk = [array.place for array in self.arrays], self.parameters[0]
        steps: list[Step] = []
        if len(places) > OPERANDS:
            steps, places = note_steps(machine, places), [WORKSPACE]
        code = kernel(machine.form, self.generator, *self.arguments)
        return [*steps, kernel_step(code, self.parameters, walk.tiles, places)]


def note_steps(machine: Machine, places: Sequence[Place]) -> list[Step]:
    """Return the steps that list these operands at the workspace's start."""
    note, each = kernel(machine.form, note_operands), OPERANDS - 1
    return [
        kernel_step(note, (), 1, (WORKSPACE.at(first * WORD.size), *places[first : first + each]))
        for first in range(0, len(places), each)
    ]


class _ProgramWithNumbers(Program):
    """It takes any number of buffers, and passes a number in place of its address."""

    def __init__(self, steps: Sequence[Step], specs: Sequence[TensorSpec]) -> None:
        super().__init__(steps)
        letters = {"f": "d", "i": "q", "u": "Q", "b": "?7x"}
        kinds = [x.dtype.kind if isinstance(x, NumberSpec) else None for x in specs]
        self._pack = struct.Struct("=2Q" + "".join(letters[kind or "u"] for kind in kinds)).pack
        self._getters = [attrgetter("handle" if kind else "address") for kind in kinds]

    def run(self, stream: Any, buffers: Sequence[Any], workspace: Buffer | None) -> None:
        words = [get(buffer) for get, buffer in zip(self._getters, buffers, strict=True)]
        stream.submit(self, self._pack(0, workspace.address if workspace else 0, *words))


def entry_of(
    name: str,
    machine: Machine,
    specs: Sequence[TensorSpec],
    tasks: Sequence[Task],
    workspace_bytes: int = 0,
    rank: int = 50,
) -> Entry:
    """Return the entry that runs these tasks on a problem's operands."""

    def build() -> Run:
        steps = [step for task in tasks for step in task.steps(machine)]
        return _ProgramWithNumbers(steps, specs).run

    needed = max(workspace_bytes, table_bytes(len(specs)))
    return Entry(name=name, build=build, rank=rank, workspace_bytes=needed)


def table_bytes(operands: int) -> int:
    """Return how much of the workspace's start a task with so many operands needs."""
    words = pad_up(operands, OPERANDS - 1) if operands > OPERANDS else 0
    return pad_up(words * WORD.size, LINE_BYTES)


@functools.lru_cache(256)
def lowered(expression: Expression) -> Expression:
    """Lower it before it becomes a kernel's key, so that a change of the rules changes the key."""
    return expression.lowered()


def arrays_of(specs: Sequence[TensorSpec]) -> list[Array]:
    """Describe a problem's operands."""
    return [
        Array(Place(BUFFERS[0].source + number), dtype_name(x.dtype), isinstance(x, NumberSpec))
        for number, x in enumerate(specs)
    ]


def axes_of(specs: Sequence[TensorSpec], shape: Sequence[int]) -> list[Axis]:
    """Return the axes, innermost first. An operand has stride 0 on last axes that it lacks."""
    strides = [(*x.strides, *[0] * (len(shape) - x.ndim)) for x in specs]
    return list(map(Axis, shape, zip(*strides, strict=True)))[::-1]


def operands_along(arrays: Sequence[Array], axis: Axis, inputs: int) -> tuple[Operand, ...]:
    """Describe the arrays along the axis of the vectors. All after the inputs are written."""
    return tuple(
        array.along(stride if number < inputs else stride or 1)
        for number, (array, stride) in enumerate(zip(arrays, axis.strides, strict=True))
    )


def element_cycles(machine: Machine, operands: Sequence[Operand], expression: Expression) -> float:
    """Estimate the cost of one element."""
    moved = sum(element(x.dtype).size for x in operands if x.access is Access.DENSE)
    singly = tuning.SCALAR_MOVE_CYCLES * is_strided(operands)
    return max(moved * tuning.BYTE_CYCLES + singly + cycles_of(machine.form, expression), 0.01)


def plan_walk(
    machine: Machine,
    axes: Sequence[Axis],
    cycles_each: float,
    deep: Sequence[Axis] = (),
    *,
    columns: tuple[int, float] = (LINE_BYTES, math.inf),
    most_rows: float = math.inf,
) -> tuple[Any, ...]:
    """Cut the axes into blocks and tiles, and return a Walk followed by its axes.

    Args:
        machine: The processor.
        axes: The columns, and then the rows and the outer axes if there are such.
        cycles_each: The work for one row of one column.
        deep: The depth, and then the deep axes, if there are such.
        columns: A block's width is a multiple of the first of these, and at most the second. Whole
            cache lines keep two threads from writing the same one.
        most_rows: Of a block.
    """
    unit = Axis(1, (0,) * len(axes[0].strides))
    across, down, *outer = list(axes) + [unit] * (3 - len(axes))
    depth, *deeper = list(deep) + [unit] * (2 - len(deep))
    size = math.prod(axis.size for axis in axes)
    per_tile = machine.units_per_tile(size, cycles_each)
    pieces = ceil_div(across.size, int(min(pad_up(per_tile, columns[0]), columns[1])))
    width = min(across.size, pad_up(ceil_div(across.size, pieces), columns[0]))
    height = int(min(down.size, ceil_div(per_tile, width), most_rows))
    blocks = ceil_div(down.size, height) * ceil_div(across.size, width)
    blocks *= math.prod(axis.size for axis in outer)
    each = ceil_div(blocks, ceil_div(size, per_tile))
    walk = Walk(down, across, depth, height, width, blocks, each, len(outer), len(deeper))
    return walk, *outer, *deeper


def vector_axis_first(
    machine: Machine, inputs: Sequence[Array], kept: Sequence[Axis], deep: Sequence[Axis]
) -> tuple[list[Axis], list[Axis], bool]:
    """Put each list's best axis for vectors first, and say whether the deep one is the better."""
    lanes = machine.form.vector_bytes // 4

    def cycles(axis: Axis, each_line: float = tuning.ROW_MOVE_CYCLES) -> float:
        gaps = [
            abs(s) * element(x.dtype).size
            for x, s in zip(inputs, axis.strides, strict=False)
            if s not in (0, 1)
        ]
        singly = sum(1 if 2 * gap <= LINE_BYTES else 4 for gap in gaps)
        return float((ceil_div(axis.size, lanes) * (1 + singly * lanes) + each_line) / axis.size)

    kept, deep = (_with_first(axes, min(axes, key=cycles)) for axes in (kept, deep))
    return kept, deep, cycles(deep[0], tuning.FOLD_CYCLES) < cycles(kept[0])


def _with_first(axes: Sequence[Axis], first: Axis) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis is not first)
