"""The choice of a register tile, and the microkernels that one product needs."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from hal_core.contract import ceil_div
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.forms import Form
from hal_cpu.jit.linker import MachineCode
from hal_cpu.kernels.microkernel import (
    MOST_ROWS,
    Microkernels,
    microkernel,
    prefetches_per_round,
)
from hal_cpu.kernels.numbers import lanes_of

_FMA_LATENCY = 4


class RegisterTile(NamedTuple):
    """Rows, and vectors of `lanes` columns."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        """The width of a panel."""
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """Estimate the cycles of one step in depth, for a block of sums."""
        strips = ceil_div(rows, self.rows)
        whole, rest = divmod(ceil_div(columns, self.lanes), self.vectors)

        def one(vectors: int) -> float:
            height = rows / strips
            return max(height * vectors / 2, (height + vectors) / 2, _FMA_LATENCY)

        return strips * (whole * one(self.vectors) + (one(rest) if rest else 0))


@functools.lru_cache(1024)
def register_tile(form: Form, dtype: str, columns: int) -> RegisterTile:
    """Choose by the columns alone, so that packed weights serve every batch size."""
    tiles = [RegisterTile(*shape, lanes_of(form, dtype)) for shape in form.register_tiles]
    fitting = [tile for tile in tiles if tile.vectors <= ceil_div(columns, tile.lanes)]
    # Later tiles load more for each product, so they must win by a margin.
    return min(fitting, key=lambda tile: tile.cycles(120, columns) * (1 + fitting.index(tile) / 20))


def microkernels(
    form: Form, dtype: str, tile: RegisterTile, block_rows: Iterable[int], columns: int
) -> tuple[Microkernels, list[MachineCode]]:
    """Load the kernels for blocks with these numbers of rows, in a product this wide."""
    heights = set()
    for rows in block_rows:
        strips = ceil_div(rows, tile.rows)
        heights |= {rows // strips, ceil_div(rows, strips)}
    owners, tables = [], []
    last = ceil_div(columns % tile.columns, tile.lanes)
    for vectors in (tile.vectors, last):
        table = [0] * (MOST_ROWS + 1)
        for height in heights if vectors else ():
            owners.append(kernel(form, microkernel, dtype, height, vectors))
            table[height] = owners[-1].address
        tables.append(tuple(table))
    prefetches = prefetches_per_round(form.vector_bytes, tile.vectors)
    return Microkernels(tile.rows, tile.columns, tables[0], tables[1], prefetches), owners


def share_sizes(total: int, parts: int) -> set[int]:
    """Return the sizes of nearly equal shares."""
    return {total // parts, ceil_div(total, parts)}
