"""The innermost loops of every matrix product: a tile of sums that stays in registers.

A strip is a few rows of `a`, each dense along the depth. A panel is a few vectors' width of `b`.

The type "bfloat16" stands for pairs: each 32-bit element of `a` and `b` holds two neighbours along
the depth, and the sums are float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from hal_cpu.jit.builder import Code, Module, Variable, Word
from hal_cpu.jit.values import I32, Element, Pointer, Value, call_external
from hal_cpu.kernels.numbers import working_element

MOST_ROWS = 8
UNROLL = 4
_LINE_BYTES = 64
_STRIPS_AHEAD = 2


class Clamp(IntEnum):
    """The activations that are cheap enough to apply in registers."""

    NONE = 0
    RELU = 1
    RELU6 = 2


class Rows(NamedTuple):
    """An address, or 0 for an absent matrix, and the elements from one row to the next."""

    address: Word = 0
    stride: Word = 0


class Product(NamedTuple):
    """`out = clamp(a @ b + sum(addends))`."""

    a: Rows = Rows()
    b: Rows = Rows()
    panel_stride: Word = 0
    depth: Word = 0
    out: Rows = Rows()
    addends: tuple[Rows, Rows, Rows] = (Rows(), Rows(), Rows())
    clamp: Word = 0


class Line(NamedTuple):
    """Tiles of one shape, one after another down a panel or across a strip."""

    row: Word = 0
    panel: Word = 0
    column: Word = 0
    count: Word = 0
    across: Word = 0
    prefetch: Word = 0
    prefetch_step: Word = 0


class Microkernels(NamedTuple):
    """The addresses of a product's kernels, by height. Those that it never needs are 0."""

    rows: Word = 1
    columns: Word = 1
    whole: tuple[Word, ...] = (0,) * (MOST_ROWS + 1)
    last: tuple[Word, ...] = (0,) * (MOST_ROWS + 1)
    """For the last panel, where it is narrower."""
    prefetches: Word = 1


def prefetches_per_round(vector_bytes: int, vectors: int) -> int:
    """Return how many lines a kernel prefetches for each UNROLL rows of its panel that it reads."""
    return max(1, vector_bytes * vectors * UNROLL // _LINE_BYTES // 2)


def microkernel(module: Module, dtype: str, rows: int, vectors: int) -> None:
    """Emit `main(product, line)`. It returns the address at which its prefetching stopped."""
    kind = working_element(dtype)
    lanes = module.form.vector_bytes // kind.size
    with module.function("main", 2) as code:
        line = code.read(Line, code.arguments[1])
        row, panel, column, ahead = map(code.variable, (*line[:3], line.prefetch))
        with code.loop(line.count):
            product = code.read(Product, code.arguments[0])
            # A tile in a strip may be too brief to hide a miss, so it asks for a later strip's.
            wanted = row.value + line.across * (_STRIPS_AHEAD * rows)
            for matrix in (product.out, product.addends[-1]):
                with code.when(matrix.address.ne(0)):
                    for start in _starts(code, kind, matrix, wanted, rows):
                        for offset in range(0, vectors * lanes, _LINE_BYTES // kind.size):
                            (start + column.value + offset).prefetch()
            zero = code.constant(0, kind.storage, lanes)
            sums = [[code.variable(zero) for _ in range(vectors)] for _ in range(rows)]
            _accumulate(code, dtype, product, row.value, panel.value, sums, ahead)
            # Read again, so that these fields hold no register during the loop above.
            code.keep_order()
            _finish(
                code, kind, code.read(Product, code.arguments[0]), row.value, column.value, sums
            )
            across = code.read(Line, code.arguments[1]).across
            row.value += (1 - across) * rows
            panel.value += across
            column.value += across * (vectors * lanes)
        code.give(ahead.value)


def _starts(code: Code, kind: Element, matrix: Rows, row: Value, rows: int) -> Iterator[Pointer]:
    start = code.pointer(matrix.address, kind) + row * matrix.stride
    for _ in range(rows):
        yield start
        start += matrix.stride


def _multiply_add(code: Code, dtype: str, a: Value, b: Value, total: Value) -> Value:
    if dtype != "bfloat16":
        return a.fma(b, total)
    arguments = [total.raw, *(pairs.cast("bitcast", I32).raw for pairs in (b, a))]
    summed = call_external(code.builder, code.form.pair_dot, total.raw.type, arguments)
    return Value(code.builder, summed)


def _accumulate(
    code: Code,
    dtype: str,
    product: Product,
    row: Value,
    panel: Value,
    sums: list[list[Variable]],
    ahead: Variable,
) -> None:
    kind, lanes, vectors = working_element(dtype), sums[0][0].value.lanes, len(sums[0])
    a = list(_starts(code, kind, product.a, row, len(sums)))
    b = code.variable(code.pointer(product.b.address, kind) + panel * product.panel_stride)
    prefetch_step = code.read(Line, code.arguments[1]).prefetch_step

    def step(k: Value) -> None:
        b_row = code.pointer(b.value, kind)
        weights = [(b_row + index * lanes).load(lanes) for index in range(vectors)]
        for start, totals in zip(a, sums, strict=True):
            factor = start[k].splat(lanes)
            for total, weight in zip(totals, weights, strict=True):
                total.value = _multiply_add(code, dtype, factor, weight, total.value)
        b.value = (b_row + product.b.stride).address

    unrolled = product.depth & -UNROLL
    with code.loop(unrolled, step=UNROLL) as k:
        for _ in range(prefetches_per_round(code.form.vector_bytes, vectors)):
            code.pointer(ahead.value).prefetch(level=2)
            ahead.value += prefetch_step
        for extra in range(UNROLL):
            step(k + extra)
            # Loads that LLVM moves up from later steps push the sums out of their registers.
            code.keep_order()
    with code.loop(product.depth, start=unrolled) as k:
        step(k)


def _finish(
    code: Code,
    kind: Element,
    product: Product,
    row: Value,
    column: Value,
    sums: list[list[Variable]],
) -> None:
    lanes = sums[0][0].value.lanes

    def places(matrix: Rows) -> Iterator[tuple[Variable, Pointer]]:
        for start, totals in zip(_starts(code, kind, matrix, row, len(sums)), sums, strict=True):
            for index, total in enumerate(totals):
                yield total, start + column + index * lanes

    for addend in product.addends:
        with code.when(addend.address.ne(0)):
            for total, place in places(addend):
                total.value += place.load(lanes)
    everything = [total for totals in sums for total in totals]
    with code.when(product.clamp >= Clamp.RELU):
        for total in everything:
            total.value = total.value.at_least(0)
    with code.when(product.clamp >= Clamp.RELU6):
        for total in everything:
            total.value = total.value.at_most(6)
    for total, place in places(product.out):
        place.store(total.value)


class Multiplier:
    """Emits the calls that cover a block of `rows` x `columns` sums with register tiles.

    The rows are shared evenly among strips, because a strip of one or two rows runs at half speed.
    """

    def __init__(self, code: Code, table: Pointer, kind: Element, rows: Value) -> None:
        self._code, self._table, self._kind = code, table, kind
        self._kernels = code.read(Microkernels, table)
        self._strips = (rows + self._kernels.rows - 1) // self._kernels.rows
        self._height = (rows + self._strips - 1) // self._strips
        self._tall = rows - self._strips * (self._height - 1)

    def by_panels(self, product: Product, columns: Value, following: Value) -> None:
        """Keep each panel in the first-level cache while all strips pass it.

        Unless `following` is 0, `b` is packed and comes from afar: each panel then prefetches the
        next, and the last one that at `following`.
        """
        code, width, size = self._code, self._kernels.columns, self._kind.size
        record = code.write(product)
        chances = self._strips * self._kernels.prefetches
        step = ((width * (size * UNROLL) + chances - 1) // chances).at_most(_LINE_BYTES)
        step = following.eq(0).select(0, step)
        with code.loop((columns + width - 1) // width) as panel:
            column = panel * width
            upcoming = product.b.address + (panel + 1) * product.panel_stride * size
            upcoming = (column + width < columns).select(upcoming, following)
            ahead = following.eq(0).select(record.address, upcoming)
            narrower = (column + width > columns).select(1, 0)
            tall = Line(0, panel, column, self._tall, 0, ahead, step)
            ahead = code.call(self._kernel(self._height, narrower), record, code.write(tall))
            with code.when(self._tall < self._strips):
                short = tall._replace(
                    row=self._tall * self._height, count=self._strips - self._tall, prefetch=ahead
                )
                code.call(self._kernel(self._height - 1, narrower), record, code.write(short))

    def by_strips(self, product: Product, columns: Value) -> None:
        """Finish each strip before the next, so that `a` and `out` are met in order."""
        code, width, size = self._code, self._kernels.columns, self._kind.size
        record, whole = code.write(product), columns // width
        chances = whole.at_least(1) * self._kernels.prefetches
        step = ((self._height * (size * UNROLL) + chances - 1) // chances).at_most(_LINE_BYTES)
        with code.loop(self._strips) as strip:
            height = (strip < self._tall).select(self._height, self._height - 1)
            row = strip * self._height - (strip - self._tall).at_least(0)
            ahead = product.a.address + (row + height * _STRIPS_AHEAD) * product.a.stride * size
            with code.when(whole > 0):
                line = Line(row, 0, 0, whole, 1, ahead, step)
                code.call(self._kernel(height, False), record, code.write(line))
            with code.when(whole * width < columns):
                line = Line(row, whole, whole * width, 1, 1, record)
                code.call(self._kernel(height, True), record, code.write(line))

    def _kernel(self, height: Value, narrower: Value | int) -> Value:
        whole = Microkernels._fields.index("whole")
        return self._table[height + narrower * (MOST_ROWS + 1) + whole]
