"""Which entries a convolution gets, and in which order."""

from __future__ import annotations

from collections.abc import Callable

from hal_core.contract import LAST_RESORT, ConvProblem, Direction, Entry, Run
from hal_cpu import tuning
from hal_cpu.entries import conv_gemm
from hal_cpu.entries.correlation import Correlation, as_stated, data_gradient
from hal_cpu.entries.elementwise import zero_step
from hal_cpu.entries.gemm import most_splits, scratch_bytes
from hal_cpu.entries.machine import Machine
from hal_cpu.kernels.numbers import working_element
from hal_cpu.programs import Program, Step


def entries(machine: Machine, problem: ConvProblem) -> list[Entry]:
    """Offer every entry that can take the problem. `gemm` and `small_gemm` take them all."""
    work = as_stated(problem)
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return _weight_gradient_entries(machine, work)
    parts, covered = [work], True
    if problem.direction is Direction.BACKWARD_DATA:
        parts, covered = data_gradient(work)

    def builder(steps_of: Callable[[Correlation], list[Step]]) -> Callable[[], Run]:
        def build() -> Run:
            blank = [] if covered else [zero_step(machine, work.x)]
            return Program(blank + [step for part in parts for step in steps_of(part)]).run

        return build

    found = [
        Entry(
            name="gemm",
            build=builder(lambda part: conv_gemm.correlate(machine, part, on_stack=False)),
            rank=_gemm_rank(work),
            workspace_bytes=scratch_bytes(machine),
        ),
        Entry(
            name="small_gemm",
            build=builder(lambda part: conv_gemm.correlate(machine, part, on_stack=True)),
            rank=LAST_RESORT,
        ),
    ]
    if problem.direction is Direction.FORWARD and work.y.strides[2] == 1:
        packed = conv_gemm.PackedWeights(machine, work)
        pays = problem.constant_weights or work.pixels >= tuning.PACKING_PIXELS
        found.append(
            Entry(
                name="packed_gemm",
                build=packed.build,
                rank=_gemm_rank(work) + (5 if pays else -5),
                workspace_bytes=scratch_bytes(machine),
                packing=packed.packing,
            )
        )
    return found


def _gemm_rank(work: Correlation) -> int:
    return 40


def _weight_gradient_entries(machine: Machine, work: Correlation) -> list[Entry]:
    splits = most_splits(machine, work.w.size)
    parts_bytes = splits * work.w.size * working_element(work.w.dtype).size if splits > 1 else 0

    def build(*, on_stack: bool, splits: int) -> Run:
        steps = conv_gemm.weight_gradient(machine, work, on_stack=on_stack, splits=splits)
        return Program(steps).run

    return [
        Entry(
            name="gemm",
            build=lambda: build(on_stack=False, splits=splits),
            rank=_gemm_rank(work),
            workspace_bytes=scratch_bytes(machine) + parts_bytes,
        ),
        Entry(name="small_gemm", build=lambda: build(on_stack=True, splits=1), rank=LAST_RESORT),
    ]
