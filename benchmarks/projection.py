"""Judges a large convolution in float64 for a fraction of the reference's arithmetic.

A convolution is linear, so a random weighted sum over its result's channels is itself a
convolution with one channel. Every element of the result enters exactly one such sum, with a
weight between 0.5 and 1.5, so no element goes unchecked.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hal_core.cli.benchmarking.operands import Operands, channels_first, error_of, expected_results
from hal_core.cli.benchmarking.shapes import Case, ConvShape, Pass
from hal_core.contract.reference import Array, relative_error

LARGE_FLOPS = 100e6
_CHUNK = 1 << 17  # elements widened at a time, so that they stay in cache


def is_projected(case: Case) -> bool:
    """Say whether `judge` projects this case, rather than running the whole reference."""
    plain = case.shape.groups == 1 and not case.activation and case.direction is not Pass.BWD_WB
    large = case.shape.flops > LARGE_FLOPS and not case.is_quantized
    return plain and large and not _is_one_large_window(case)


def _is_one_large_window(case: Case) -> bool:
    shape = case.shape
    whole = shape.x_shape[1:] == shape.w_shape[1:] and math.prod(shape.y_shape[2:]) == 1
    plain = not case.activation and case.direction is not Pass.BWD_WB
    bare = not any(map(any, shape.padding))
    return whole and plain and bare and not case.is_quantized and shape.flops > LARGE_FLOPS


def _one_window_error(case: Case, operands: Operands, result: Array) -> float:
    """Judge a kernel as large as its input exactly, a slab at a time, to spare memory."""
    first, second = (channels_first(a, case.layout) for a in (operands.first, operands.second))

    def slab(array: Array, depth: int) -> Array:
        return array[:, :, depth].reshape(len(array), -1).astype(np.float64)

    depths = range(case.shape.x_shape[2])
    if case.direction.is_forward:
        y = sum(slab(first, depth) @ slab(second, depth).T for depth in depths)
        bias = 0 if operands.bias is None else operands.bias.astype(np.float64)
        return relative_error(slab(result, 0), y + bias)
    if case.direction is Pass.BWD_D:
        gradient, other = slab(first, 0), second
    else:
        gradient, other = slab(second, 0).T, first
    return max(relative_error(slab(result, d), gradient @ slab(other, d)) for d in depths)


def judge(case: Case, operands: Operands, result: Array) -> float:
    """Return the error of a channels-first result."""
    if _is_one_large_window(case):
        return _one_window_error(case, operands, result)
    if is_projected(case):
        return projected_error(case, operands, result)
    return error_of(result, expected_results(case, operands)[0])


def projected_error(case: Case, operands: Operands, result: Array) -> float:
    """Return the relative error of the result's weighted sums over axis 1."""
    shape, rng = case.shape, np.random.default_rng(0)
    weights = rng.uniform(0.5, 1.5, result.shape[1]) * rng.choice([-1, 1], result.shape[1])
    first, second = (
        np.moveaxis(channels_first(array, case.layout), 1, -1)
        for array in (operands.first, operands.second)
    )
    taps, inputs = math.prod(shape.w_shape[2:]), shape.w_shape[1]
    sizes = [size + sum(pads) for size, pads in zip(shape.x_shape[2:], shape.padding, strict=True)]
    padded = np.zeros((shape.x_shape[0], *sizes))
    inner = (
        slice(p, p + size) for (p, _), size in zip(shape.padding, shape.x_shape[2:], strict=True)
    )
    unpadded = padded[(..., *inner)]
    if case.direction.is_forward:
        kernel = np.tensordot(weights, second.astype(np.float64), 1).reshape(taps, inputs)
        expected = np.zeros((shape.y_shape[0], *shape.y_shape[2:]))
        for window, share in zip(_windows(shape), _over_channels(first, kernel), strict=True):
            unpadded[...] = share
            expected += padded[window]
        if operands.bias is not None:
            expected += weights @ operands.bias.astype(np.float64)
    elif case.direction is Pass.BWD_D:
        kernel = _over_channels(second, weights[None]).reshape(-1, taps).T
        for window, share in zip(_windows(shape), _over_channels(first, kernel), strict=True):
            padded[window] += share
        expected = unpadded
    else:
        unpadded[...] = _over_channels(first, weights[None])[0]
        met = np.stack([padded[window] for window in _windows(shape)]).reshape(taps, -1)
        products = sum(met[:, rows] @ gradient for rows, gradient in _chunks(second))
        expected = np.transpose(products).reshape(-1, *shape.w_shape[2:])
    return relative_error(_over_channels(np.moveaxis(result, 1, -1), weights[None])[0], expected)


def _over_channels(array: Array, vectors: Array) -> Array:
    """Return each vector's product with the last axis: (vectors, *array.shape[:-1])."""
    products = np.empty((len(vectors), math.prod(array.shape[:-1])))
    for rows, chunk in _chunks(array):
        products[:, rows] = vectors @ chunk.T
    return products.reshape(len(vectors), *array.shape[:-1])


def _chunks(array: Array) -> Iterator[tuple[slice, Array]]:
    matrix = array.reshape(-1, array.shape[-1])
    step = max(1, _CHUNK // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        yield rows, matrix[rows].astype(np.float64)


def _windows(shape: ConvShape) -> Iterator[tuple[Any, ...]]:
    """Yield, for each tap, the index of all that it meets in the padded input."""
    for tap in np.ndindex(*shape.w_shape[2:]):
        axes = zip(tap, shape.y_shape[2:], shape.stride, shape.dilation, strict=True)
        yield (..., *(slice(t * gap, t * gap + (n - 1) * s + 1, s) for t, n, s, gap in axes))
