"""Tiny convolutions whose answers show how a vendor's kernel rounds, and where it puts NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hal_core.contract import (
    MAX_ALIGNMENT,
    ConvProblem,
    Direction,
    Entry,
    Options,
    TensorSpec,
    dense_strides,
    reference,
)

Solver = Callable[[Sequence[Any]], Any]
"""Returns the output for an array, or None, for each input."""

_BATCH = 2
_OUTPUTS = 64
# They are the terms of its sums, which kernels split only when long, and some into a hundred parts.
_OUTPUTS_FOR_WEIGHTS = (576, 16384)
_CHANNELS = 64
_GROUPS = 16
_MOST_ELEMENTS = 1 << 21  # Of one image, which long strides would make huge.
# Sums in float32 stay far below this. One rounding to TF32's or float16's 11 bits is far above.
_FULL_PRECISION = 1e-4
_ANY_PRECISION = 5e-2


class Findings(NamedTuple):
    """How a kernel did."""

    error: float
    """The greatest, beyond one rounding of the output, over the outputs' root mean square."""
    loses_nan: bool
    spreads_nan: bool


def samples(problem: ConvProblem, order: Sequence[int]) -> Iterator[ConvProblem]:
    """Yield small problems like this one. A kernel that refuses the first may take the next."""
    filters, channels = problem.w.shape[:2]
    own = (problem.groups, channels, filters // problem.groups)
    units = (_GROUPS, _CHANNELS, _CHANNELS)
    # Remainders are kept, since kernels go by what divides the counts.
    few = tuple(min(count, unit + count % unit) for count, unit in zip(own, units, strict=True))
    for_weights = problem.direction is Direction.BACKWARD_WEIGHTS
    for outputs in _OUTPUTS_FOR_WEIGHTS if for_weights else (_OUTPUTS,):
        for counts in dict.fromkeys((few, own)):
            yield _resized(problem, order, outputs, *counts)


def examine(sample: ConvProblem, solve: Solver) -> Findings:
    """Compare a kernel with the reference: on random numbers, and then with one of them NaN."""
    random = np.random.default_rng(0)
    inputs: list[Any] = [
        spec and random.standard_normal(spec.shape, np.float32).astype(spec.dtype)
        for spec in sample.operands[:-1]
    ]
    for addend in inputs[2:]:  # A kernel may round before it adds a bias or a residual.
        if addend is not None:
            addend[...] = 0
    expected, result = reference.solve(sample, inputs), solve(inputs)
    rounding = abs(expected.astype(result.dtype).astype(float) - expected)
    excess = np.nan_to_num(abs(result.astype(float) - expected) - rounding, nan=math.inf)
    error = float(excess.max()) / (math.sqrt(np.square(expected).mean()) or 1)

    inputs[0][tuple(size // 2 for size in inputs[0].shape)] = np.nan
    wanted, found = np.isnan(reference.solve(sample, inputs)), np.isnan(solve(inputs))
    return Findings(error, bool((wanted & ~found).any()), bool((found & ~wanted).any()))


def broken_promise(entry: Entry, options: Options, findings: Findings) -> str | None:
    """Say what the kernel does that its entry's traits or the options do not allow."""
    if findings.error > (_ANY_PRECISION if entry.reduced_precision else _FULL_PRECISION):
        return f"it rounds more than it declares (an error of {findings.error:.1e})"
    if findings.loses_nan:
        return "it loses NaN"
    if findings.spreads_nan and options.direct_only:
        return "it spreads NaN beyond its windows, and direct_only is on"
    return None


def _resized(
    problem: ConvProblem,
    order: Sequence[int],
    outputs: int,
    groups: int,
    channels: int,
    filters: int,
) -> ConvProblem:
    """Keep the types, the window and the epilogue. Sizes of images and options play no part."""

    def spec(like: TensorSpec, *shape: int) -> TensorSpec:
        strides = dense_strides(shape, order if len(shape) > 1 else None)
        return TensorSpec(shape=shape, strides=strides, dtype=like.dtype, alignment=MAX_ALIGNMENT)

    sizes, taps = problem.x.shape[2:], problem.w.shape[2:]
    root = 1 / max(sum(size > 1 for size in sizes), 1)
    side = round(outputs**root)
    longest = math.ceil((_MOST_ELEMENTS / (groups * channels)) ** root)
    axes = zip(sizes, taps, problem.stride, problem.dilation, problem.padding, strict=True)
    x_sizes, y_sizes, padding = [], [], []
    for size, count, step, gap, (before, _) in axes:
        reach = (count - 1) * gap + 1
        pad = min(before, reach)
        wanted = side * step + max(reach - 1 - 2 * pad, 0)
        length = max(1 if size == 1 else min(wanted, longest), reach - 2 * pad)
        x_sizes.append(length)
        y_sizes.append((length + 2 * pad - reach) // step + 1)
        padding.append((pad, pad))
    y_shape = (_BATCH, groups * filters, *y_sizes)
    return ConvProblem(
        x=spec(problem.x, _BATCH, groups * channels, *x_sizes),
        w=spec(problem.w, groups * filters, channels, *taps),
        y=spec(problem.y, *y_shape),
        stride=problem.stride,
        padding=tuple(padding),
        dilation=problem.dilation,
        direction=problem.direction,
        groups=groups,
        bias=problem.bias and spec(problem.bias, groups * filters),
        residual=problem.residual and spec(problem.residual, *y_shape),
        activation=problem.activation,
    )
