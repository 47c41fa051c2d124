"""Plans a product of two matrices: which operands are copied, and how it is cut into tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hal_core.contract import ceil_div, dense_strides, pad_up
from hal_cpu import tuning
from hal_cpu.entries.elementwise import copy_step, sum_steps
from hal_cpu.entries.machine import Machine, Strided
from hal_cpu.entries.matrices import (
    Matrix,
    Move,
    buffer_stride,
    cheapest_gather,
    cheapest_scatter,
    count,
)
from hal_cpu.entries.registers import microkernels, register_tile, share_sizes
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.linker import MachineCode
from hal_cpu.kernels.gemm import STACK_SCRATCH_BYTES, Gemm, Operand, gemm
from hal_cpu.kernels.microkernel import Clamp
from hal_cpu.kernels.numbers import working_element
from hal_cpu.kernels.pairs import gather_pairs
from hal_cpu.kernels.views import LONGEST_SIDE, SLACK, Axis, gather, scatter
from hal_cpu.programs import NOWHERE, WORKSPACE, Step, kernel_step

_CLAMPS = {None: Clamp.NONE, "relu": Clamp.RELU, "relu6": Clamp.RELU6}
_STACK_DEPTH = 32
_SHALLOWEST_SPLIT = 128
_MOST_BLOCKS_IN_ONE_SUM = 1024


class Multiplication(NamedTuple):
    """`out = activation(a @ b + bias + residual)` for each group."""

    a: Matrix
    b: Matrix
    out: Matrix
    groups: int = 1
    bias: Matrix | None = None
    """One row, which is added to each row, or with `bias_by_row` to each column."""
    residual: Matrix | None = None
    activation: str | None = None
    bias_by_row: bool = False
    packed: bool = False
    """`b` is whole panels, one after another; only its place, type and group stride count."""

    @property
    def transposed(self) -> Multiplication:
        """The same sums, with the vectors running the other way."""
        return self._replace(
            a=self.b.transposed,
            b=self.a.transposed,
            out=self.out.transposed,
            residual=self.residual.transposed if self.residual else None,
            bias_by_row=not self.bias_by_row,
        )


def scratch_bytes(machine: Machine) -> int:
    """Return the workspace that any product may use. It does not depend on the problem."""
    least, most = tuning.SCRATCH_BYTES
    return machine.threads * pad_up(min(max(machine.l2_bytes, least), most), 64)


def multiplies_pairs(machine: Machine, *dtypes: str) -> bool:
    """Say whether the processor takes operands of these types as they are, two to a lane."""
    return bool(machine.form.pair_dot) and set(dtypes) == {"bfloat16"}


def most_splits(machine: Machine, elements: int) -> int:
    """Return into how many parts, a power of two, a sum with this many results may be split."""
    wanted = machine.threads * tuning.SPLIT_ELEMENTS_PER_THREAD // elements
    wanted = min(wanted, machine.threads * tuning.TILES_PER_THREAD)
    return 1 << (max(wanted, 1) - 1).bit_length() if machine.threads > 1 else 1


def cheapest_steps(
    machine: Machine, choices: Iterable[Multiplication], *, on_stack: bool, splits: int = 1
) -> list[Step]:
    """Plan each way to state one product, and its transpose, and return the best one's steps.

    With `on_stack` it uses no workspace. With `splits`, the workspace has room after the scratch
    for that many results.
    """
    ways = dict.fromkeys(way for choice in choices for way in (choice, choice.transposed))
    splits = min(splits, 1 << (count(next(iter(ways)).a.columns) // _SHALLOWEST_SPLIT).bit_length())
    plans = [Tiling(machine, way, on_stack=on_stack, splits=splits) for way in ways]
    return min(plans, key=lambda plan: plan.cycles).steps()


def _counts(most: int, threads: int) -> Iterator[int]:
    """Yield numbers of tiles that are worth trying, in rising order."""
    number = 1
    while number < most:
        yield number
        doubled, grown = min(number * 2, threads), pad_up(number + number // 2 + 1, threads)
        number = doubled if number < threads else grown
    yield most


def _is_past_its_best(cuts: Sequence[tuple[float, int, int]]) -> bool:
    return len(cuts) > 2 and min(cuts[-2:]) > min(cuts[:-2])


class Tiling:
    """One way to run a multiplication, with its estimated `cycles`."""

    def __init__(
        self, machine: Machine, work: Multiplication, *, on_stack: bool = False, splits: int = 1
    ) -> None:
        self._machine, self._on_stack, self._splits = machine, on_stack, splits
        self._kind = kind = working_element(work.out.dtype)
        self._result = work.out
        self._rows, self._columns = count(work.out.rows), count(work.out.columns)
        self._depth = count(work.a.columns)
        if splits > 1:
            work = work._replace(out=self._partial_results())
        self._in_pairs = multiplies_pairs(machine, work.a.dtype, work.b.dtype)
        self._per_step = 2 if self._in_pairs else 1
        if self._in_pairs and splits == 1:
            work = work._replace(a=work.a.as_pairs() or work.a)
        self._work = work
        self._tile = tile = register_tile(machine.form, kind.name, self._columns)
        self._scratch = STACK_SCRATCH_BYTES
        if not on_stack:
            self._scratch = scratch_bytes(machine) // machine.threads

        whole_vectors = self._columns % tile.lanes == 0
        short_rows = abs(work.b.row_stride) * kind.size <= tuning.SHORT_ROW_BYTES
        read_once = self._rows <= tile.rows
        b_lies = whole_vectors and work.b.is_plain(kind.name) and (short_rows or read_once)
        if b_lies and self._rows == 1 and not work.packed:
            # One row leaves registers for wide panels, whose longer runs come faster from memory.
            self._tile = tile = tile._replace(rows=1, vectors=tuning.SINGLE_ROW_VECTORS)
        self._panels = ceil_div(self._columns, tile.columns)
        self._a = None if work.a.is_plain(kind.name) else cheapest_gather(work.a, tile.lanes)
        self._b = None if work.packed or b_lies else cheapest_gather(work.b, tile.lanes)
        is_even = self._in_pairs and splits == 1 and self._depth % 2 == 0
        self._gathers_pairs = is_even and not work.packed and work.b.is_plain("bfloat16")
        if self._gathers_pairs:
            self._b = Move(tuning.PAIR_MOVE_CYCLES / tile.lanes, 1)
        direct = (
            whole_vectors
            and work.activation in _CLAMPS
            and not (work.bias and work.bias_by_row)
            and all(m.is_plain(kind.name) for m in (work.out, work.bias, work.residual) if m)
        )
        self._out = None if direct else cheapest_scatter(work.out, tile.lanes)

        depth = ceil_div(self._depth, splits)
        b_bytes = depth * self._columns * kind.size // self._per_step
        resident = b_bytes <= min(
            machine.l2_bytes * tuning.RESIDENT_SHARE_OF_CACHE,
            self._rows / machine.threads * tuning.RESIDENT_BYTES_PER_ROW,
        )
        self._by_strips = resident and not self._b and (work.packed or short_rows)
        blocks = max(
            round(depth / self._per_step / tuning.BLOCK_DEPTH[machine.form.vector_bytes]), 1
        )
        if on_stack:
            blocks = ceil_div(depth, _STACK_DEPTH)
        elif self._by_strips or (work.packed and read_once):
            # No panel need stay in the first-level cache, and long runs come faster from memory.
            blocks = ceil_div(depth, LONGEST_SIDE)
        self._block_depth = min(pad_up(ceil_div(depth, blocks), 16), depth, LONGEST_SIDE)
        blocks = ceil_div(depth, self._block_depth)
        self._blocks_per_total = math.isqrt(blocks) if blocks > _MOST_BLOCKS_IN_ONE_SUM else 0
        self._sum_buffers = 2 if self._blocks_per_total else int(not direct or blocks > 1)
        self._owns_rows = work.packed and self._rows >= machine.threads * tuning.OWN_PIXELS
        self.cycles, self._row_tiles, self._column_tiles = self._cut()

    def _cut(self) -> tuple[float, int, int]:
        """Return the cycles, and the tiles down and across, of the best cut that fits the cache."""
        strips, found = ceil_div(self._rows, self._tile.rows), []
        threads = self._machine.threads
        for across in _counts(self._panels, threads):
            column: list[tuple[float, int, int]] = []
            for down in _counts(strips, threads):
                if self._fits(*self._sides(down, across)):
                    column.append((self._estimate(down, across), down, across))
                    if _is_past_its_best(column):
                        break
            found += [min(column)] if column else []
            if _is_past_its_best(found):
                break
        return min(found, default=(self._estimate(strips, self._panels), strips, self._panels))

    def _sides(self, down: int, across: int) -> tuple[int, int]:
        columns = ceil_div(self._panels, across) * self._tile.columns
        return ceil_div(self._rows, down), min(columns, pad_up(self._columns, self._tile.lanes))

    def _estimate(self, down: int, across: int) -> float:
        rows, columns = self._sides(down, across)
        depth, threads = self._depth / self._splits, self._machine.threads
        each = self._tile.cycles(rows, columns) * depth / self._per_step + tuning.TILE_CYCLES
        each += rows * depth * tuning.REREAD_CYCLES
        reread = tuning.PACKED_REREAD_CYCLES if self._work.packed else tuning.REREAD_CYCLES
        each += 0 if self._by_strips else columns * depth * reread
        blocks = depth / self._block_depth
        for move, side in ((self._a, rows), (self._b, columns)):
            if move:
                each += move.cycles * side * depth + (side * blocks + depth) * tuning.TABLE_CYCLES
        if self._out:
            each += self._out.cycles * rows * columns + (rows + columns) * tuning.TABLE_CYCLES
        tiles = down * across * self._work.groups * self._splits
        if tiles == 1 or threads == 1:
            return each * tiles
        if self._owns_rows and down % threads:
            each += rows * columns * tuning.PASSING_CYCLES
        waves = ceil_div(tiles, threads) + tuning.STRAGGLER_SHARE
        return each * waves + tuning.SMALLEST_TILE_CYCLES

    def _fits(self, rows: int, columns: int) -> bool:
        if max(rows, columns) > LONGEST_SIDE:
            return False
        used = sum(self._buffers(rows, columns))
        if used > self._scratch:
            return False
        if self._on_stack or self._by_strips:
            return True
        if not self._a:
            used += rows * self._block_depth * self._kind.size // self._per_step
            # Rows that are a large power of two apart compete for the same few sets of the cache.
            apart = abs(self._work.a.row_stride) * self._kind.size
            if rows * min(apart & -apart, 8192) > 2 * self._scratch:
                return False
        return used <= self._scratch

    def _buffers(self, rows: int, columns: int) -> tuple[int, int, int]:
        """Return the bytes of scratch for `a`, `b` and the sums."""
        depth, size = self._block_depth, self._kind.size
        b_rows = depth // 2 if self._gathers_pairs else depth + SLACK
        return (
            (rows + SLACK) * self._pitch(depth) * size if self._a else 0,
            b_rows * self._pitch(columns) * size if self._b else 0,
            rows * self._pitch(columns) * size * self._sum_buffers,
        )

    def _pitch(self, columns: int) -> int:
        return buffer_stride(columns, self._kind.size)

    def _partial_results(self) -> Matrix:
        place = WORKSPACE.at(scratch_bytes(self._machine))
        rows, columns = Axis(self._rows, self._columns), Axis(self._columns, 1)
        return Matrix(place, self._kind.name, (rows,), (columns,), self._rows * self._columns)

    def steps(self) -> list[Step]:
        """Load the kernels, and return the steps."""
        work, form, kind, tile = self._work, self._machine.form, self._kind, self._tile
        rows, columns = self._sides(self._row_tiles, self._column_tiles)
        heights = share_sizes(self._rows, self._row_tiles)
        dtype = "bfloat16" if self._in_pairs else kind.name
        kernels, owners = microkernels(form, dtype, tile, heights, self._columns)
        a_bytes, b_bytes, sums_bytes = self._buffers(rows, columns)

        def extra(addend: Matrix | None) -> Operand:
            move = cheapest_gather(addend, tile.lanes) if addend and self._out else None
            # Not transposed, since the sums and the bias have no spare rows.
            return self._source(addend, Move(0, 0) if move and move.swapped else move, owners)

        out = Operand(work.out.view(), 0, 0, work.out.group_stride, work.out.row_stride)
        if self._out:
            vectors = bool(self._out.pitch)
            owners.append(kernel(form, scatter, work.out.dtype, work.activation, vectors))
            out = out._replace(mover=owners[-1].address)
        if self._gathers_pairs:
            owners.append(kernel(form, gather_pairs))
            place = work.b.group_stride, self._pitch(columns), a_bytes
            b = Operand(work.b.view(), owners[-1].address, 0, *place, comes_in_pairs=1)
        else:
            b = self._source(work.b, self._b, owners, self._pitch(columns), a_bytes)
        plan = Gemm(
            kernels=kernels,
            a=self._source(work.a, self._a, owners, self._pitch(self._block_depth)),
            b=b._replace(row_stride=tile.columns) if work.packed else b,
            bias=extra(work.bias),
            residual=extra(work.residual),
            out=out,
            sums=Operand(row_stride=self._pitch(columns), scratch_offset=a_bytes + b_bytes),
            totals=Operand(scratch_offset=a_bytes + b_bytes + sums_bytes // 2),
            blocks_per_total=self._blocks_per_total,
            rows=self._rows,
            columns=self._columns,
            depth=self._depth,
            groups=work.groups,
            row_tiles=self._row_tiles,
            column_tiles=self._column_tiles,
            columns_outermost=self._columns > self._rows and not self._owns_rows,
            splits=self._splits,
            split_stride=work.groups * self._rows * self._columns,
            block_depth=self._block_depth,
            panel_stride=tile.columns * (self._depth // self._per_step if work.packed else 1),
            b_is_packed=work.packed,
            by_strips=self._by_strips,
            bias_by_row=work.bias_by_row,
            clamp=_CLAMPS.get(work.activation, Clamp.NONE),
            scratch_stride=0 if self._on_stack else self._scratch,
        )
        matrices = (work.a, work.b, work.bias, work.residual, work.out)
        places = [*(each.place if each else NOWHERE for each in matrices), WORKSPACE]
        tiles = self._row_tiles * self._column_tiles * work.groups * self._splits
        step = kernel_step(kernel(form, gemm, dtype), plan, tiles, places, owners)
        return [step, *self._join_splits()] if self._splits > 1 else [step]

    def _source(
        self,
        source: Matrix | None,
        move: Move | None,
        owners: list[MachineCode],
        stride: int = 0,
        offset: int = 0,
    ) -> Operand:
        if source is None:
            return Operand()
        if move is None:
            return Operand(source.view(), 0, 0, source.group_stride, source.row_stride)
        variant = (source.dtype, move.pitch, source.code_bits, move.swapped)
        owners.append(kernel(self._machine.form, gather, *variant))
        view = (source.transposed if move.swapped else source).view()
        return Operand(view, owners[-1].address, move.swapped, source.group_stride, stride, offset)

    def _join_splits(self) -> list[Step]:
        result, parts = self._result, self._work.out
        axes = (Axis(self._work.groups, result.group_stride), *result.rows, *result.columns)
        shape = tuple(axis.size for axis in axes)
        total = Strided(parts.place, parts.dtype, shape, dense_strides(shape))
        target = Strided(result.place, result.dtype, shape, tuple(axis.stride for axis in axes))
        sums = sum_steps(self._machine, parts.place, parts.dtype, self._splits, total.size)
        return [*sums, copy_step(self._machine, total, target)]
