"""Which entries a convolution gets, and in which order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hal_core.contract import LAST_RESORT, ConvProblem, Direction, Entry, Run
from hal_cpu import tuning
from hal_cpu.entries import conv_gemm, depthwise, winograd
from hal_cpu.entries.correlation import (
    Correlation,
    as_stated,
    cheapest_data_gradient,
    data_gradient,
)
from hal_cpu.entries.direct import DirectPlan
from hal_cpu.entries.elementwise import zero_step
from hal_cpu.entries.gemm import most_splits, scratch_bytes
from hal_cpu.entries.machine import Machine
from hal_cpu.entries.winograd_gradient import WinogradGradientPlan
from hal_cpu.kernels.numbers import lanes_of, working_element
from hal_cpu.programs import BUFFERS, Program, Step

_SPECIAL, _DIRECT, _PACKED, _GENERAL, _UNPROFITABLE = 60, 55, 50, 40, 30
_AFTER_A_NEW_LAYOUT = -1


def entries(machine: Machine, problem: ConvProblem) -> list[Entry]:
    """Offer every entry that can take the problem. `gemm` and `small_gemm` take them all."""
    work = as_stated(problem)
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return _weight_gradient_entries(machine, work)
    backward = problem.direction is Direction.BACKWARD_DATA
    return correlation_entries(machine, work, problem.constant_weights, backward=backward)


def correlation_entries(
    machine: Machine, work: Correlation, constant_weights: bool, *, backward: bool = False
) -> list[Entry]:
    """Offer the entries that compute `y`, or with `backward` the gradient of `x`."""

    def build(work: Correlation, correlate: Callable[[Machine, Correlation], list[Step]]) -> Run:
        # The depthwise kernel needs its packed weights to stay the weights.
        gradient = data_gradient if correlate is depthwise.correlate else cheapest_data_gradient
        parts, covered = gradient(work) if backward else ([work], True)
        steps = [] if covered else [zero_step(machine, work.x)]
        return Program(steps + [step for part in parts for step in correlate(machine, part)]).run

    found = [
        Entry(
            name="gemm",
            build=partial(build, work, partial(conv_gemm.correlate, on_stack=False)),
            rank=_gemm_rank(machine, work),
            workspace_bytes=scratch_bytes(machine),
        ),
        Entry(
            name="small_gemm",
            build=partial(build, work, partial(conv_gemm.correlate, on_stack=True)),
            rank=LAST_RESORT,
        ),
    ]

    def by_channel(name: str) -> Entry:
        packed = work._replace(w=depthwise.taps_by_channel(work.w, BUFFERS[1]))
        run, packing = (
            partial(build, packed, depthwise.correlate),
            depthwise.packing(machine, work.w),
        )
        return Entry(name=name, build=run, rank=_SPECIAL, packing=packing)

    if not backward and depthwise.has_narrow_groups(machine, work):
        found.append(by_channel("narrow_groups"))
    if depthwise.is_depthwise(work):
        if depthwise.has_dense_channels(work):
            found.append(by_channel("depthwise"))
    elif not backward and work.y.strides[2] == 1 and work.y.shape[2] > 1:
        found += _packed_entries(machine, work, constant_weights)
    if winograd.applies(machine, work):
        parts = data_gradient(work)[0] if backward else [work]
        found.append(_winograd_entry(machine, parts[0], constant_weights))
    return found


def _gemm_rank(machine: Machine, work: Correlation) -> int:
    many = work.groups >= lanes_of(machine.form, work.x.dtype)
    return _AFTER_A_NEW_LAYOUT if depthwise.is_depthwise(work) and many else _GENERAL


def _packed_entries(machine: Machine, work: Correlation, constant_weights: bool) -> list[Entry]:
    plan = conv_gemm.PackedWeights(machine, work)
    # Not judged by the batch, with which the workspace would then grow.
    pays = constant_weights or work.pixels >= tuning.PACKING_PIXELS
    found = [
        Entry(
            name="packed_gemm",
            build=plan.build,
            rank=_PACKED if pays else _UNPROFITABLE,
            workspace_bytes=scratch_bytes(machine),
            packing=plan.packing,
        )
    ]
    direct = DirectPlan(machine, work)
    if direct.applies():
        rank = _DIRECT if pays and direct.pays() else _UNPROFITABLE
        found.append(Entry(name="direct", build=direct.build, rank=rank, packing=plan.packing))
    return found


def _winograd_entry(machine: Machine, work: Correlation, constant_weights: bool) -> Entry:
    plan = winograd.WinogradPlan(machine, work)
    return Entry(
        name="winograd",
        build=plan.build,
        rank=_SPECIAL if plan.pays(constant_weights=constant_weights) else _UNPROFITABLE,
        workspace_bytes=plan.workspace_bytes,
        packing=plan.packing,
        transform=True,
    )


def _weight_gradient_entries(machine: Machine, work: Correlation) -> list[Entry]:
    splits = most_splits(machine, work.w.size)
    parts_bytes = splits * work.w.size * working_element(work.w.dtype).size if splits > 1 else 0

    def build(steps: Callable[..., list[Step]], **choices: int) -> Run:
        return Program(steps(machine, work, **choices)).run

    found = [
        Entry(
            name="gemm",
            build=partial(build, conv_gemm.weight_gradient, on_stack=False, splits=splits),
            rank=_gemm_rank(machine, work),
            workspace_bytes=scratch_bytes(machine) + parts_bytes,
        ),
        Entry(
            name="small_gemm",
            build=partial(build, conv_gemm.weight_gradient, on_stack=True),
            rank=LAST_RESORT,
        ),
    ]
    if depthwise.is_depthwise(work) and depthwise.has_dense_channels(work):
        found.append(
            Entry(
                name="depthwise",
                build=partial(build, depthwise.weight_gradient),
                rank=_SPECIAL,
                workspace_bytes=depthwise.gradient_workspace_bytes(machine, work),
            )
        )
    if winograd.applies(machine, work) and all(map(winograd.is_usable, (work.x, work.y))):
        plan = WinogradGradientPlan(machine, work)
        found.append(
            Entry(
                name="winograd",
                build=plan.build,
                rank=_SPECIAL if plan.pays() else _UNPROFITABLE,
                workspace_bytes=plan.workspace_bytes,
                transform=True,
            )
        )
    return found
