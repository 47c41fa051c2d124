"""Softmax, its logarithm and their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hal_core.contract import reference
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import FLOAT_TYPES, Finding, check
from hal_core.testing.conformance.direct import offered_entries
from hal_core.testing.conformance.operands import DENSE, Layout, Operand, scattered, shifted
from hal_core.testing.conformance.rig import open_rig
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

_WIDTHS_A_CHECK = 1024


def softmax_case(
    x: Any,
    dtype: str,
    *,
    dy: Any = None,
    log: bool = False,
    layout: Callable[[], Layout] = lambda: DENSE,
) -> Case:
    """Make a case from an (outer, length, inner) array."""
    operands = {
        "x": Operand.of(x, dtype, layout()),
        "dy": None if dy is None else Operand.of(dy, dtype, layout()),
        "y": Operand.output(np.shape(x), dtype, layout()),
    }
    if dy is None:
        return Case(operation="log_" * log + "softmax", operands=operands, settings={"axis": 1})
    return Case(operation="softmax_backward", operands=operands, settings={"axis": 1, "log": log})


@check("softmax.{part}.{dtype}", part=("forward", "variants", "backward"), dtype=FLOAT_TYPES)
def every_entry_matches_the_reference(subject: Subject, part: str, dtype: str) -> Finding:
    """Short, long and few rows, along the last axis and along an inner one.

    The logarithm and strided operands are `variants`, which a backend with a softmax may lack.
    """
    between, pick = subject.between, subject.pick
    logs = {"forward": [False], "variants": [True], "backward": [False, True]}[part]

    def draw(shape: tuple[int, ...], log: bool, layout: Callable[[], Layout]) -> Case:
        x = subject.random.standard_normal(shape)
        if part != "backward":
            return softmax_case(3 * x + pick([0, -30, 30]), dtype, log=log, layout=layout)
        # Scaled so that the gradient of a long row is not lost among float16's subnormals.
        dy = subject.random.standard_normal(shape) * (1 if log else min(shape[1], 1000))
        return softmax_case(reference.softmax(x, 1, log=log), dtype, dy=dy, log=log, layout=layout)

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            shapes = [
                (between(1, 300), between(1, 40), 1),
                (between(2, 70), pick([64, 128, 256, 1000, 1024]), 1),
                (between(2, 9), between(1025, 9000), 1),
                (between(1, 3), pick([32000, 50257, 131072]), 1),
                (between(1, 4), between(2, 40), pick([64, 256, 1024])),
                (between(1, 4), between(2, 300), between(2, 37)),
            ]
            for shape, log in itertools.product(shapes, logs):
                yield draw(shape, log, lambda: DENSE)
            yield draw(shapes[1], pick(logs), lambda: shifted(subject, DENSE))
            yield draw(shapes[4], pick(logs), lambda: shifted(subject, DENSE))
            if part != "forward":
                yield draw(shapes[5], subject.chance(), lambda: scattered(subject, 3, reverse=True))
            if part == "variants":
                yield draw(shapes[0], False, lambda: scattered(subject, 3))
                yield draw(shapes[0], False, lambda: DENSE)

    return survey(subject, cases())


@check("softmax.special_values")
def infinities_and_nan_spoil_their_own_rows_only(subject: Subject) -> Finding:
    inf, nan = np.inf, np.nan
    rows = np.array([[-inf, -inf], [1, 1], [0, inf], [-inf, 0], [0, nan], [10000, 10001]])
    small = 1 / (1 + np.e)
    answer = np.array([[nan, nan], [0.5, 0.5], [nan, nan], [0, 1], [nan, nan], [small, 1 - small]])

    def cases() -> Iterator[Case]:
        yield replace(softmax_case(rows[:, :, None], "float32"), answer=answer[:, :, None])
        yield replace(softmax_case(rows.T[None], "float32"), answer=answer.T[None])
        for dtype, length in itertools.product(FLOAT_TYPES, (2, 1000, 40000)):
            # Masked but for the two ends, so that whole vectors and blocks hold only -inf.
            wide = np.full((len(rows), length, 1), -inf)
            wide[:, [0, -1], 0] = rows
            yield softmax_case(wide, dtype, log=subject.chance())
            if length < 40000:
                yield softmax_case(wide.transpose(2, 1, 0), dtype, log=subject.chance())

    return survey(subject, cases())


@check("softmax.wide_sums")
def a_row_of_zeros_gives_one_over_its_width(subject: Subject) -> Finding:
    """A float16 sum of 4096 ones sticks at 2048, and 513 and 781 have tripped float64 kernels."""
    shapes = [(dtype, (2, 4096, inner)) for dtype in FLOAT_TYPES[1:3] for inner in (1, 8)]
    shapes += [("float64", (2, width, 1)) for width in (513, 781)]
    return survey(
        subject,
        (replace(softmax_case(np.zeros(s), dtype), answer=1 / s[1]) for dtype, s in shapes),
    )


@check("softmax.widths_from_{first}", first=map(str, range(1, 4096, _WIDTHS_A_CHECK)))
def every_width_is_right(subject: Subject, first: str) -> Finding:
    """Each width with one of the types that have entries; with all of them when thorough."""
    with open_rig(subject) as rig:
        probes = {t: softmax_case(np.zeros((2, 64, 1)), t).problem() for t in FLOAT_TYPES}
        types = [t for t, problem in probes.items() if problem and offered_entries(rig, problem)]

    def cases() -> Iterator[Case]:
        for width in range(int(first), int(first) + _WIDTHS_A_CHECK) if types else ():
            # Near-equal terms, so that leaving one out shows in the wider types.
            x = subject.random.random((2, width, 1))
            for dtype in types if subject.thorough else [subject.pick(types)]:
                yield softmax_case(x, dtype)

    return survey(subject, cases(), public=False, repeat=False)
