"""Layer norm and RMS norm, in float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import Entry, NormProblem, Place
from hal_mlu.bindings.cnnl import is_release_2
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import FLOAT32, Method, dense
from hal_mlu.entries.program import Program
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

FAR_FROM_ZERO = tuple(range(30000, 30016, 2))
"""A variance that is taken as a difference of means loses these."""


def entries(context: MluContext, problem: NormProblem) -> list[Entry]:
    """Offer CNNL's, whose RMS norm has no bias."""
    if problem.x.dtype == np.float64 or (problem.bias and not problem.centred):
        return []
    return _METHOD.offer(context, problem)


def filled_in(program: Program, given: Place | None, otherwise: int, length: int) -> Place:
    """Return a weight or a bias in float32. CNNL is not known to take one without the other."""
    absent = given or program.constant(np.full(1, otherwise, FLOAT32))
    return program.dense(absent, (length,), FLOAT32)


def _prepare(session: Session, problem: NormProblem) -> Call:
    program, (rows, length) = Program(session, problem), problem.x.shape
    x, weight, bias, result = program.operands
    x, weight = program.dense(x, dtype=FLOAT32), filled_in(program, weight, 1, length)
    y, scales = program.temporary(FLOAT32, x.spec.shape), program.temporary(FLOAT32, (rows,))
    source, gain, target = (program.described(one) for one in (x, weight, y))
    query = (
        "cnnlGetLayerNormOpWorkspaceSize" if problem.centred else "cnnlGetRmsNormOpWorkspaceSize"
    )
    outputs: list[Any] = [*program.workspace(query, 1, source[0]), *target, program.tensor(scales)]
    if problem.centred:
        bias, means = filled_in(program, bias, 0, length), program.temporary(FLOAT32, (rows,))
        head: Any = (
            ("cnnlLayerNormForward_v2", None) if is_release_2() else ("cnnlLayerNormForward",)
        )
        program.call(*head, *source, 1, *gain, bias, problem.eps, *outputs, means, scales)
    elif is_release_2():
        settings = 1, problem.eps, session.lasting("NormDesc")
        program.call("cnnlRmsNormForward_v2", *settings, *source, *gain, None, *outputs, scales)
    else:
        program.call("cnnlRmsNormForward", 1, *source, *gain, None, problem.eps, *outputs, scales)
    program.store([y], [result])
    return program.finish()


def _samples(problem: NormProblem) -> Iterator[Sample]:
    x, row = dense(FLOAT32, (3, 8)), dense(FLOAT32, (8,))
    bias = row if problem.centred else None
    tiny = NormProblem(x=x, weight=row, bias=bias, y=x, eps=0.25, centred=problem.centred)
    yield Sample(problem.label, tiny, FAR_FROM_ZERO)


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples, declines=True)
