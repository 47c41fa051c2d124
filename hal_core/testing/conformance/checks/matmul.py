"""Batched matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal_core.contract import Activation, Options
from hal_core.testing.conformance.cases import Case, well_conditioned
from hal_core.testing.conformance.catalog import FLOAT_TYPES, Finding, check
from hal_core.testing.conformance.conv_cases import activation_scale, bias_type
from hal_core.testing.conformance.operands import DENSE, Layout, Operand, scattered, shifted
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import survey

_TRANSPOSED = Layout(order=(0, 2, 1))


def matmul_case(
    a: Any,
    b: Any,
    dtype: str,
    layout: Callable[[], Layout] = lambda: DENSE,
    bias: Operand | None = None,
    activation: Activation | None = None,
) -> Case:
    """Make a case from (B, M, K) and (B, K, N) arrays; either B may be 1."""
    operands = {
        "a": Operand.of(a, dtype, layout()),
        "b": Operand.of(b, dtype, layout()),
        "bias": bias,
        "y": Operand.output((max(len(a), len(b)), a.shape[1], b.shape[2]), dtype, layout()),
    }
    return Case(operation="matmul", operands=operands, settings={"activation": activation})


@check("matmul.{dtype}", dtype=FLOAT_TYPES)
def every_entry_matches_the_reference(subject: Subject, dtype: str) -> Finding:
    between, pick, normal = subject.between, subject.pick, subject.random.standard_normal

    def draw(batches: tuple[int, int], sizes: list[int], layouts: list[Layout]) -> Case:
        m, k, n = sizes
        activation = pick(subject.activations) if subject.chance() else None
        scale = 0.6 * activation_scale(activation) / math.sqrt(k)
        a, b = normal((batches[0], m, k)), normal((batches[1], k, n)) * scale
        bias = Operand.of(normal(n) * 0.4, bias_type(subject, dtype)) if subject.chance() else None
        case = matmul_case(a, b, dtype, iter(layouts).__next__, bias, activation)
        return replace(case, options=Options(allow_tf32=dtype == "float32" and subject.chance()))

    def odd() -> list[int]:
        return [between(1, 70) for _ in range(3)]

    def cases() -> Iterator[Case]:
        for _ in subject.rounds():
            for problem in (
                ((1, 1), [128, 256, 64], [DENSE] * 3),
                ((1, 1), [pick([1, 8]), 512, 1000], [DENSE, _TRANSPOSED, DENSE]),
                ((1, 1), [between(1, 300), between(1, 1200), 1], [DENSE] * 3),
                ((3, 3), odd(), [DENSE] * 3),
                ((3, 1), odd(), [pick([DENSE, _TRANSPOSED]) for _ in range(3)]),
                ((1, 2), [64, 32, 48], [_TRANSPOSED, DENSE, pick([DENSE, _TRANSPOSED])]),
                ((2, 2), [32, 64, 32], [shifted(subject, DENSE) for _ in range(3)]),
                ((2, 2), odd(), [scattered(subject, 3) for _ in range(3)]),
                ((2, 1), odd(), [scattered(subject, 3, reverse=True) for _ in range(3)]),
            ):
                yield well_conditioned(partial(draw, *problem))

    return survey(subject, cases())


@check("matmul.precision")
def operands_are_not_rounded_and_sums_are_wide(subject: Subject) -> Finding:
    """An identity keeps 1 + 2**-12, which TF32 makes 1; and 4096 half-precision ones make 4096."""
    identity = matmul_case(np.full((1, 128, 128), 1 + 2**-12), np.eye(128)[None], "float32")
    cases = [replace(identity, answer=1.000244140625, tolerance=2**-14)]
    for dtype in FLOAT_TYPES[1:3]:
        ones = matmul_case(np.ones((1, 16, 4096)), np.ones((1, 4096, 16)), dtype)
        cases.append(replace(ones, answer=4096))
    return survey(subject, cases)
