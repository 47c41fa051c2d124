"""Plans attention in blocks. Its workspace depends on the heads' sizes, and on no length."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from hal_core.contract import AttentionProblem, Entry, Run, TensorSpec, ceil_div, pad_up
from hal_cpu import tuning
from hal_cpu.entries.machine import Machine, Strided, dtype_name
from hal_cpu.entries.matrices import buffer_stride, matrix
from hal_cpu.entries.registers import RegisterTile, register_tile
from hal_cpu.jit.builder import float_word
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.linker import MachineCode
from hal_cpu.kernels.attention import MOST_VECTORS, Attention, Operand, Strips, attention
from hal_cpu.kernels.microkernel import MOST_ROWS, Rows, microkernel
from hal_cpu.kernels.numbers import working_element
from hal_cpu.kernels.views import SLACK, gather, scatter
from hal_cpu.programs import BUFFERS, NOWHERE, WORKSPACE, Program, kernel_step


def entries(machine: Machine, problem: AttentionProblem) -> list[Entry]:
    """Offer the one entry, which takes any strides."""
    plan = _Plan(machine, problem)
    return [Entry(name="attention", build=plan.build, rank=50, workspace_bytes=plan.nbytes)]


class _Plan:
    def __init__(self, machine: Machine, problem: AttentionProblem) -> None:
        self._machine, self._problem = machine, problem
        self._dtype = dtype_name(problem.q.dtype)
        self._kind = kind = working_element(self._dtype)
        self._tile = tile = register_tile(machine.form, kind.name, tuning.ATTENTION_KEYS)
        self._band = tile.rows * tuning.ATTENTION_BAND_STRIPS
        self._owners: list[MachineCode] = []

        size, value_size = problem.q.shape[3], problem.v.shape[3]
        rows, keys = tuning.ATTENTION_ROWS + MOST_ROWS, tuning.ATTENTION_KEYS
        sizes = {
            "q": rows * self._stride(size),
            "k": max((size + SLACK) * self._stride(keys), keys * self._stride(size)),
            "v": keys * self._stride(value_size),
            "y": rows * self._stride(value_size),
            "scores": (self._band + MOST_ROWS) * self._stride(keys),
            "state": rows * 2 * tile.lanes,
            "end": 0,
        }
        starts = itertools.accumulate(sizes.values(), initial=0)
        self._offsets = dict(zip(sizes, starts, strict=False))
        self.nbytes = machine.threads * self._offsets["end"] * kind.size

    def build(self) -> Run:
        """Load the kernels, and return the run."""
        problem, tile, form = self._problem, self._tile, self._machine.form
        (batch, key_heads, keys, size), value_size = problem.k.shape, problem.v.shape[3]
        sharing = problem.q.shape[1] // key_heads
        rows = sharing * problem.q.shape[2]
        by_dots = rows <= tile.lanes // 2
        row_blocks = self._row_blocks(batch * key_heads, rows)
        units = batch * key_heads * row_blocks
        cycles = keys * (size + value_size) / tile.lanes / 2
        cycles *= ceil_div(rows, row_blocks) + tuning.ATTENTION_COPY_ROWS
        even_keys = pad_up(ceil_div(keys, ceil_div(keys, tuning.ATTENTION_KEYS)), tile.columns)
        per_tile = self._machine.units_per_tile(units, cycles + tuning.TILE_CYCLES)
        # The scores get every width, so that a new length compiles nothing.
        widths = () if by_dots else range(1, tile.vectors + 1)
        vectors = ceil_div(value_size, tile.lanes)
        value_widths = {min(left, tile.vectors) for left in range(vectors, 0, -tile.vectors)}
        near = abs(problem.v.strides[2]) * self._kind.size <= tuning.SHORT_ROW_BYTES
        plan = Attention(
            q=self._operand("q", problem.q),
            k=self._operand("k", problem.k, may_lie=by_dots, transposed=not by_dots),
            v=self._operand("v", problem.v, may_lie=near or rows <= tile.rows),
            y=self._operand("y", problem.y),
            scoring=self._strips(tile, widths),
            summing=self._strips(tile._replace(rows=1) if rows == 1 else tile, value_widths),
            mask_strides=problem.mask.strides if problem.mask else (0, 0, 0, 0),
            key_heads=key_heads,
            sharing=sharing,
            rows=rows,
            keys=keys,
            size=size,
            value_size=value_size,
            scale_bits=float_word(problem.scale),
            diagonal=keys if problem.diagonal is None else problem.diagonal,
            by_dots=by_dots,
            row_blocks=row_blocks,
            band=self._band,
            block_keys=min(even_keys, tuning.ATTENTION_KEYS),
            block_depth=tuning.BLOCK_DEPTH[form.vector_bytes],
            units=units,
            units_per_tile=per_tile,
            scores=Rows(self._offsets["scores"], self._stride(tuning.ATTENTION_KEYS)),
            state_offset=self._offsets["state"],
            scratch_stride=self._offsets["end"],
        )
        mask = dtype_name(problem.mask.dtype) if problem.mask else None
        code = kernel(form, attention, self._kind.name, mask)
        tiles, places = ceil_div(units, per_tile), (*BUFFERS, WORKSPACE)
        return Program([kernel_step(code, plan, tiles, places, self._owners)]).run

    def _row_blocks(self, matrices: int, rows: int) -> int:
        """More blocks even out the threads, but each copies all the keys."""
        threads, least = self._machine.threads, ceil_div(rows, tuning.ATTENTION_ROWS)

        def cost(blocks: int) -> float:
            waves = ceil_div(matrices * blocks, threads) + tuning.STRAGGLER_SHARE * (threads > 1)
            return waves * (ceil_div(rows, blocks) + tuning.ATTENTION_COPY_ROWS)

        return min(range(least, min(least + threads, rows + 1)), key=cost)

    def _operand(
        self, name: str, spec: TensorSpec, *, may_lie: bool = False, transposed: bool = False
    ) -> Operand:
        heads = Strided.of(spec, NOWHERE).split(1, self._problem.k.shape[1])
        rows = matrix(heads, 1, (3, 2), (4,))
        operand = Operand(rows.view(), 0, heads.strides[0], rows.group_stride, rows.row_stride)
        if may_lie and rows.is_plain(self._kind.name) and spec.shape[3] % self._tile.lanes == 0:
            return operand
        form, dense = self._machine.form, heads.is_dense_along(4)
        if name == "y":
            self._owners.append(kernel(form, scatter, self._dtype, None, dense))
        else:
            self._owners.append(kernel(form, gather, self._dtype, int(dense), 0, transposed))
        return operand._replace(
            mover=self._owners[-1].address,
            row_stride=self._stride(tuning.ATTENTION_KEYS if transposed else spec.shape[3]),
            scratch_offset=self._offsets[name],
        )

    def _strips(self, tile: RegisterTile, widths: Iterable[int]) -> Strips:
        table = [0] * (MOST_VECTORS + 1)
        for vectors in widths:
            variant = self._kind.name, tile.rows, vectors
            self._owners.append(kernel(self._machine.form, microkernel, *variant))
            table[vectors] = self._owners[-1].address
        return Strips(tile.rows, tile.vectors, tuple(table))

    def _stride(self, columns: int) -> int:
        return buffer_stride(columns, self._kind.size)
