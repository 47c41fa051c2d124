"""Gather, as a selection of a table's rows. CNNL is only ever given indices that are in range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, GatherProblem, Place
from hal_mlu.entries.known_answers import Call, Sample
from hal_mlu.entries.map import MapProgram
from hal_mlu.entries.method import Method, dense, stored
from hal_mlu.entries.movement import bits_of
from hal_mlu.entries.program import part
from hal_mlu.entries.reduce import reduce_rows
from hal_mlu.entries.session import Session

if TYPE_CHECKING:
    from hal_mlu.context import MluContext


def entries(context: MluContext, problem: GatherProblem) -> list[Entry]:
    """Offer CNNL's selection, for any type and strides."""
    return _METHOD.offer(context, problem)


def _takes_rows(problem: GatherProblem) -> bool:
    """Say whether x and the indices vary along different axes, so an index names a whole row."""
    sizes = zip(stored(problem.x).shape[1:], stored(problem.indices).shape, strict=True)
    return all(1 in pair for pair in sizes)


def _prepare(session: Session, problem: GatherProblem) -> Call:
    program, bits = MapProgram(session, problem), bits_of(problem.x.dtype)
    x, indices, y, fault = program.operands
    length, row = problem.x.shape[0], stored(problem.x).shape[1:]
    table = program.dense(program.load(part(x, bits)), (length, *row))

    indices = program.load(indices)
    last, least = (program.number(indices.spec.dtype.type(n)) for n in (length - 1, -length))
    wild = program.map(lambda i, last, least: (i < least) | (last < i), indices, last, least)
    indices, last = (program.convert(one, np.int32) for one in (indices, last))
    indices = program.map(
        lambda i, wild, last: wild.where(0, i + (i < 0) * (last + 1)), indices, wild, last
    )
    if not _takes_rows(problem):  # Each element is then a row of its own.
        width = math.prod(row)
        within, step = program.positions(width), program.number(np.int32(width))
        indices = program.map(lambda i, step, j: i * step + j, indices, step, within.reshaped(*row))
        row = (1,) * len(row)
    shape, count, width = indices.spec.shape, indices.spec.size, math.prod(row)

    # A second selection puts a row of zeros, which follows the rest, for each wild index.
    rows = program.temporary(bits, (count + 1, width))
    _select(program, table, indices, rows.along(0, 0, count))
    program.copy(program.constant(np.zeros(1, bits)), rows.along(0, count, 1))
    places = program.positions(count + 1)
    own, zeros = places.along(0, 0, count).reshaped(*shape), places.along(0, count, 1)
    second = program.map(lambda wild, zeros, own: wild.where(zeros, own), wild, zeros, own)
    result = _select(program, rows, second, program.temporary(bits, (count, width)))

    outer, inner = (dense(bits, sizes).broadcast(y.spec.shape).strides for sizes in (shape, row))
    strides = [i * width + j for i, j in zip(outer, inner, strict=True)]
    any_wild = reduce_rows(program, "max", wild.reshaped(1, wild.spec.size))
    program.store(
        [result.view(y.spec.shape, strides), any_wild], [part(y, bits), fault.reshaped(1, 1)]
    )
    return program.finish()


def _select(program: MapProgram, table: Place, indices: Place, y: Place) -> Place:
    width = y.spec.shape[1]
    matrix, flat = (
        table.reshaped(table.spec.size // width, width),
        indices.reshaped(y.spec.shape[0]),
    )
    program.call("cnnlIndexSelect", 0, *program.described(matrix, flat, y))
    return y


def _samples(problem: GatherProblem) -> Iterator[Sample]:
    bits, dtype, rows = bits_of(problem.x.dtype), problem.indices.dtype, _takes_rows(problem)
    limits = np.iinfo(dtype)
    for wild in ([], [7, -8, limits.min, limits.max, limits.max // 2 + 1]):
        indices = np.array([6, 0, -1, 3, 3, -7, *wild], dtype)[:, None]
        shape = indices.size, 5
        tiny = GatherProblem(
            x=replace(dense(bits, (7, *shape)), strides=(5, 0, 1)),
            indices=replace(dense(dtype, shape), strides=(1, 0) if rows else (5, 1)),
            y=dense(bits, shape),
            fault=dense(np.dtype(np.int32), ()),
        )
        what = f"a gather of {bits.name} {'rows' if rows else 'elements'} by {dtype.name}"
        yield Sample(what, tiny, spread=(-120, 120), inputs=[None, indices])


_METHOD = Method(name="cnnl", prepare=_prepare, samples=_samples, declines=True)
