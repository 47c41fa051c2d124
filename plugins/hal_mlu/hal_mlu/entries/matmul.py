"""Matrix products, one call for each matrix of the batch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hal_core.contract import Entry, MatmulProblem, TensorSpec, UnsupportedError
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl
from hal_mlu.bindings.library import FLOAT, INT, POINTER, SIZE
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.method import Method, computes_in, dense, may_round, require_float_products
from hal_mlu.entries.session import Descriptor, Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_ONE, _ZERO = ctypes.pointer(FLOAT(1)), ctypes.pointer(FLOAT(0))


def entries(context: MluContext, problem: MatmulProblem) -> list[Entry]:
    """Offer the algorithm of CNNL's heuristic, for dense matrices that may be transposed."""
    laid_out = all(_by_rows(spec) or _by_columns(spec) for spec in (problem.a, problem.b))
    plain = problem.bias is None and problem.activation is None
    if not (plain and laid_out and _by_rows(problem.y) and computes_in(context, problem.y.dtype)):
        return []
    methods = [_TF32, _FULL] if may_round(context, problem) else [_FULL]
    return [entry for method in methods for entry in method.offer(context, problem)]


def _matrix(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=spec.shape[1:], strides=spec.strides[1:])


def _by_rows(spec: TensorSpec) -> bool:
    return _matrix(spec).is_contiguous


def _by_columns(spec: TensorSpec) -> bool:
    return _matrix(spec).is_dense((1, 0))


def _folded(problem: MatmulProblem) -> MatmulProblem:
    """A batch that shares its right-hand matrix is one tall product."""
    a, b, y = problem.a, problem.b, problem.y
    if b.strides[0] or not (a.is_contiguous and y.is_contiguous):
        return problem
    a, y = (dense(s.dtype, (1, s.shape[0] * s.shape[1], s.shape[2])) for s in (a, y))
    return replace(problem, a=a, b=replace(b, shape=(1, *b.shape[1:])), y=y)


def _prepare(session: Session, problem: MatmulProblem, *, tf32: bool) -> Call:
    require_float_products(session.context)
    problem = _folded(problem)
    specs = problem.a, problem.b, problem.y
    a, b, y = (
        session.tensor(spec.dtype, spec.shape[1:] if _by_rows(spec) else spec.shape[:0:-1])
        for spec in specs
    )
    settings = session.new("MatMulDescriptor")
    for attribute, number in {
        "DESC_COMPUTE_TYPE": enums.value("DTYPE_FLOAT"),
        "DESC_TRANSA": not _by_rows(problem.a),
        "DESC_TRANSB": not _by_rows(problem.b),
        "ALLOW_TF32": tf32,
        "USE_BETA": False,
    }.items():
        value = ctypes.byref(INT(number)), ctypes.sizeof(INT)
        cnnl.call("cnnlSetMatMulDescAttr", settings, enums.value(f"MATMUL_{attribute}"), *value)
    algorithm, nbytes = _choose(session, settings, a, b, y, y)
    batch = problem.y.shape[0]
    steps = [spec.strides[0] * spec.dtype.itemsize for spec in specs]

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        starts = buffers[0].address, buffers[1].address, buffers[3].address
        room = workspace and workspace.address, nbytes
        for index in range(batch):
            left, right, out = (at + index * step for at, step in zip(starts, steps, strict=True))
            product = settings, algorithm, _ONE, a, left, b, right
            stream.submit_cnnl("cnnlMatMul_v2", *product, _ZERO, y, out, *room, y, out)

    return Call(run=run, workspace_bytes=nbytes)


def _choose(session: Session, *descriptors: Descriptor) -> tuple[Descriptor, int]:
    result, algorithm = session.new("MatMulHeuristicResult"), session.new("MatMulAlgo")
    results = (POINTER * 1)(result._as_parameter_)
    question = session.handle, *descriptors, None, len(results), results
    if not cnnl.fetch_last("cnnlGetMatMulAlgoHeuristic", INT, *question):
        raise UnsupportedError("CNNL has no algorithm for these matrices")
    return algorithm, cnnl.fetch_last("cnnlGetMatMulHeuristicResult", SIZE, result, algorithm)


def _samples(problem: MatmulProblem) -> Iterator[Sample]:
    dtype = problem.y.dtype
    a, b = (
        dense(dtype, shape, (0, 1, 2) if _by_rows(spec) else (0, 2, 1))
        for spec, shape in ((problem.a, (2, 5, 64)), (problem.b, (2, 64, 7)))
    )
    yield Sample(f"{dtype.name} matmul", MatmulProblem(a=a, b=b, y=dense(dtype, (2, 5, 7))))


_FULL = Method(name="cnnl", prepare=functools.partial(_prepare, tf32=False), samples=_samples)
_TF32 = Method(
    name="cnnl_tf32",
    prepare=functools.partial(_prepare, tf32=True),
    samples=_samples,
    rank=55,
    reduced_precision=True,
)
