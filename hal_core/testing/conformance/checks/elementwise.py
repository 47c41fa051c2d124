"""Copies, conversions, arithmetic and activations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal_core.contract import Activation, ElementwiseKind
from hal_core.contract._arrays import OTHER_TYPES
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import FLOAT_TYPES, Finding, check
from hal_core.testing.conformance.operands import (
    DENSE,
    Layout,
    Operand,
    channels_last,
    scattered,
    shifted,
)
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey


def elementwise_case(
    kind: ElementwiseKind, a: Operand, b: Operand | None, y: Operand, **settings: Any
) -> Case:
    """Make a case. The operands have as many axes as each other."""
    return Case(operation=str(kind), operands={"a": a, "b": b, "y": y}, settings=settings)


@check("elementwise.copy")
def a_copy_moves_every_element_between_any_layouts(subject: Subject) -> Finding:
    def copy(dtype: str, shape: tuple[int, ...], source: Layout, target: Layout) -> Case:
        a = Operand.of(_values(subject, shape, dtype, dtype), dtype, source)
        return elementwise_case(ElementwiseKind.COPY, a, None, Operand.output(shape, dtype, target))

    def cases() -> Iterator[Case]:
        for _, dtype in itertools.product(subject.rounds(), ("uint8", *FLOAT_TYPES[:2], "int64")):
            image = (2, subject.pick([3, 32, 67]), subject.between(5, 20), 16)
            yield copy(dtype, (subject.between(1, 200_000),), DENSE, DENSE)
            yield copy(dtype, (subject.between(1, 999),), shifted(subject, DENSE), DENSE)
            yield copy(dtype, image, DENSE, channels_last(4))
            yield copy(dtype, image, channels_last(4), DENSE)
            for ndim, backwards in ((2, 0), (subject.between(3, 6), 0), (3, 1)):
                layouts = [scattered(subject, ndim, reverse=side == backwards) for side in (0, 1)]
                yield copy(dtype, _small_shape(subject, ndim), *layouts)

    return survey(subject, cases())


@check("elementwise.convert")
def a_copy_converts_as_numpy_does(subject: Subject) -> Finding:
    everything = (*FLOAT_TYPES, *OTHER_TYPES)
    pairs = list(itertools.permutations(everything if subject.thorough else FLOAT_TYPES, 2))
    if not subject.thorough:
        for other in OTHER_TYPES:
            pairs += [(other, subject.pick(everything)), (subject.pick(everything), other)]

    def cases() -> Iterator[Case]:
        for source, target in pairs:
            shape = (subject.between(2, 9), subject.between(20, 70))
            layout = subject.pick([DENSE, DENSE, scattered(subject, 2)])
            a = Operand.of(_values(subject, shape, source, target), source, layout)
            yield elementwise_case(ElementwiseKind.COPY, a, None, Operand.output(shape, target))

    return survey(subject, cases())


@check(
    "elementwise.{kind}.{dtype}",
    kind=(ElementwiseKind.ADD, ElementwiseKind.MULTIPLY),
    dtype=FLOAT_TYPES,
)
def arithmetic_broadcasts_and_works_in_place(
    subject: Subject, kind: ElementwiseKind, dtype: str
) -> Finding:
    def draw(
        a_shape: tuple[int, ...], b_shape: tuple[int, ...] | None, layout: Callable[[], Layout]
    ) -> Case:
        normal = subject.random.standard_normal
        a = Operand.of(normal(a_shape) + 2, dtype, layout())
        y = Operand.output(np.broadcast_shapes(a_shape, b_shape or ()), dtype, layout())
        if b_shape is None:
            return elementwise_case(kind, a, None, y, scalar=subject.random.uniform(0.5, 3))
        return elementwise_case(kind, a, Operand.of(normal(b_shape), dtype, layout()), y)

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            long, short = (subject.between(50_000, 100_000),), (subject.between(20, 999),)
            image, shape = (2, subject.pick([24, 64]), 7, 9), _small_shape(subject, 4)
            yield draw(long, long, lambda: DENSE)
            yield draw(short, short, lambda: shifted(subject, DENSE))
            yield replace(draw(short, short, lambda: DENSE), in_place=subject.pick("ab"))
            # Two scalars, for a kernel that has the first compiled in.
            yield draw(short, None, lambda: DENSE)
            yield draw(short, None, lambda: DENSE)
            yield draw(image, (1, image[1], 1, 1), partial(channels_last, 4))
            yield draw((2, 1, 7, 9), (2, image[1], 1, 1), lambda: DENSE)
            yield draw(shape, shape, partial(scattered, subject, 4, reverse=subject.chance(0.3)))

    return survey(subject, cases())


@check("elementwise.activate.{dtype}", dtype=FLOAT_TYPES)
def every_activation_is_right_far_out_and_keeps_nan(subject: Subject, dtype: str) -> Finding:
    def activate(activation: Activation, values: Any, layout: Callable[[], Layout]) -> Case:
        a, y = Operand.of(values, dtype, layout()), Operand.output(values.shape, dtype, layout())
        return elementwise_case(ElementwiseKind.ACTIVATE, a, None, y, name=activation)

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            for activation in subject.activations:
                # The bends, where the results are small enough for an approximation to show.
                near = subject.random.uniform(-4, 1, subject.between(500, 3000))
                yield activate(activation, near, lambda: DENSE)
                far = np.array([np.nan, 0, -1000, -100, -20, 2, 3, 5, 7, 20, 100] * 3)
                case = activate(activation, far, lambda: DENSE)
                yield replace(case, in_place="a" if subject.chance() else None)
            values = subject.random.uniform(-8, 8, (3, 5, 7))
            yield activate(
                subject.pick(subject.activations), values, partial(scattered, subject, 3)
            )

    return survey(subject, cases())


def _small_shape(subject: Subject, ndim: int) -> tuple[int, ...]:
    return tuple(subject.between(2, 40 if ndim < 3 else 5) for _ in range(ndim))


def _values(subject: Subject, shape: tuple[int, ...], source: str, target: str) -> Any:
    """Draw values that are within the range of both types."""
    if "bool" in (source, target):
        return subject.random.integers(0, 3, shape)
    if "int" in source and "int" in target:
        ranges = np.iinfo(source), np.iinfo(target)
        least, most = max(r.min for r in ranges), min(r.max for r in ranges)
        return subject.random.integers(least, most, shape, dtype=source, endpoint=True)
    unsigned = source.startswith("u") or target.startswith("u")
    return subject.random.uniform(0 if unsigned else -120, 120, shape)
