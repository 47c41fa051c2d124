"""Plans the products of 8-bit integers, all as convolutions whose channels are dense."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

from hal_core import contract
from hal_core.contract import Buffer, Entry, NumberSpec, Packing, Run, ceil_div, pad_up
from hal_cpu import tuning
from hal_cpu.entries.correlation import SPATIAL, Correlation, as_packer_input
from hal_cpu.entries.machine import Machine, Strided, dtype_name
from hal_cpu.entries.matrices import buffer_stride, matrix
from hal_cpu.entries.walks import LINE_BYTES, note_steps
from hal_cpu.jit.cache import kernel
from hal_cpu.jit.linker import MachineCode
from hal_cpu.kernels import integer_product as task, integer_sums as sums
from hal_cpu.kernels.integer_product import Given, Matrix, Parameter
from hal_cpu.kernels.integer_windows import Windows, gather
from hal_cpu.programs import BUFFERS, WORKSPACE, Place, Program, Step, kernel_step

Problem: TypeAlias = (
    contract.QuantizedConvProblem
    | contract.QuantizedLinearProblem
    | contract.QuantizedMatmulProblem
)

_PARAMETERS = task.Product._fields[-8:]
_TOP_BIT = 0x80
_SHORT_LINE = 32


def matrix_entries(machine: Machine, problem: Problem, w_axes: tuple[int, ...]) -> list[Entry]:
    """Offer the entry for matrices, each pair of which is a group. `w_axes` puts its depth last."""

    def image(rows: contract.TensorSpec) -> Strided:
        matrices = Strided.of(rows, BUFFERS[0]).padded_to(3, at=0)
        return matrices.permuted(0, 2, 1).padded_to(5, at=2).padded_to(6, at=0)

    w = Strided.of(problem.w, BUFFERS[1]).permuted(*w_axes).padded_to(3, at=0).padded_to(6, at=3)
    residual, ones = image(problem.residual) if problem.residual else None, (1, 1, 1)
    work = Correlation(image(problem.x), w, image(problem.y), ones, (0, 0, 0), ones, None, residual)
    return product_entries(machine, problem, work, group_channels=0)


def product_entries(
    machine: Machine, problem: Problem, work: Correlation, group_channels: int
) -> list[Entry]:
    """Offer the one entry, if the channels are dense and the results' pixels evenly spaced."""
    depthwise = group_channels == 1 and work.w.shape[2] == 1 and work.groups > 1
    if depthwise:  # One group, whose columns each meet their own channel.
        x, y, residual = (
            image and image.permuted(0, 2, 1, *SPATIAL) for image in (work.x, work.y, work.residual)
        )
        assert x and y
        work = work._replace(x=x, y=y, residual=residual, w=work.w.permuted(1, 0, 2, *SPATIAL))
    results = [image for image in (work.y, work.residual) if image]
    if not all(image.is_dense_along(2) for image in (work.x, *results)):
        return []
    if any(_rows_of(image) is None for image in results):
        return []
    plan = _Plan(machine, problem, work, group_channels, depthwise)
    name = "integer_depthwise" if depthwise else "integer_gemm"
    key = f"{name} {work.w.shape} {work.w.strides}"
    packing = Packing(nbytes=plan.packed_bytes, build=plan.build_packer, key=key)
    nbytes = plan.workspace_bytes
    return [Entry(name=name, build=plan.build, rank=50, workspace_bytes=nbytes, packing=packing)]


def _rows_of(image: Strided) -> Matrix | None:
    """Return the strides of an image as a matrix for each group, if it is one."""
    axes = matrix(image, None, (0, *SPATIAL), ()).rows
    return Matrix(image.strides[1], axes[0].stride if axes else 0) if len(axes) < 2 else None


class _Plan:
    def __init__(
        self,
        machine: Machine,
        problem: Problem,
        work: Correlation,
        group_channels: int,
        depthwise: bool,
    ) -> None:
        self._machine, self._problem, self._work = machine, problem, work
        self._group_channels, self._depthwise = group_channels, depthwise
        self._dot = dot = sums.CHANNELWISE if depthwise else machine.form.dot
        self._lanes = machine.form.vector_bytes // 4
        self._height, self._vectors = machine.form.register_tiles[0]
        columns, self._terms = work.w.shape[1], math.prod(work.w.shape[2:])
        self._rows = work.y.shape[0] * work.pixels
        width = min(self._vectors * self._lanes, pad_up(columns, self._lanes))
        steps = ceil_div(self._terms, dot.depth)
        nbytes = pad_up(width * (4 + steps * dot.depth), LINE_BYTES)
        self._panels = sums.Panels(columns, ceil_div(columns, width), steps, nbytes)
        self.packed_bytes = work.groups * self._panels.count * nbytes

        self._x_flip = _TOP_BIT * ((work.x.dtype == "int8") != dot.signed)
        self._w_flip = _TOP_BIT * (work.w.dtype == "uint8")
        self._in_place = self._rows_in_place()
        row_bytes = self._terms * columns if depthwise else steps * 4
        self._row_bytes = buffer_stride(row_bytes + LINE_BYTES, 1)
        most = min(tuning.INTEGER_BLOCK_BYTES // row_bytes, tuning.INTEGER_BLOCK_ROWS)
        self._block_strips = max(min(most, task.MOST_BLOCK_ROWS) // self._height, 1)
        block_rows = min(self._block_strips * self._height, self._rows)
        self._scratch_stride = 0 if self._in_place else block_rows * self._row_bytes
        self.workspace_bytes = 2 * LINE_BYTES + machine.threads * self._scratch_stride

    def _rows_in_place(self) -> Matrix | None:
        """Return x's strides, if the dot product can read its pixels where they lie."""
        work = self._work
        pointwise = math.prod(work.w.shape[3:]) == 1 and work.x.shape[3:] == work.y.shape[3:]
        pointwise &= not any(work.before) and max(work.stride) == 1
        in_words = self._dot.depth == 4 and not self._x_flip and not self._terms % 4
        return _rows_of(work.x) if pointwise and in_words else None

    def build_packer(self) -> Run:
        w, depth = as_packer_input(self._work.w), self._dot.depth
        unit = depth if w.is_dense_along(2) and not w.shape[2] % depth else 1
        sizes, strides = ((*of[3:], of[2]) for of in (w.shape, w.strides))
        plan = sums.Weights(self._panels, w.strides[0], w.strides[1], sizes, strides, self._w_flip)
        code = kernel(self._machine.form, sums.pack, depth, unit)
        tiles = self._work.groups * self._panels.count
        return Program([kernel_step(code, plan, tiles, (w.place, BUFFERS[1]))]).run

    def build(self) -> Run:
        form, problem, work, panels = self._machine.form, self._problem, self._work, self._panels
        variant = task.Variant(
            result="uint8" if work.y.dtype == "int8" else work.y.dtype,
            residual=work.residual.dtype if work.residual else None,
            activation=problem.activation.value if problem.activation else None,
            row_sums=bool(problem.w_zero or self._w_flip) and not self._depthwise,
            depthwise=self._depthwise,
        )
        last = ceil_div(panels.columns, self._lanes) - (panels.count - 1) * self._vectors
        summing = sums.channelwise_sums if self._depthwise else sums.strip_sums
        whole = self._vectors if panels.count > 1 else last
        kernels = [kernel(form, summing, vectors) for vectors in (whole, last)]
        if not self._in_place:
            kernels.append(self._gather())
        present = [name for name in _PARAMETERS if getattr(problem, name)]
        bias = problem.bias and dtype_name(problem.bias.dtype)
        row_parts, panel_parts = self._parts()
        plan = task.Product(
            windows=self._windows(),
            gather=0 if self._in_place else kernels[2].address,
            sums=(kernels[0].address, kernels[1].address),
            panels=panels,
            terms=self._terms,
            rows=self._rows,
            row_parts=row_parts,
            panel_parts=panel_parts,
            x=self._in_place or Matrix(work.x.strides[1]),
            x_bytes=work.x.extent[1],
            y=_rows_of(work.y) or Matrix(),
            residual=(work.residual and _rows_of(work.residual)) or Matrix(),
            group_channels=self._group_channels,
            integer_bias=Given.EACH * (bias == "int32"),
            float_bias=Given.EACH * (bias == "float32"),
            scratch=2 * LINE_BYTES,
            scratch_stride=self._scratch_stride,
            **{name: self._parameter(name, present) for name in _PARAMETERS},
        )
        places = {name: Place(BUFFERS[0].source + n) for n, name in enumerate(problem.roles)}
        operands = [*(places[name] for name in ("x", "w", "bias", "residual", "y")), WORKSPACE]
        tiles = work.groups * row_parts * panel_parts
        step = kernel_step(kernel(form, task.product, variant), plan, tiles, operands, kernels)
        notes = note_steps(self._machine, [places[name] for name in present])
        return _Program([*notes, step], problem.operands).run

    def _gather(self) -> MachineCode:
        form, size = self._machine.form, 2 if self._dot.depth == 2 else 1
        lanes = form.vector_bytes // size
        # In a stem, lines are a few pixels of three channels. Wide stores would cross cache lines.
        is_short = self._work.x.shape[2] * self._work.w.shape[5] <= min(lanes, _SHORT_LINE)
        lanes = min(lanes, _SHORT_LINE) if is_short else lanes
        return kernel(form, gather, f"int{8 * size}", lanes, is_short)

    def _windows(self) -> Windows:
        work, across = self._work, self._work.slides[2]
        channels = work.x.shape[2]
        dense = across.taps == 1 or (across.dilation == 1 and work.x.strides[5] == channels)
        strides = work.image_strides[0]
        return Windows(work.slides, strides, channels, dense, self._x_flip, self._row_bytes)

    def _parameter(self, name: str, present: list[str]) -> Parameter:
        y_flip = _TOP_BIT * (self._work.y.dtype == "int8")
        flip = {"x_zero": self._x_flip, "w_zero": self._w_flip, "y_zero": y_flip}.get(name, 0)
        spec = getattr(self._problem, name)
        if spec is None:
            return Parameter(Given.ABSENT, 0, flip)
        tensor = Given.EACH if spec.shape else Given.ONE
        given = Given.NUMBER if isinstance(spec, NumberSpec) else tensor
        return Parameter(given, present.index(name), flip)

    def _parts(self) -> tuple[int, int]:
        """Return into how many parts the rows and the panels are cut."""
        panels, groups = self._panels, self._work.groups
        strips = ceil_div(self._rows, self._height)
        row_parts = ceil_div(strips, self._block_strips)
        vectors = groups * ceil_div(panels.columns, self._lanes)
        cycles = vectors * (self._rows + tuning.INTEGER_WEIGHT_ROWS) * (panels.steps / 2 + 3)
        threads = int(min(self._machine.threads, max(cycles // tuning.SMALLEST_TILE_CYCLES, 1)))
        threads = ceil_div(threads, groups)
        panel_parts = 1
        if self._rows < tuning.OWN_PIXELS * threads and not self._depthwise:
            # Each part of the panels gathers the rows again, so there are no more than needed.
            panel_parts = min(threads, panels.count)
        return min(pad_up(row_parts, ceil_div(threads, panel_parts)), strips), panel_parts


class _Program(Program):
    """It passes a number's bytes in place of its address."""

    def __init__(self, steps: Sequence[Step], specs: Sequence[Any]) -> None:
        super().__init__(steps)
        letters = {"f": "f4x", "i": "b7x", "u": "B7x"}
        self._numbers = [isinstance(spec, NumberSpec) for spec in specs]
        words = (letters[s.dtype.kind] if isinstance(s, NumberSpec) else "Q" for s in specs)
        self._pack = struct.Struct(f"=2Q{''.join(words)}").pack

    def run(self, stream: Any, buffers: Sequence[Any], workspace: Buffer | None) -> None:
        words = [
            0 if buffer is None else buffer.handle if is_number else buffer.address
            for buffer, is_number in zip(buffers, self._numbers, strict=True)
        ]
        stream.submit(self, self._pack(0, workspace.address if workspace else 0, *words))
