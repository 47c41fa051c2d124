"""Copies between any strides and types.

CNNL copies between strides that are not negative, but flips and converts dense tensors only. So
the general case gathers, flips, converts and scatters, through temporaries in the workspace.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import ElementwiseKind, ElementwiseProblem, Entry, TensorSpec, pad_up
from hal_mlu.bindings import enums
from hal_mlu.entries import movement
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import FLOAT32, Method, dense
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_INT32 = np.dtype(np.int32)


def entries(context: MluContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer a transposition where that is all there is to do, and the general copy."""
    a, y = problem.a, problem.y
    if a.dtype == y.dtype and y.is_contiguous:
        if a.is_contiguous:
            return []  # The core does that with the stream's own copy.
        if a.is_dense(_memory_order(a)):
            return _TRANSPOSE.offer(context, problem) + COPY.offer(context, problem)
    return COPY.offer(context, problem)


def _memory_order(spec: TensorSpec) -> list[int]:
    return sorted(range(spec.ndim), key=lambda axis: -spec.strides[axis])


def _prepare_transposition(session: Session, problem: ElementwiseProblem) -> Call:
    order = _memory_order(problem.a)
    stored = [problem.a.shape[axis] for axis in order]
    inverse = [order.index(axis) for axis in range(len(order))]
    return movement.transposition(session, problem.a.dtype, stored, inverse)


def _forwards(spec: TensorSpec) -> TensorSpec:
    """Return the same memory, seen from its lowest address."""
    return replace(spec, strides=tuple(abs(stride) for stride in spec.strides))


def _flipped_axes(problem: ElementwiseProblem) -> list[int]:
    pairs = zip(problem.a.strides, problem.y.strides, strict=True)
    return [axis for axis, (read, written) in enumerate(pairs) if read * written < 0]


def _types_on_the_way(source: np.dtype[Any], target: np.dtype[Any]) -> list[np.dtype[Any]]:
    """Types that no cast joins go through int32 or float32, unless that would change values."""
    if source == target:
        return [source]
    middle = _INT32 if {source.kind, target.kind} <= {"i", "u"} else FLOAT32
    # Either holds any value of a narrow type. But float32 rounds a float64, and 2.99999999 must
    # become the integer 2.
    rounds_first = source == np.float64 and target.kind in "iub"
    harmless = min(source.itemsize, target.itemsize) <= 2 and not rounds_first
    joined = middle in (source, target) or enums.is_defined(movement.cast_name(source, target))
    return [source, middle, target] if harmless and not joined else [source, target]


def _steps(session: Session, problem: ElementwiseProblem) -> list[tuple[Call, int]]:
    """Return each step with the size of its result."""
    a, y, axes = _forwards(problem.a), _forwards(problem.y), _flipped_axes(problem)
    steps = [(movement.flip(session, a.dtype, a.shape, axes), a.nbytes)] if axes else []
    for source, target in itertools.pairwise(_types_on_the_way(a.dtype, y.dtype)):
        steps.append((movement.cast(session, source, target, a.size), a.size * target.itemsize))
    if not steps:
        return [(movement.strided_copy(session, a, y), y.nbytes)]
    if not a.is_contiguous:
        steps.insert(0, (movement.strided_copy(session, a, dense(a.dtype, a.shape)), a.nbytes))
    if not y.is_contiguous:
        steps.append((movement.strided_copy(session, dense(y.dtype, y.shape), y), y.nbytes))
    return steps


def _prepare_copy(session: Session, problem: ElementwiseProblem) -> Call:
    steps = _steps(session, problem)
    sizes = (pad_up(nbytes, session.context.alignment) for _, nbytes in steps[:-1])
    *offsets, room = itertools.accumulate(sizes, initial=0)
    first, last = problem.a.extent[0], problem.y.extent[0]
    alike = problem.a.strides == problem.y.strides and problem.a.dtype == problem.y.dtype

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        if alike and buffers[0].address == buffers[2].address:
            return
        places = [buffers[0].at(first), *(workspace.at(at) for at in offsets), buffers[2].at(last)]
        for (step, _), ends in zip(steps, itertools.pairwise(places), strict=True):
            step.run(stream, ends, workspace.at(room) if step.workspace_bytes else None)

    return Call(run=run, workspace_bytes=room + max(step.workspace_bytes for step, _ in steps))


def _sample(what: str, a: TensorSpec, y: TensorSpec, *values: float) -> Sample:
    tiny = ElementwiseProblem(kind=ElementwiseKind.COPY, a=a, y=y)
    unsigned = {a.dtype.kind, y.dtype.kind} & {"u", "b"}
    return Sample(what, tiny, values, (0 if unsigned else -120, 120))


def _transposition_samples(problem: ElementwiseProblem) -> Iterator[Sample]:
    bits = movement.bits_of(problem.a.dtype)
    # This order is not its own inverse.
    a, y = dense(bits, (3, 4, 5), (1, 2, 0)), dense(bits, (3, 4, 5))
    yield _sample(f"a transposition of {bits.name}", a, y)


def _copy_samples(problem: ElementwiseProblem) -> Iterator[Sample]:
    """One for each kind of step that the problem needs."""
    a, y = _forwards(problem.a), _forwards(problem.y)
    for spec in (a, y):
        if not spec.is_contiguous:
            plain = dense(movement.bits_of(spec.dtype), (3, 4, 5))
            gapped = replace(plain, strides=(2, 0 if 0 in spec.strides else 47, 9))
            ends = (gapped, plain) if spec is a else (plain, gapped)
            yield _sample(f"a strided copy of {plain.dtype.name}", *ends)
    if _flipped_axes(problem):
        plain = dense(movement.bits_of(a.dtype), (3, 4, 5))
        yield _sample(f"a flip of {plain.dtype.name}", replace(plain, strides=(20, -5, -1)), plain)
    for source, target in itertools.pairwise(_types_on_the_way(a.dtype, y.dtype)):
        what = f"a conversion from {source.name} to {target.name}"
        yield _sample(what, dense(source, (32,)), dense(target, (32,)), *_extremes(source, target))


def _extremes(source: np.dtype[Any], target: np.dtype[Any]) -> list[float]:
    """Return values that both types hold, but a conversion by way of a narrower one would not."""
    integers = [np.iinfo(dtype).max for dtype in (source, target) if dtype.kind in "iu"]
    if "b" in (source.kind, target.kind):
        return [0, 0.25 if target.kind == "b" else 1]
    if not integers:
        return [math.inf, -math.inf, math.nan]
    if "float16" in (source.name, target.name):
        integers.append(2**15)
    most = min(*integers, 2**50)
    return [most // 2, most // 2 - 1]


_TRANSPOSE = Method(
    name="cnnl_transpose", prepare=_prepare_transposition, samples=_transposition_samples
)
COPY = Method(name="cnnl_copy", prepare=_prepare_copy, samples=_copy_samples, rank=40)
