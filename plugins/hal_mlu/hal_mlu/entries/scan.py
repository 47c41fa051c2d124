"""Running sums. CNNL is not known to have them, so each round adds rows shifted twice as far."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, ScanProblem
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.map import MapProgram, telling_values
from hal_mlu.entries.method import Method, dense
from hal_mlu.entries.reduce import result_of
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: ScanProblem) -> list[Entry]:
    """Offer the additions, after the calls for the expression."""
    return _METHOD.offer(context, problem)


def _prepare(session: Session, problem: ScanProblem) -> Call:
    program, shape = MapProgram(session, problem), problem.y0.shape
    sums = program.dense(program.evaluate(problem.expression)[0], shape)
    last, length, dtype = len(shape) - 1, shape[-1], sums.spec.dtype
    for shift in (1 << power for power in range((length - 1).bit_length())):
        shifted, rest = program.temporary(dtype, shape), length - shift
        program.copy(program.constant(np.zeros(1, dtype)), shifted.along(last, 0, shift))
        program.copy(sums.along(last, 0, rest), shifted.along(last, shift, rest))
        sums = program.map(lambda a, b: a + b, sums, shifted)
    program.store([sums], program.operands[-1:])
    return program.finish()


def _samples(problem: ScanProblem) -> Iterator[Sample]:
    dtype, reading = result_of(problem.expression)
    spec = dense(dtype, (3, 6))
    tiny = ScanProblem(expression=reading, inputs=(spec,), results=(spec,))
    inputs = [] if dtype.kind == "f" else [telling_values(dtype).reshape(spec.shape)]
    yield Sample(f"the running sum of {dtype.name}", tiny, inputs=inputs)


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples, declines=True)
