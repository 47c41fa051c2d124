"""Addition and multiplication, with broadcasting."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal_core.contract import ElementwiseKind, ElementwiseProblem, Entry, TensorSpec
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.bindings.library import FLOAT
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import Method, dense
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_OPERATIONS = {ElementwiseKind.ADD: "OP_TENSOR_ADD", ElementwiseKind.MULTIPLY: "OP_TENSOR_MUL"}
_ONE, _ZERO = ctypes.pointer(FLOAT(1)), ctypes.pointer(FLOAT(0))


def entries(context: MluContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer CNNL's, for inputs that are dense apart from their broadcast axes."""
    inputs = [_stored(spec) for spec in (problem.a, problem.b) if spec]
    # CNNL takes the output's shape from the inputs', so one of them must span each axis.
    spanned = tuple(map(max, zip(*(spec.shape for spec in inputs), strict=True)))
    if spanned != problem.y.shape or not all(spec.is_contiguous for spec in inputs):
        return []
    return _METHOD.offer(context, problem)


def _stored(spec: TensorSpec) -> TensorSpec:
    """Return it with a size of 1 on its broadcast axes."""
    sizes = (size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True))
    return replace(spec, shape=tuple(sizes))


def _prepare(session: Session, problem: ElementwiseProblem) -> Call:
    dtype, shape = problem.y.dtype, problem.y.shape
    settings = session.new("OpTensorDescriptor")
    kinds = map(enums.value, (_OPERATIONS[problem.kind], "DTYPE_FLOAT", "PROPAGATE_NAN"))
    cnnl.call("cnnlSetOpTensorDescriptor", settings, *kinds)
    # A number is given as the scale of a second input that holds 1.
    one = session.one(dtype).address
    scale = _ONE if problem.scalar is None else ctypes.pointer(FLOAT(problem.scalar))
    b_shape = _stored(problem.b).shape if problem.b else (1,) * len(shape)
    a, b, y = (session.tensor(dtype, s) for s in (_stored(problem.a).shape, b_shape, shape))

    def workspace_size(first: Any, second: Any) -> int:
        if cnnl.has("cnnlGetOpTensorWorkspaceSize"):
            return session.workspace_size("cnnlGetOpTensorWorkspaceSize", first, second, y)
        operands = _ONE, first, one, scale, second, one, _ZERO, y, one
        return session.workspace_size("cnnlGetOpTensorWorkspaceSize_v2", settings, *operands)

    nbytes = max(workspace_size(a, b), workspace_size(b, a) if problem.b else 0)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        first, second = (a, buffers[0].address), (b, buffers[1].address if buffers[1] else one)
        output = y, buffers[2].address
        if second[1] == output[1]:  # Only work in place of the first input has been checked.
            first, second = second, first
        room = workspace and workspace.address, nbytes
        stream.submit_cnnl(
            "cnnlOpTensor", settings, _ONE, *first, scale, *second, *room, _ZERO, *output
        )

    return Call(run=run, workspace_bytes=nbytes)


def _samples(problem: ElementwiseProblem) -> Iterator[Sample]:
    spec = dense(problem.y.dtype, (3, 5, 4))
    tiny = ElementwiseProblem(kind=problem.kind, a=spec, b=spec, y=spec)
    what = f"{spec.dtype.name} {problem.kind}"
    if problem.b is None:
        tiny, what = replace(tiny, b=None, scalar=1.7), f"{what} with a number"
    elif problem.a.strides != problem.b.strides:
        tiny = replace(tiny, b=replace(spec, strides=(0, 1, 0)))
        what = f"{what} with broadcasting"
    yield Sample(what, tiny)
    yield Sample(f"{what}, in place", tiny, in_place=True)


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples)
