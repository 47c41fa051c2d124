"""Sizes past a grid's or a loop's limits, and offsets past 2**31 elements, where 32 bits fail.

Sparse strides reach such offsets while touching a few pages. Only the thorough depth fills them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from hal_core.contract import (
    Activation,
    Direction,
    ElementwiseKind,
    OutOfMemoryError,
    PoolKind,
    reference,
)
from hal_core.contract.sizes import format_size
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import Finding, Status, check, unsupported
from hal_core.testing.conformance.checks.elementwise import elementwise_case
from hal_core.testing.conformance.checks.matmul import matmul_case
from hal_core.testing.conformance.checks.pool import Axis, pool_case
from hal_core.testing.conformance.checks.softmax import softmax_case
from hal_core.testing.conformance.conv_cases import conv_case, random_inputs, regular
from hal_core.testing.conformance.operands import Operand, Stretch, channels_last
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

_LAST = partial(channels_last, 4)
_LONG = 70001


def _conv(direction: Direction, subject: Subject, dtype: str, rows: int) -> Case:
    geometry = regular(rows, 16, 16, (16, 16), 3)
    return conv_case(geometry, direction, dtype, random_inputs(subject, geometry, direction), _LAST)


def _add(subject: Subject, dtype: str, rows: int) -> Case:
    a = Operand.of(subject.random.standard_normal((rows, 4096)), dtype)
    return elementwise_case(
        ElementwiseKind.ADD, a, None, Operand.output(a.shape, dtype), scalar=2.0
    )


def _copy(subject: Subject, dtype: str, rows: int) -> Case:
    a = Operand.of(subject.random.standard_normal((rows, 16, 16, 16)), dtype)
    return elementwise_case(ElementwiseKind.COPY, a, None, Operand.output(a.shape, dtype, _LAST()))


def _pool(subject: Subject, dtype: str, rows: int) -> Case:
    x = subject.random.standard_normal((rows, 16, 16, 16))
    return pool_case(x, dtype, PoolKind.MAX, [Axis(16, 2, 2)] * 2, _LAST)


def _matmul(subject: Subject, dtype: str, rows: int) -> Case:
    normal = subject.random.standard_normal
    return matmul_case(normal((rows, 256, 16)), normal((1, 16, 16)), dtype)


def _softmax(subject: Subject, dtype: str, rows: int) -> Case:
    return softmax_case(3 * subject.random.standard_normal((rows, 32768, 1)), dtype)


_OPERATIONS: dict[str, Callable[[Subject, str, int], Case]] = {
    "copy": _copy,
    "add": _add,
    **{f"conv_{direction}": partial(_conv, direction) for direction in Direction},
    "pool": _pool,
    "matmul": _matmul,
}
_DENSE_OPERATIONS = _OPERATIONS | {"softmax": _softmax}


@check("large.many_rows")
def more_rows_than_a_grid_axis_holds_are_all_done(subject: Subject) -> Finding:
    """A kernel that gives each image a block on a GPU's second or third axis stops at 65535."""
    rows, normal = 65536 + 3, subject.random.standard_normal

    def cases() -> Iterable[Case]:
        for channels, direction in zip((1, 4, 4, 4), (Direction.FORWARD, *Direction), strict=True):
            geometry = regular(rows, 4, 4, (1, 2), 3, groups=4 // channels)
            values = random_inputs(subject, geometry, direction)
            yield conv_case(geometry, direction, "float32", values, _LAST)
        for shape in ((rows, 3, 1), (rows, 2, 2)):
            yield softmax_case(normal(shape), "float32")
        yield pool_case(
            normal((rows, 2, 2, 2)), "float32", PoolKind.MAX, [Axis(2, 2, 1)] * 2, _LAST
        )
        yield matmul_case(normal((rows, 2, 2)), normal((rows, 2, 2)), "float32")
        a = Operand.of(normal((rows, 2, 2, 2)), "float32")
        y = Operand.output(a.shape, "float32", _LAST())
        yield elementwise_case(ElementwiseKind.COPY, a, None, y)

    return survey(subject, cases(), repeat=False)


def _long_matmuls(subject: Subject) -> Iterable[Case]:
    for m, n in ((2, 2), (1, 1)):
        yield matmul_case(_terms(subject, 1, m, _LONG), _terms(subject, 1, _LONG, n), "float32")


def _long_convs(direction: Direction, subject: Subject) -> Iterable[Case]:
    """Each axis that the direction sums over is long in turn."""
    pointwise = regular(1, 2, 2, (1, 2), 1)
    row = replace(pointwise, sizes=(1, _LONG))
    names, geometries = {
        Direction.FORWARD: (
            "xw",
            [replace(pointwise, channels=_LONG), replace(row, kernel=row.sizes)],
        ),
        Direction.BACKWARD_DATA: ("yw", [replace(pointwise, filters=_LONG)]),
        Direction.BACKWARD_WEIGHTS: ("xy", [replace(pointwise, batch=_LONG), row]),
    }[direction]
    for geometry in geometries:
        values = {name: _terms(subject, *geometry.shapes[name]) for name in names}
        yield conv_case(geometry, direction, "float32", values, _LAST)


def _long_softmaxes(subject: Subject) -> Iterable[Case]:
    """One row needs all of its sum, and one overflows unless its maximum is found at its end."""
    rows = np.zeros((2, _LONG, 1))
    rows[1, :-4] = -200
    for x in (rows[:1], rows, rows.T):
        yield softmax_case(x, "float32")
    yield softmax_case(rows[:1], "float32", log=True)


def _long_softmax_gradients(subject: Subject) -> Iterable[Case]:
    for shape, y in (((2, _LONG, 1), 2.0**-17), ((1, _LONG, 2), 2.0**-17), ((2, _LONG, 1), -12)):
        yield softmax_case(np.full(shape, y), "float32", dy=_terms(subject, *shape), log=y < 0)


def _long_pools(kind: PoolKind, subject: Subject) -> Iterable[Case]:
    x = _terms(subject, 1, 2, 1, _LONG)
    x[..., -1] = 3
    case = pool_case(x, "float32", kind, [Axis(1, 1, 1), Axis(_LONG, _LONG, 1)], _LAST)
    yield replace(case, answer=(x.max if kind is PoolKind.MAX else x.mean)(-1, keepdims=True))


def _long_elementwise(subject: Subject) -> Iterable[Case]:
    a, y = Operand.of(_terms(subject, _LONG), "float32"), Operand.output((_LONG,), "float32")
    yield elementwise_case(ElementwiseKind.COPY, a, None, y)
    yield elementwise_case(ElementwiseKind.ADD, a, a, y)
    yield elementwise_case(ElementwiseKind.MULTIPLY, a, a, y)
    yield elementwise_case(ElementwiseKind.ACTIVATE, a, None, y, name=Activation.RELU)


def _terms(subject: Subject, *shape: int) -> reference.Array:
    """Draw ones and twos: float32 sums them exactly in any order, and none can go missing."""
    return subject.random.integers(1, 3, shape).astype(float)


_LONG_CASES: dict[str, Callable[[Subject], Iterable[Case]]] = {
    "elementwise": _long_elementwise,
    **{f"conv_{direction}": partial(_long_convs, direction) for direction in Direction},
    "softmax": _long_softmaxes,
    "softmax_backward": _long_softmax_gradients,
    "max_pool": partial(_long_pools, PoolKind.MAX),
    "avg_pool": partial(_long_pools, PoolKind.AVERAGE),
    "matmul": _long_matmuls,
}


@check("large.long_loops.{operation}", operation=_LONG_CASES)
def a_sum_of_more_than_2_to_the_16_terms_is_whole(subject: Subject, operation: str) -> Finding:
    """Some shader drivers silently end a loop after 65535 turns."""
    return survey(subject, _LONG_CASES[operation](subject), repeat=False)


@check("large.sparse.{operation}", operation=_OPERATIONS)
def far_apart_rows_are_found(subject: Subject, operation: str) -> Finding:
    """One operand at a time has a stride past 2**31, or a stride whose double is."""

    def cases(dtype: str) -> Iterable[Case]:
        for rows in (2, 3):
            case = _OPERATIONS[operation](subject, dtype, rows)
            for name in _batched(case):
                yield _stretched(case, [name], Stretch(count=rows, stride=2**31 // (rows - 1) + 64))

    return _survey_if_room(subject, cases)


@check("large.dense.{operation}", operation=_DENSE_OPERATIONS)
def the_last_row_of_a_huge_tensor_is_right(subject: Subject, operation: str) -> Finding:
    def cases(dtype: str) -> Iterable[Case]:
        case = _DENSE_OPERATIONS[operation](subject, dtype, 2)
        names = _batched(case)
        row = max(
            math.prod(one.shape[1:]) for n, one in case.operands.items() if one and n in names
        )
        yield _stretched(case, names, Stretch(count=2**31 // row + 1))

    return _survey_if_thorough(subject, cases)


@check("large.dense.long_row")
def a_row_of_more_than_2_to_the_31_works_or_is_declined(subject: Subject) -> Finding:
    def cases(dtype: str) -> Iterable[Case]:
        case = softmax_case([[[0.5], [0.5]]], dtype, dy=[[[1], [3]]])
        case = replace(case, answer=[[-0.5], [0.5]])
        yield _stretched(case, _batched(case), Stretch(count=2**31 + 2, axis=1))

    return _survey_if_thorough(subject, cases)


@check("large.dense.unfolded")
def offsets_within_an_entry_do_not_overflow(subject: Subject) -> Finding:
    """The input has 2.0e8 elements, but 5.5e9 once its windows are unfolded."""
    geometry = regular(1, 512, 8, (4, 240, 416), 3)
    corner = np.s_[..., -8:, -8:]

    def cases(dtype: str) -> Iterable[Case]:
        x, answer = np.zeros(geometry.shapes["x"], dtype), np.zeros(geometry.shapes["y"])
        x[..., -6:, -6:] = subject.random.standard_normal(x[..., -6:, -6:].shape)
        w = (subject.random.standard_normal(geometry.shapes["w"]) / 100).astype(dtype)
        answer[corner] = reference.conv(x[corner], w, **geometry.settings)
        layout = partial(channels_last, 5)
        case = conv_case(geometry, Direction.FORWARD, dtype, {"x": x, "w": w}, layout)
        yield replace(case, answer=answer)

    return _survey_if_thorough(subject, cases)


def _batched(case: Case) -> list[str]:
    return [name for name, one in case.operands.items() if one and name not in ("w", "b")]


def _stretched(case: Case, names: list[str], stretch: Stretch) -> Case:
    operands = {
        name: replace(operand, stretch=stretch) if operand and name in names else operand
        for name, operand in case.operands.items()
    }
    return replace(case, operands=operands)


def _survey_if_thorough(subject: Subject, cases: Callable[[str], Iterable[Case]]) -> Finding:
    if not subject.thorough:
        return unsupported("it fills gigabytes, so only the thorough depth runs it")
    return _survey_if_room(subject, cases)


def _survey_if_room(subject: Subject, cases: Callable[[str], Iterable[Case]]) -> Finding:
    """Use float16, which needs the least memory, or float32 if that has no entry."""
    for dtype in ("float16", "float32"):
        drawn = list(cases(dtype))
        need = max(sum(one.device_bytes for one in c.operands.values() if one) for c in drawn)
        free = subject.plugin.usage(subject.info).free_memory
        if free is None or free < 1.25 * need:
            known = "unknown" if free is None else format_size(free)
            return unsupported(f"it needs {format_size(need)}, and the free memory is {known}")
        try:
            finding = survey(subject, drawn, public=False, repeat=False)
        except OutOfMemoryError as error:
            return unsupported(f"it needs {format_size(need)}: {error}")
        if finding.status is not Status.UNSUPPORTED:
            break
    return finding
