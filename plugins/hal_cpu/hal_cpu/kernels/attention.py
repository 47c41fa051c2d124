"""Attention in blocks. Operands: (q, k, v, mask, y, scratch).

A unit is some rows: the queries of all heads that share one head of the keys, by position and then
by head. They meet the keys a block at a time, and keep only their greatest score so far, the total
of their weights, and their weighted sum of the values. Scores exist for one band of rows and one
block. The products are the microkernels', and the copies those of `views`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Word, flatten
from hal_cpu.jit.values import BYTE, F64, Pointer, Value, element
from hal_cpu.kernels.functions import exp
from hal_cpu.kernels.gemm import share
from hal_cpu.kernels.microkernel import Line, Product, Rows
from hal_cpu.kernels.numbers import each_vector, first_lanes, fold, lanes_of, load, widen
from hal_cpu.kernels.views import LONGEST_SIDE, SLACK, Block, View

MOST_VECTORS = 4
_KEYS_AT_ONCE = 4
_KEYS_AHEAD = 8


class Operand(NamedTuple):
    """A matrix for each sample and head of the keys, and its copy in the thread's scratch."""

    view: View = View()
    mover: Word = 0
    """The address of its `gather` or `scatter` kernel; 0 if it is used where it lies."""
    sample_stride: Word = 0
    head_stride: Word = 0
    row_stride: Word = 0
    """Where it lies, or in the scratch."""
    scratch_offset: Word = 0


class Strips(NamedTuple):
    """The microkernels of one height, by their number of vectors."""

    height: Word = 1
    widest: Word = 1
    kernels: tuple[Word, ...] = (0,) * (MOST_VECTORS + 1)


class Attention(NamedTuple):
    """Sizes, strides and offsets count elements."""

    q: Operand = Operand()
    k: Operand = Operand()
    """Its copy is transposed, unless `by_dots`."""
    v: Operand = Operand()
    y: Operand = Operand()
    scoring: Strips = Strips()
    summing: Strips = Strips()
    mask_strides: tuple[Word, ...] = (0, 0, 0, 0)
    key_heads: Word = 1
    sharing: Word = 1
    """The queries' heads for each head of the keys."""
    rows: Word = 1
    keys: Word = 1
    size: Word = 1
    value_size: Word = 1
    scale_bits: Word = 0
    diagonal: Word = 0
    by_dots: Word = 0
    """The rows are too few to pay for transposing the keys."""
    row_blocks: Word = 1
    band: Word = 1
    block_keys: Word = 1
    block_depth: Word = 1
    units: Word = 1
    units_per_tile: Word = 1
    scores: Rows = Rows()
    """Their offset in the scratch, and their stride."""
    state_offset: Word = 0
    """Each row has two vectors here: its peak in every lane, and the parts of its total."""
    scratch_stride: Word = 0


_BUFFERS = {"q": 0, "k": 1, "v": 2, "y": 4}


def attention(module: Module, dtype: str, mask: str | None) -> None:
    """Emit the task, for sums of this type and a mask of that one."""
    with module.function("main", 4) as code:
        plan = code.read(Attention, code.arguments[0])
        first = code.arguments[2] * plan.units_per_tile
        with code.loop((first + plan.units_per_tile).at_most(plan.units), start=first) as unit:
            _Unit(code, dtype, mask, unit).emit()


class _Unit:
    def __init__(self, code: Code, dtype: str, mask: str | None, unit: Value) -> None:
        self.code, self.kind, self.mask = code, element(dtype), mask
        self.lanes = lanes_of(code.form, dtype)
        self.zeros = code.constant(0, self.kind.storage, self.lanes)
        self.plan = plan = code.read(Attention, code.arguments[0])
        self.operands = code.pointer(code.arguments[1])
        self.scratch = code.pointer(self.operands[5], self.kind)
        self.scratch += code.arguments[3] * plan.scratch_stride
        matrix, block = divmod(unit, plan.row_blocks)
        self.sample, self.head = divmod(matrix, plan.key_heads)
        # Under a diagonal the last rows take longest, so they start first.
        self.first, self.rows = share(plan.row_blocks - 1 - block, plan.row_blocks, plan.rows)

    def emit(self) -> None:
        code, plan = self.code, self.plan
        self._start()
        seen = self._seen(self.rows - 1)
        with code.loop(seen, step=plan.block_keys) as key:
            keys = plan.block_keys.at_most(seen - key)
            k = self._fetch("k", key, keys, plan.size)
            v = self._fetch("v", key, keys, plan.value_size)
            with code.loop(self.rows, step=plan.band) as top:
                rows = plan.band.at_most(self.rows - top)
                width = (self._seen(top + rows - 1) - key).at_most(keys)
                with code.when(width > 0):
                    self._score(top, rows, k, width)
                    self._weigh(top, rows, key, width)
                    self._sum(top, rows, v, width)
        self._finish()

    def _start(self) -> None:
        code, plan, size = self.code, self.plan, self.kind.size
        self._move("q", self.first, self.rows, plan.size)
        # Rows that only fill up a strip must hold no subnormal numbers, which are slow.
        spare = plan.summing.height - 1
        code.call("memset", self._row(plan.q, self.rows), 0, spare * plan.q.row_stride * size)
        code.call("memset", self._row(plan.y, 0), 0, (self.rows + spare) * plan.y.row_stride * size)
        with code.when(plan.by_dots.ne(0)):
            code.call("memset", self._scores(self.rows), 0, spare * plan.scores.stride * size)
        with code.loop(self.rows) as row:
            self._peak(row).store(self.zeros.like(-math.inf))
            self._total(row).store(self.zeros)

    def _score(self, top: Value, rows: Value, k: Rows, width: Value) -> None:
        plan = self.plan
        for by_dots in self.code.branches(plan.by_dots.ne(0)):
            if by_dots:
                self._dots(top, rows, k, width)
                continue
            q = Rows(self._row(plan.q, top).address, plan.q.row_stride)
            scores = Rows(self._scores(0).address, plan.scores.stride)
            self._multiply("scoring", Product(q, k, 0, plan.size, scores), rows, width)

    def _dots(self, top: Value, rows: Value, k: Rows, width: Value) -> None:
        """Score with vectors that run along the keys' own rows."""
        code, plan, lanes = self.code, self.plan, self.lanes
        at_once = min(_KEYS_AT_ONCE, lanes)
        with code.loop(width, step=at_once) as key, code.loop(rows) as row:
            starts = [
                code.pointer(k.address, self.kind) + (key + index).at_most(width - 1) * k.stride
                for index in range(at_once)
            ]
            sums = [code.variable(self.zeros) for _ in starts]
            with code.loop(plan.size, step=lanes) as at:
                q = (self._row(plan.q, top + row) + at).load(lanes)
                for start, total in zip(starts, sums, strict=True):
                    (start + at + k.stride * _KEYS_AHEAD).prefetch()
                    total.value = q.fma((start + at).load(lanes), total.value)
            self._scores(row)[key] = _lane_sums([total.value for total in sums])

    def _weigh(self, top: Value, rows: Value, key: Value, width: Value) -> None:
        """Turn a band's scores into weights. NaN never is a peak, but it reaches the total."""
        code, lanes = self.code, self.lanes
        # Two loops, so that the exponentials need not wait for their row's peak.
        with code.loop(rows) as row:
            seen = (self._seen(top + row) - key).at_least(0).at_most(width)
            earlier = self._peak(top + row).load(lanes)
            peak = self._mask_row(top + row, key, self._scores(row), seen, width, earlier)
            with code.when((peak > earlier).lane(0)):
                self._peak(top + row).store(peak)
                with code.when(key.ne(0)):
                    factor = exp(earlier - peak)
                    self._total(top + row).store(self._total(top + row).load(lanes) * factor)
                    self._scale_sums(top + row, factor)
        with code.loop(rows) as row:
            peak, total = self._peak(top + row).load(lanes), code.variable(self.zeros)
            peak = peak.eq(-math.inf).select(0, peak)
            with code.loop(width, step=lanes) as at:
                weights = exp((self._scores(row) + at).load(lanes) - peak)
                self._scores(row)[at] = weights
                total.value += weights
            self._total(top + row).store(self._total(top + row).load(lanes) + total.value)

    def _mask_row(
        self, row: Value, key: Value, scores: Pointer, seen: Value, width: Value, earlier: Value
    ) -> Value:
        """Scale and mask one row of scores, and return its new peak."""
        code, lanes = self.code, self.lanes
        scale = self.plan.scale_bits.cast("bitcast", F64).cast("fptrunc", self.kind.storage)
        mask, peak = self._dense_mask(row, key, seen), code.variable(earlier)
        for at, count in each_vector(code, seen, lanes):
            value = (scores + at).load(lanes) * scale
            if mask:
                raw = load(code, mask + at, lanes, count)
                if self.mask == "bool":
                    value = raw.ne(0).select(value, -math.inf)
                else:
                    value += widen(code, raw, mask.element)
            if count is not None:
                value = first_lanes(code, lanes, count).select(value, -math.inf)
            scores[at], peak.value = value, peak.value.at_least(value)
        with code.loop(width, start=seen + (lanes - 1) & -lanes, step=lanes) as at:
            scores[at] = self.zeros.like(-math.inf)
        return fold(peak.value, Value.at_least).splat(lanes)

    def _dense_mask(self, row: Value, key: Value, count: Value) -> Pointer | None:
        if self.mask is None:
            return None
        code, plan, kind = self.code, self.plan, element(self.mask)
        position, head = divmod(self.first + row, plan.sharing)
        mask, step = code.pointer(self.operands[3], kind), plan.mask_strides[3]
        indices = self.sample, self.head * plan.sharing + head, position, key
        for index, stride in zip(indices, plan.mask_strides, strict=True):
            mask += index * stride
        copy = code.stack(kind, LONGEST_SIDE)
        with code.loop(step.eq(1).select(0, count)) as at:
            copy[at] = mask[at * step]
        return code.pointer(step.eq(1).select(mask.address, copy.address), kind)

    def _sum(self, top: Value, rows: Value, v: Rows, width: Value) -> None:
        plan = self.plan
        sums = Rows(self._row(plan.y, top).address, plan.y.row_stride)
        with self.code.loop(width, step=plan.block_depth) as key:
            weights = Rows((self._scores(0) + key).address, plan.scores.stride)
            values = Rows(v.address + key * v.stride * self.kind.size, v.stride)
            depth = plan.block_depth.at_most(width - key)
            product = Product(weights, values, 0, depth, sums, (sums, Rows(), Rows()))
            self._multiply("summing", product, rows, plan.value_size)

    def _finish(self) -> None:
        code, nbytes = self.code, (LONGEST_SIDE + SLACK) * self.kind.size
        with code.loop(self.rows) as row:
            # The greatest weight is 1, so only a row that is all masked has a smaller total.
            total = fold(self._total(row).load(self.lanes), Value.__add__).at_least(1)
            self._scale_sums(row, 1 / total)
        no_bias = code.stack(BYTE, nbytes)
        code.call("memset", no_bias, 0, nbytes)
        self._move("y", self.first, self.rows, self.plan.value_size, no_bias, no_bias)

    def _multiply(self, name: str, product: Product, rows: Value, columns: Value) -> None:
        """Cover a band with register tiles. Rows and columns are rounded up to whole ones."""
        code, strips = self.code, getattr(self.plan, name)
        kernels = self._record(name) + Strips._fields.index("kernels")
        record = code.write(product._replace(panel_stride=1))
        count = (rows + strips.height - 1) // strips.height
        with code.loop(columns, step=strips.widest * self.lanes) as column:
            vectors = ((columns - column + (self.lanes - 1)) // self.lanes).at_most(strips.widest)
            line = Line(panel=column, column=column, count=count, prefetch=record)
            code.call(kernels[vectors], record, code.write(line))

    def _fetch(self, name: str, key: Value, keys: Value, size: Value) -> Rows:
        """Return a block of the keys or the values, where it lies or else copied."""
        operand: Operand = getattr(self.plan, name)
        with self.code.when(operand.mover.ne(0)):
            self._move(name, key, keys, size)
        lying = self.code.pointer(self.operands[_BUFFERS[name]], self.kind)
        lying += self._offset(operand) + key * operand.row_stride
        address = operand.mover.ne(0).select(self._row(operand, 0).address, lying.address)
        return Rows(address, operand.row_stride)

    def _move(self, name: str, first: Value, rows: Value, columns: Value, *more: Pointer) -> None:
        code, operand = self.code, getattr(self.plan, name)
        step = self.plan.by_dots.ne(0).select(1, operand.row_stride) if name == "k" else 1
        with code.loop(columns, step=LONGEST_SIDE) as left:
            area = first, rows, left, (columns - left).at_most(LONGEST_SIDE)
            buffer = self._row(operand, 0) + left * step, operand.row_stride
            block = Block(self.operands[_BUFFERS[name]], self._offset(operand), *area, *buffer)
            code.call(operand.mover, self._record(name), code.write(block), *more)

    def _scale_sums(self, row: Value, factor: Value) -> None:
        sums = self._row(self.plan.y, row)
        with self.code.loop(self.plan.value_size, step=self.lanes) as at:
            sums[at] = (sums + at).load(self.lanes) * factor

    def _seen(self, row: Value) -> Value:
        """Return how many keys a row sees. It may be negative."""
        plan = self.plan
        last: Value = (self.first + row) // plan.sharing + plan.diagonal
        return (last + 1).at_most(plan.keys)

    def _record(self, name: str) -> Pointer:
        before = Attention()[: Attention._fields.index(name)]
        return self.code.pointer(self.code.arguments[0]) + len(flatten(before))

    def _offset(self, operand: Operand) -> Value:
        offset: Value = self.sample * operand.sample_stride + self.head * operand.head_stride
        return offset

    def _row(self, operand: Operand, row: Value | int) -> Pointer:
        return self._in_scratch(operand.scratch_offset + operand.row_stride * row)

    def _scores(self, row: Value | int) -> Pointer:
        return self._in_scratch(self.plan.scores.address + self.plan.scores.stride * row)

    def _peak(self, row: Value) -> Pointer:
        return self._in_scratch(self.plan.state_offset + row * (2 * self.lanes))

    def _total(self, row: Value) -> Pointer:
        return self._peak(row) + self.lanes

    def _in_scratch(self, offset: Value) -> Pointer:
        return self.scratch + offset


def _lane_sums(vectors: list[Value]) -> Value:
    """Return the vector of each one's sum."""
    count = len(vectors)

    def pairs(a: Value, b: Value, lanes: int) -> Value:
        even, odd = (a.shuffle(b, range(at, 2 * lanes, 2)) for at in (0, 1))
        return even + odd

    while len(vectors) > 1:
        lanes = vectors[0].lanes
        vectors = [pairs(a, b, lanes) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (total,) = vectors
    while total.lanes > count:
        total = pairs(total, total, total.lanes // 2)
    return total
