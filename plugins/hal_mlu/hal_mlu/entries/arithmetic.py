"""Addition and multiplication, with broadcasting."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import ElementwiseKind, ElementwiseProblem, Entry, TensorSpec
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.bindings.library import FLOAT, INT
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import Method, dense, stored
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_OPERATIONS = {ElementwiseKind.ADD: "ADD", ElementwiseKind.MULTIPLY: "MUL"}


def entries(context: MluContext, problem: ElementwiseProblem) -> list[Entry]:
    """Offer CNNL's, for inputs that are dense apart from their broadcast axes."""
    inputs = [stored(spec) for spec in (problem.a, problem.b) if spec]
    # CNNL takes the output's shape from the inputs', so one of them must span each axis.
    spanned = tuple(map(max, zip(*(spec.shape for spec in inputs), strict=True)))
    if spanned != problem.y.shape or not all(spec.is_contiguous for spec in inputs):
        return []
    return _METHOD.offer(context, problem)


def _prepare(session: Session, problem: ElementwiseProblem) -> Call:
    b = problem.b or dense(problem.y.dtype, (1,) * problem.y.ndim)
    # A number is given as the scale of a second input that holds 1.
    scale = 1 if problem.scalar is None else problem.scalar
    specs = stored(problem.a), stored(b), problem.y
    return combine(session, _OPERATIONS[problem.kind], specs, scale)


def combine(session: Session, operation: str, specs: Sequence[TensorSpec], factor: Any) -> Call:
    """Return `y = operation(a, factor * b)` for dense (a, b, y). Without a buffer, b is 1."""
    dtype = specs[-1].dtype
    number, compute = (INT, "DTYPE_INT32") if dtype.kind == "i" else (FLOAT, "DTYPE_FLOAT")
    unit, zero, scale = (ctypes.pointer(number(value)) for value in (1, 0, factor))
    settings = session.new("OpTensorDescriptor")
    kinds = map(enums.value, (f"OP_TENSOR_{operation}", compute, "PROPAGATE_NAN"))
    cnnl.call("cnnlSetOpTensorDescriptor", settings, *kinds)
    one = session.lasting_constant(np.ones(1, dtype)).address
    a, b, y = (session.tensor(dtype, spec.shape) for spec in specs)

    def workspace_size(first: Any, second: Any) -> int:
        if cnnl.has("cnnlGetOpTensorWorkspaceSize"):
            return session.workspace_size("cnnlGetOpTensorWorkspaceSize", first, second, y)
        operands = unit, first, one, scale, second, one, zero, y, one
        return session.workspace_size("cnnlGetOpTensorWorkspaceSize_v2", settings, *operands)

    nbytes = max(workspace_size(a, b), workspace_size(b, a))

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        first, second = (a, buffers[0].address), (b, buffers[1].address if buffers[1] else one)
        output = y, buffers[2].address
        if second[1] == output[1]:  # Only work in place of the first input has been checked.
            first, second = second, first
        room = workspace and workspace.address, nbytes
        stream.submit_cnnl(
            "cnnlOpTensor", settings, unit, *first, scale, *second, *room, zero, *output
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
