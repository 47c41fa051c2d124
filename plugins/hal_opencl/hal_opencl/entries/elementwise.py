"""Copies, conversions and arithmetic, for any strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hal_core.contract import Buffer, ElementwiseKind, ElementwiseProblem, Entry, Run, ceil_div
from hal_opencl import kernels
from hal_opencl.context import OpenCLContext
from hal_opencl.devices import GROUP_SIZE

_MOST_AXES = 8
_GROUP_ELEMENTS = 4 * GROUP_SIZE
_KINDS = {"COPY": 0, "ADD": 1, "MULTIPLY": 2, "ACTIVATE": 3}
"""Those that the kernels know. Any other fails its build."""


class _Axis(NamedTuple):
    size: int
    a: int
    b: int
    y: int


def entries(context: OpenCLContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer the one general entry, if the device has the types."""
    if any(spec.dtype.name not in kernels.TYPES for spec in (problem.a, problem.y)):
        return []
    if not _keeps_bits(problem) and not context.computes(problem):
        return []
    return [Entry(name="strided", build=lambda: _build(context, problem))]


def _keeps_bits(problem: ElementwiseProblem) -> bool:
    return problem.kind is ElementwiseKind.COPY and problem.a.dtype == problem.y.dtype


def _build(context: OpenCLContext, problem: ElementwiseProblem) -> Run:
    a, b, y = problem.a, problem.b, problem.y
    b_strides = b.strides if b else (0,) * y.ndim
    axes = [_Axis(*axis) for axis in zip(y.shape, a.strides, b_strides, y.strides, strict=True)]
    # Axes that the kernel has no room for are walked here, a launch a step: take the shortest.
    shortest = sorted(range(y.ndim), key=y.shape.__getitem__)[: max(y.ndim - _MOST_AXES, 0)]
    spare = [axes.pop(index) for index in sorted(shortest, reverse=True)]
    run = _bind(context, problem, axes)
    if not spare:
        return run

    def run_in_parts(stream: object, buffers: Sequence[Buffer | None], workspace: object) -> None:
        for position in itertools.product(*(range(axis.size) for axis in spare)):
            _, *starts = np.dot(position, spare).tolist()
            part = [
                buffer.at(start * spec.dtype.itemsize) if buffer and spec else None
                for buffer, spec, start in zip(buffers, problem.operands, starts, strict=True)
            ]
            run(stream, part, workspace)

    return run_in_parts


def _bind(context: OpenCLContext, problem: ElementwiseProblem, axes: list[_Axis]) -> Run:
    types = [kernels.type_code(problem.a), kernels.type_code(problem.y)]
    if _keeps_bits(problem):
        types = [kernels.TYPES.index(f"int{8 * problem.y.dtype.itemsize}")] * 2
    count = math.prod(axis.size for axis in axes)
    outermost, *inner = axes
    unused = [_Axis(1, 0, 0, 0)] * (_MOST_AXES - len(axes))
    walk = kernels.pack(
        [
            *(count, *types, _KINDS[problem.kind.name]),
            *(kernels.activation_code(problem.activation), len(inner)),
            *itertools.chain(outermost, *reversed(inner), *unused),
        ]
    )
    groups = ceil_div(count, _GROUP_ELEMENTS)
    constants = {"MOST_AXES": _MOST_AXES, "GROUP_ELEMENTS": _GROUP_ELEMENTS, **_KINDS}
    if problem.kind is ElementwiseKind.COPY:
        return kernels.load(context, "copy", context.has_float64, **constants).bind(groups, walk)
    double = problem.y.dtype.name == "float64"
    with np.errstate(over="ignore"):
        scalar = np.array(problem.scalar, np.float64 if double else np.float32).tobytes()
    return kernels.load(context, "elementwise", double, **constants).bind(groups, walk, scalar)
