"""Reductions, along the rows of a dense matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, Place, ReduceProblem, Reduction, UnsupportedError
from hal_core.contract.expression import Expression, Node
from hal_mlu.bindings import enums
from hal_mlu.bindings.cnnl import cnnl, is_release_2
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.map import NARROW, MapProgram, telling_values
from hal_mlu.entries.method import FLOAT32, Method, dense
from hal_mlu.entries.session import INT_MAX, Session, ints, type_name

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_OPERATIONS = {"sum": "ADD", "mean": "AVG", "prod": "MUL", "max": "MAX", "min": "MIN"}
_TYPES = {"float32": list(_OPERATIONS), **dict.fromkeys(("int32", "int64"), ("sum", "max", "min"))}


def entries(context: MluContext, problem: ReduceProblem) -> list[Entry]:
    """Offer CNNL's, after the calls for the expression."""
    return _METHOD.offer(context, problem)


def reduce_rows(program: MapProgram, kind: str, x: Place) -> Place:
    """Return the column that CNNL makes of a matrix. It may lose a NaN in `max` and `min`."""
    dtype, session = x.spec.dtype, program.session
    if dtype.name in NARROW:
        return program.convert(reduce_rows(program, kind, program.convert(x, np.int32)), dtype)
    if kind not in _TYPES.get(dtype.name, ()):
        raise UnsupportedError(f"CNNL is not known to have the {kind} of {dtype.name}")
    y, settings = program.temporary(dtype, (x.spec.shape[0], 1)), session.new("ReduceDescriptor")
    names = f"REDUCE_{_OPERATIONS[kind]}", f"DTYPE_{type_name(dtype)}", "PROPAGATE_NAN"
    kinds = map(enums.value, (*names, "REDUCE_NO_INDICES", "32BIT_INDICES"))
    cnnl.call("cnnlSetReduceDescriptor_v2", settings, ints([1]), 1, *kinds, 0)
    source, target = program.described(x), program.described(y)
    if is_release_2():
        query = "cnnlGetReduceOpWorkspaceSize_v2"
        room = program.workspace(query, source[0], target[0], None, settings)
        program.call("cnnlReduce_v2", settings, *source, None, None, *room, *target, None, None)
    else:
        room = program.workspace("cnnlGetReduceOpWorkspaceSize", source[0], target[0], settings)
        program.call("cnnlReduce", settings, *room, None, *source, 0, None, None, *target)
    return y


def _reduce(program: MapProgram, kind: str, x: Place) -> Place:
    """What CNNL does with NaN and with ties is not known, so neither is left to it."""
    if kind.startswith("arg"):
        best, places = _reduce(program, kind[3:], x), program.positions(x.spec.shape[1])
        found = program.map(
            lambda x, best, place: (x.equal(best) | x.isnan()).where(place, INT_MAX),
            x,
            best,
            places,
        )
        return reduce_rows(program, "min", found)
    y = reduce_rows(program, kind, x)
    if kind in ("max", "min") and x.spec.dtype == FLOAT32:
        has_nan = reduce_rows(program, "max", program.map(lambda x: x.isnan(), x))
        return program.map(lambda y, has_nan: has_nan.where(math.nan, y), y, has_nan)
    return y


def _prepare(session: Session, problem: ReduceProblem) -> Call:
    program, y = MapProgram(session, problem), problem.y0
    x = program.dense(program.evaluate(problem.expression)[0], problem.shape)
    column = _reduce(program, problem.kind, x.reshaped(y.size, x.spec.size // y.size))
    program.store([column.reshaped(*y.shape)], program.operands[-1:])
    return program.finish()


def result_of(expression: Expression) -> tuple[np.dtype[np.generic], Expression]:
    """Return the type of an expression, and the expression that only reads an input of that."""
    name = expression.nodes[expression.results[0]].dtype
    return np.dtype(name), Expression((Node("input", name),), (0,))


def _samples(problem: ReduceProblem) -> Iterator[Sample]:
    dtype, reading = result_of(problem.expression)
    values = telling_values(dtype)
    if dtype == FLOAT32 and problem.kind in (Reduction.SUM, Reduction.MEAN, Reduction.PROD):
        values = np.linspace(-2.3, 3.1, values.size, dtype=dtype)
    rows = np.tile(values.reshape(6, -1), 2)  # Each extreme is there twice.
    y = dense(np.dtype(np.int64) if problem.kind.startswith("arg") else dtype, rows.shape[:1])
    tiny = ReduceProblem(
        kind=problem.kind, expression=reading, inputs=(dense(dtype, rows.shape),), results=(y,)
    )
    yield Sample(f"the {problem.kind} of {dtype.name}", tiny, inputs=[rows])


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples, declines=True)
