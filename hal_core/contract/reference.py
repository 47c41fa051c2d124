"""What each operation means, in plain float64 NumPy. It is the judge of every entry, not one.

Axes are channels-first, and geometry is given in full, as in the problems. This module loads
NumPy, so it is imported by its own name and not through `hal_core.contract`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hal_core.contract.problems import (
    Activation,
    ConvProblem,
    Direction,
    ElementwiseKind,
    ElementwiseProblem,
    MatmulProblem,
    PoolKind,
    PoolProblem,
    Problem,
    SoftmaxProblem,
)

Array: TypeAlias = NDArray[Any]
Sizes: TypeAlias = Sequence[int]
Padding: TypeAlias = Sequence[tuple[int, int]]

TOLERANCE = {"float64": 1e-11, "float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
"""The greatest `relative_error` of one operation whose output has this type."""
REDUCED_PRECISION_TOLERANCE = 5e-3
"""The same for an entry that rounds float32 operands."""


def relative_error(result: Array, expected: Array) -> float:
    """Return the greatest difference over the greatest expected magnitude.

    It is infinite if the shapes differ, or if NaN or an infinity is not where it is expected.
    """
    result, expected = _wide(result), _wide(expected)
    if result.shape != expected.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
            return math.inf
        result, expected = result[finite], expected[finite]
    difference = float(np.abs(result - expected).max(initial=0))
    if math.isnan(difference):
        return math.inf
    return difference / (float(np.abs(expected).max(initial=0)) or 1.0)


def activate(x: Array, activation: Activation | str | None) -> Array:
    """Apply an activation; None leaves the values as they are."""
    x = _wide(x)
    if activation is None:
        return x
    with np.errstate(all="ignore"):
        match Activation(activation):
            case Activation.RELU:
                result = np.maximum(x, 0)
            case Activation.RELU6:
                result = np.clip(x, 0, 6)
            case Activation.SIGMOID:
                result = 1 / (1 + np.exp(-x))
            case Activation.TANH:
                result = np.tanh(x)
            case Activation.SILU:
                result = x / (1 + np.exp(-x))
            case Activation.GELU:
                result = x / 2 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
            case Activation.HARDSWISH:
                result = x * np.clip(x + 3, 0, 6) / 6
    return np.asarray(result)


def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    flip: bool = False,
    residual: Array | None = None,
    activation: Activation | str | None = None,
) -> Array:
    """Return `activation(conv(x, w) + bias + residual)`."""
    padded, w = _pad(_wide(x), padding), _wide(_flipped(w, flip))
    sizes = [
        (size - (taps - 1) * gap - 1) // step + 1
        for size, taps, gap, step in zip(
            padded.shape[2:], w.shape[2:], dilation, stride, strict=True
        )
    ]
    y = np.zeros((x.shape[0], w.shape[0], *sizes))
    if _has_more_taps(w.shape, y.shape):
        for place, window in _taps(sizes, w.shape[2:], dilation, stride):
            sums = _rows(w, groups) @ _grouped(padded[window], groups).reshape(
                len(y), groups, -1, 1
            )
            y[place] = sums.reshape(y.shape[:2])
    else:
        for tap, window in _taps(w.shape[2:], sizes, stride, dilation):
            y += (_filters(w[tap], groups) @ _grouped(padded[window], groups)).reshape(y.shape)
    if bias is not None:
        y += _wide(bias).reshape(-1, *[1] * len(sizes))
    if residual is not None:
        y += _wide(residual)
    return activate(y, activation)


def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Sizes,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """Return the gradient of a convolution with respect to its input."""
    padded, w = _pad(np.zeros(x_shape), padding), _wide(_flipped(w, flip))
    if _has_more_taps(w.shape, dy.shape):
        for place, window in _taps(dy.shape[2:], w.shape[2:], dilation, stride):
            share = _wide(dy[place]).reshape(len(dy), groups, 1, -1) @ _rows(w, groups)
            padded[window] += share.reshape(padded[window].shape)
    else:
        gradient = _grouped(_wide(dy), groups)
        for tap, window in _taps(w.shape[2:], dy.shape[2:], stride, dilation):
            share = _filters(w[tap], groups).swapaxes(1, 2) @ gradient
            padded[window] += share.reshape(padded[window].shape)
    inner = [
        slice(before, before + size) for (before, _), size in zip(padding, x_shape[2:], strict=True)
    ]
    return padded[(slice(None), slice(None), *inner)]


def conv_backward_weights(
    x: Array,
    dy: Array,
    w_shape: Sizes,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int = 1,
    flip: bool = False,
) -> Array:
    """Return the gradient of a convolution with respect to its weights."""
    padded, gradient = _pad(_wide(x), padding), _grouped(_wide(dy), groups)
    dw = np.zeros(w_shape)
    if _has_more_taps(w_shape, dy.shape):
        for place, window in _taps(dy.shape[2:], w_shape[2:], dilation, stride):
            met = padded[window].reshape(len(x), groups, -1).swapaxes(0, 1)
            dw += (_wide(dy[place]).T.reshape(groups, -1, len(x)) @ met).reshape(w_shape)
    else:
        for tap, window in _taps(w_shape[2:], dy.shape[2:], stride, dilation):
            products = gradient @ _grouped(padded[window], groups).swapaxes(2, 3)
            dw[tap] = products.sum(axis=0).reshape(w_shape[:2])
    return _flipped(dw, flip)


def softmax(x: Array, axis: int = -1, *, log: bool = False) -> Array:
    """Return softmax, or its logarithm."""
    x = _wide(x)
    with np.errstate(all="ignore"):
        shifted = x - x.max(axis, keepdims=True)
        terms = np.exp(shifted)
        if not log:
            return np.asarray(terms / terms.sum(axis, keepdims=True))
        # One peak's term of 1 is left out, or it would swamp a near-certain class's small result.
        peaks = shifted == 0
        ties = peaks.sum(axis, keepdims=True) - 1
        return np.asarray(
            shifted - np.log1p(np.where(peaks, 0, terms).sum(axis, keepdims=True) + ties)
        )


def softmax_backward(y: Array, dy: Array, axis: int = -1, *, log: bool = False) -> Array:
    """Return the gradient of softmax's input, from its result `y`."""
    y, dy = _wide(y), _wide(dy)
    if log:
        return np.asarray(dy - np.exp(y) * dy.sum(axis, keepdims=True))
    return np.asarray(y * (dy - (dy * y).sum(axis, keepdims=True)))


def pool(
    x: Array,
    kind: PoolKind | str,
    sizes: Sizes,
    *,
    window: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    count_padding: bool = False,
) -> Array:
    """Return max or average pooling, with an output of the spatial `sizes` given."""
    overhang = [(0, step) for step in stride]  # room for ceil_mode's last windows
    windows = [index for _, index in _taps(window, sizes, stride, dilation)]
    if PoolKind(kind) is PoolKind.MAX:
        padded = _pad(_pad(_wide(x), padding, -np.inf), overhang, -np.inf)
        y = np.array(padded[windows[0]])
        for index in windows:
            np.maximum(y, padded[index], out=y)
        return y
    padded = _pad(_pad(_wide(x), padding), overhang)
    counted = _pad(_pad(np.ones((1, 1, *x.shape[2:])), padding, float(count_padding)), overhang)
    return np.asarray(sum(padded[i] for i in windows) / sum(counted[i] for i in windows))


def matmul(
    a: Array, b: Array, bias: Array | None = None, *, activation: Activation | str | None = None
) -> Array:
    """Return `activation(a @ b + bias)`."""
    y = _wide(a) @ _wide(b)
    return activate(y if bias is None else y + _wide(bias), activation)


def solve(problem: Problem, inputs: Sequence[Any]) -> Array:
    """Return a problem's output, given an array or None for each of its operands but the last.

    The result is float64, except that a copy keeps its input's type.
    """
    with np.errstate(all="ignore"):
        match problem:
            case ConvProblem():
                return _solve_conv(problem, inputs)
            case SoftmaxProblem(dy=None):
                return softmax(inputs[0], 1, log=problem.log)
            case SoftmaxProblem():
                return softmax_backward(inputs[0], inputs[1], 1, log=problem.log)
            case PoolProblem():
                return pool(
                    inputs[0],
                    problem.kind,
                    problem.y.shape[2:],
                    window=problem.window,
                    stride=problem.stride,
                    padding=problem.padding,
                    dilation=problem.dilation,
                    count_padding=problem.count_padding,
                )
            case MatmulProblem():
                return matmul(inputs[0], inputs[1], inputs[2], activation=problem.activation)
            case ElementwiseProblem():
                return _solve_elementwise(problem, inputs)
    raise TypeError(f"There is no reference for {type(problem).__name__}.")


def _solve_conv(problem: ConvProblem, inputs: Sequence[Any]) -> Array:
    names = ("stride", "padding", "dilation", "groups", "flip")
    geometry = {name: getattr(problem, name) for name in names}
    if problem.direction is Direction.BACKWARD_DATA:
        return conv_backward_data(inputs[0], inputs[1], problem.x.shape, **geometry)
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        return conv_backward_weights(inputs[0], inputs[1], problem.w.shape, **geometry)
    x, w, bias, residual = inputs
    return conv(x, w, bias, residual=residual, activation=problem.activation, **geometry)


def _solve_elementwise(problem: ElementwiseProblem, inputs: Sequence[Any]) -> Array:
    a, b = inputs
    if problem.kind is ElementwiseKind.COPY:
        return np.array(a)
    if problem.kind is ElementwiseKind.ACTIVATE:
        return activate(a, problem.activation)
    other = _wide(problem.scalar if b is None else b)
    return _wide(a) + other if problem.kind is ElementwiseKind.ADD else _wide(a) * other


def _wide(array: Any) -> Array:
    return np.asarray(array).astype(np.float64, copy=False)


def _pad(x: Array, padding: Padding, value: float = 0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *padding], constant_values=value)


def _flipped(w: Array, flip: bool) -> Array:
    return np.flip(w, tuple(range(2, w.ndim))) if flip else w


def _taps(
    kernel: Sizes, sizes: Sizes, stride: Sizes, dilation: Sizes
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """Yield the index of each tap in the weights, and of all that it meets in the padded input."""
    for tap in np.ndindex(*kernel):
        met = (
            slice(place * gap, place * gap + (size - 1) * step + 1, step)
            for place, size, step, gap in zip(tap, sizes, stride, dilation, strict=True)
        )
        yield (..., *tap), (..., *met)


def _has_more_taps(w_shape: Sizes, y_shape: Sizes) -> bool:
    """Say whether a loop over the output's places is shorter than one over the kernel's.

    The two are mirror images, so `_taps` serves both, with stride and dilation exchanged.
    """
    return y_shape[0] > 0 and math.prod(w_shape[2:]) > math.prod(y_shape[2:])


def _rows(w: Array, groups: int) -> Array:
    """(O, C / groups, ...) as (groups, O / groups, all else)."""
    return w.reshape(groups, len(w) // groups, -1)


def _grouped(x: Array, groups: int) -> Array:
    """(N, C, ...) as (N, groups, C / groups, places)."""
    shape = (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return np.ascontiguousarray(x).reshape(shape)


def _filters(tap: Array, groups: int) -> Array:
    """(O, C / groups) as (groups, O / groups, C / groups)."""
    return np.ascontiguousarray(tap).reshape(groups, -1, tap.shape[1])
