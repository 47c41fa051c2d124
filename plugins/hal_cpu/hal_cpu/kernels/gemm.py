"""One tile of a product of two views. Convolution in each direction is one, and so is matmul.

Operands: (a, b, bias, residual, out, scratch).
"""

from __future__ import annotations

from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word, flatten
from hal_cpu.jit.values import BYTE, Pointer, Value
from hal_cpu.kernels.microkernel import Microkernels, Multiplier, Product, Rows
from hal_cpu.kernels.numbers import working_element
from hal_cpu.kernels.pairs import pair_columns, pair_rows
from hal_cpu.kernels.views import LONGEST_SIDE, SLACK, Block, View

STACK_SCRATCH_BYTES = 48 << 10


class Operand(NamedTuple):
    """A matrix that is used where it lies, or else through a copy in the thread's scratch."""

    view: View = View()
    mover: Word = 0
    """The address of its `gather` or `scatter` kernel; 0 if it is used where it lies."""
    swapped: Word = 0
    """`view` is its transpose."""
    group_stride: Word = 0
    row_stride: Word = 0
    """Where it lies, or in the scratch."""
    scratch_offset: Word = 0
    comes_in_pairs: Word = 0
    """Its mover is `gather_pairs`."""


class Gemm(NamedTuple):
    """Sizes and strides count elements, and scratch bytes."""

    kernels: Microkernels = Microkernels()
    a: Operand = Operand()
    b: Operand = Operand()
    bias: Operand = Operand()
    residual: Operand = Operand()
    out: Operand = Operand()
    sums: Operand = Operand()
    """The place of unfinished sums in the scratch."""
    totals: Operand = Operand()
    blocks_per_total: Word = 0
    """A very deep sum moves to `totals` this often, before it dwarfs its terms; 0 for never."""
    rows: Word = 1
    columns: Word = 1
    depth: Word = 1
    groups: Word = 1
    row_tiles: Word = 1
    column_tiles: Word = 1
    columns_outermost: Word = 0
    splits: Word = 1
    """The depth is shared among this many tiles, each with an output of its own."""
    split_stride: Word = 0
    block_depth: Word = 1
    panel_stride: Word = 0
    b_is_packed: Word = 0
    by_strips: Word = 0
    bias_by_row: Word = 0
    clamp: Word = 0
    scratch_stride: Word = 0
    """From one thread's scratch to the next; 0 to use the stack."""


_NAMES = ("a", "b", "bias", "residual", "out")


def share(index: Value, parts: Value, total: Value) -> tuple[Value, Value]:
    """Return the start and size of one of `parts` nearly equal shares."""
    each, extra = divmod(total, parts)
    return index * each + index.at_most(extra), each + (index < extra).select(1, 0)


def gemm(module: Module, dtype: str) -> None:
    """Emit the task, for microkernels of this type.

    Where those take pairs, the strides of an `a` or `b` that is used where it lies count pairs.
    """
    with module.function("main", 4) as code:
        _Tile(code, dtype).emit()


class _Tile:
    def __init__(self, code: Code, dtype: str) -> None:
        self.code, self.kind, self.in_pairs = code, working_element(dtype), dtype == "bfloat16"
        self.plan = plan = code.read(Gemm, code.arguments[0])
        operands, tile, slot = code.pointer(code.arguments[1]), *code.arguments[2:]
        self.addresses = {name: operands[index] for index, name in enumerate(_NAMES)}
        on_stack = code.stack(BYTE, STACK_SCRATCH_BYTES).address
        in_workspace = operands[len(_NAMES)] + slot * plan.scratch_stride
        self.scratch = plan.scratch_stride.eq(0).select(on_stack, in_workspace)

        matrix, within = divmod(tile, plan.row_tiles * plan.column_tiles)
        self.split, self.group = divmod(matrix, plan.groups)
        by_columns = plan.columns_outermost.ne(0)
        slow, fast = divmod(within, by_columns.select(plan.row_tiles, plan.column_tiles))
        self.row, self.rows = share(by_columns.select(fast, slow), plan.row_tiles, plan.rows)
        width = plan.kernels.columns
        all_panels = (plan.columns + width - 1) // width
        self.panel, panels = share(by_columns.select(slow, fast), plan.column_tiles, all_panels)
        self.column = self.panel * width
        self.columns = (panels * width).at_most(plan.columns - self.column)

    def emit(self) -> None:
        code, plan = self.code, self.plan
        multiplier = Multiplier(code, code.pointer(code.arguments[0]), self.kind, self.rows)
        area = (self.row, self.rows, self.column, self.columns)
        sums = Rows(self._in_scratch(plan.sums), plan.sums.row_stride)
        direct = plan.out.mover.eq(0)
        primed = plan.residual.mover.ne(0)
        with code.when(primed):
            self._move("residual", area, sums)
        start, depth = share(self.split, plan.splits, plan.depth)
        end = start + depth
        with code.loop(end, start=start, step=plan.block_depth) as k:
            deep = plan.block_depth.at_most(end - k)
            a_here = self._lying("a", self.row, self._steps(k))
            a = self._fetch("a", (self.row, self.rows, k, deep), a_here)
            b_here = self._lying("b", self._steps(k), self.panel * plan.panel_stride)
            b = self._fetch("b", (k, deep, self.column, self.columns), b_here)
            final = direct & (k + deep).eq(end)
            out = self._lying("out", self.row, self.column + self.split * plan.split_stride)
            earlier, carried, unfinished = self._carry(sums, primed, k - start, end - k - deep)
            bias = self._lying("bias", self.row, self.column)
            residual = self._only_if(final, self._lying("residual", self.row, self.column))
            addends = (earlier, self._either(final, bias, carried), residual)
            target = self._either(final, out, unfinished)
            clamp = final.select(plan.clamp, 0)
            product = Product(a, b, plan.panel_stride, self._steps(deep), target, addends, clamp)
            for by_strips in code.branches(plan.by_strips.ne(0)):
                if by_strips:
                    multiplier.by_strips(product, self.columns)
                else:
                    multiplier.by_panels(product, self.columns, self._following(k + deep, end))
        with code.when(~direct):
            self._store(area, sums)

    def _steps(self, depth: Value) -> Value:
        """Return a depth as the microkernels count it."""
        return (depth + 1) >> 1 if self.in_pairs else depth

    def _carry(self, sums: Rows, primed: Value, done: Value, left: Value) -> tuple[Rows, ...]:
        """Return two matrices that this block adds to its product, and where the result waits."""
        plan = self.plan
        totals = Rows(self._in_scratch(plan.totals), sums.stride)
        staged, period = plan.blocks_per_total.ne(0), plan.blocks_per_total * plan.block_depth
        phase = staged.select(done % period.at_least(1), done)
        # The block before the last moves too, so that the last has only the totals to add.
        last = staged & left.eq(0)
        moves = (
            staged & ~last & ((phase + plan.block_depth).eq(period) | (left <= plan.block_depth))
        )
        earlier = self._only_if(phase.ne(0) | primed & done.eq(0), sums)
        return (
            self._either(last, totals, earlier),
            self._only_if(moves & (done >= period), totals),
            self._either(moves, totals, sums),
        )

    def _following(self, k: Value, end: Value) -> Value:
        """Return the packed panel that comes after this block's: deeper, or the next tile's."""
        plan = self.plan
        moves_on = (k >= end) & (plan.columns_outermost.eq(0) | plan.row_tiles.eq(1))
        panel = self.panel + moves_on.select(self.columns // plan.kernels.columns, 0)
        rows = self._lying("b", (k < end).select(self._steps(k), 0), panel * plan.panel_stride)
        packed: Value = plan.b_is_packed.ne(0)
        return packed.select(rows.address, 0)

    def _store(self, area: tuple[Value, ...], sums: Rows) -> None:
        code, plan, side = self.code, self.plan, LONGEST_SIDE + SLACK
        biases = code.stack(self.kind, 2 * side)
        code.call("memset", biases, 0, 2 * side * self.kind.size)
        with code.when(plan.bias.mover.ne(0)):
            by_row, zero = plan.bias_by_row.ne(0), code.word(0)
            span = (by_row.select(*pair) for pair in zip(area[:2], area[2:], strict=True))
            target = biases + by_row.select(0, side)
            self._move("bias", (zero, zero + 1, *span), Rows(target.address, 0))
        self._move("out", area, sums, self.split * plan.split_stride, biases, biases + side)

    def _fetch(self, name: str, area: tuple[Value, ...], in_place: Rows) -> Rows:
        operand: Operand = getattr(self.plan, name)
        copy = Rows(self._in_scratch(operand), operand.row_stride)
        with self.code.when(operand.mover.ne(0)):
            self._move(name, area, copy)
        if self.in_pairs:
            with self.code.when(operand.mover.ne(0) & operand.comes_in_pairs.eq(0)):
                (pair_columns if name == "a" else pair_rows)(self.code, copy, area[1], area[3])
        return Rows(operand.mover.ne(0).select(copy.address, in_place.address), operand.row_stride)

    def _move(
        self, name: str, area: tuple[Value, ...], buffer: Rows, shift: Word = 0, *more: Pointer
    ) -> None:
        code = self.code
        operand: Operand = getattr(self.plan, name)
        turned = (*area[2:], *area[:2])
        span = (operand.swapped.ne(0).select(*pair) for pair in zip(turned, area, strict=True))
        offset = self.group * operand.group_stride + shift
        block = Block._make((self.addresses[name], offset, *span, *buffer))
        before = Gemm()[: Gemm._fields.index(name)]
        view = code.pointer(code.arguments[0]) + len(flatten(before))
        code.call(operand.mover, view, code.write(block), *more)

    def _lying(self, name: str, row: Value, column: Value) -> Rows:
        """Return the rows of an operand that is used where it lies. An absent one stays 0."""
        operand: Operand = getattr(self.plan, name)
        offset = operand.view.origin + self.group * operand.group_stride
        start = self.addresses[name]
        address = start + (offset + row * operand.row_stride + column) * self.kind.size
        return Rows(start.eq(0).select(0, address), operand.row_stride)

    def _in_scratch(self, operand: Operand) -> Value:
        address: Value = self.scratch + operand.scratch_offset
        return address

    @staticmethod
    def _either(condition: Value, chosen: Rows, otherwise: Rows) -> Rows:
        return Rows(*(condition.select(*pair) for pair in zip(chosen, otherwise, strict=True)))

    @staticmethod
    def _only_if(condition: Value, rows: Rows) -> Rows:
        return Rows(condition.select(rows.address, 0), rows.stride)
