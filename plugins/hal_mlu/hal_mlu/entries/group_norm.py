"""Group norm, in float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, GroupNormProblem
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import FLOAT32, Method, dense
from hal_mlu.entries.norm import FAR_FROM_ZERO, filled_in
from hal_mlu.entries.program import Program
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: GroupNormProblem) -> list[Entry]:
    """Offer CNNL's, in x's layout."""
    return [] if problem.x.dtype == np.float64 else _METHOD.offer(context, problem)


def _order(problem: GroupNormProblem) -> tuple[int, ...]:
    return (0, 1, 2) if problem.x.is_contiguous else (0, 2, 1)


def _prepare(session: Session, problem: GroupNormProblem) -> Call:
    program, (batch, channels, places) = Program(session, problem), problem.x.shape
    x, weight, bias, result = program.operands
    x, result = (one._replace(spec=one.spec.permuted(_order(problem))) for one in (x, result))
    x, y = program.dense(x, dtype=FLOAT32), program.temporary(FLOAT32, x.spec.shape)
    if problem.x.is_contiguous:
        image = session.tensor(FLOAT32, (batch, channels, places, 1), "NCHW")
    else:
        image = session.image(FLOAT32, (batch, channels, places, 1))
    weight, bias = filled_in(program, weight, 1, channels), filled_in(program, bias, 0, channels)
    room = program.workspace("cnnlGetGroupNormForwardWorkspaceSize", problem.groups, image)
    operands = image, x, *program.described(weight), bias, *room, image, y
    no_statistics = None, None, None
    program.call("cnnlGroupNormForward_v3", problem.eps, problem.groups, *operands, *no_statistics)
    program.store([y], [result])
    return program.finish()


def _samples(problem: GroupNormProblem) -> Iterator[Sample]:
    x, row = dense(FLOAT32, (2, 6, 4), _order(problem)), dense(FLOAT32, (6,))
    tiny = GroupNormProblem(x=x, weight=row, bias=row, y=x, groups=3, eps=0.25)
    layout = "first" if problem.x.is_contiguous else "last"
    yield Sample(f"group norm with the channels {layout}", tiny, FAR_FROM_ZERO)


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples, declines=True)
