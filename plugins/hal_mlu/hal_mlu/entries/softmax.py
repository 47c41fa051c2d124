"""Softmax, its logarithm and their gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hal_core.contract import Entry, SoftmaxProblem
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import Method, computes_in, dense
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: SoftmaxProblem) -> list[Entry]:
    """Offer CNNL's. Its backward pass is not known to take bfloat16."""
    dtype = problem.x.dtype
    if not computes_in(context, dtype) or (problem.dy and dtype.name == "bfloat16"):
        return []
    return _METHOD.offer(context, problem)


def _prepare(session: Session, problem: SoftmaxProblem) -> Call:
    outer, length, inner = problem.x.shape
    shape, mode = ((1, outer, length), "LOW") if inner == 1 else (problem.x.shape, "MEDIUM")
    tensor = session.tensor(problem.x.dtype, shape)
    settings = [
        enums.value("SOFTMAX_LOG" if problem.log else "SOFTMAX_ACCURATE"),
        enums.value(f"SOFTMAX_MODE_{mode}_DIMENSION"),
    ]
    if problem.dy:
        function = "cnnlSoftmaxBackward"
    else:
        function = cnnl.first_of("cnnlSoftmaxForward_v2", "cnnlSoftmaxForward")
        if function.endswith("_v2"):
            settings.append(enums.value("COMPUTATION_HIGH_PRECISION"))

    def run(stream: Any, buffers: Sequence[Any], workspace: None) -> None:
        x, dy, y = buffers
        inputs = [tensor, x.address, *((tensor, dy.address) if dy else ())]
        stream.submit_cnnl(function, *settings, None, *inputs, None, tensor, y.address)

    return Call(run=run)


def _samples(problem: SoftmaxProblem) -> Iterator[Sample]:
    last = problem.x.shape[2] == 1
    spec = dense(problem.x.dtype, (3, 5, 1) if last else (2, 5, 3))
    tiny = SoftmaxProblem(x=spec, dy=problem.dy and spec, y=spec, log=problem.log)
    what = (
        f"{spec.dtype.name} {'log-' * problem.log}softmax along {'the last' if last else 'an'} axis"
    )
    if problem.dy:
        yield Sample(f"the gradient of {what}", tiny, spread=(-1, 0) if problem.log else (0, 1))
    else:
        # The fast algorithm, one number away, is right until an input passes 50.
        yield Sample(what, tiny, values=(200, 199, 201, 198))


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples)
