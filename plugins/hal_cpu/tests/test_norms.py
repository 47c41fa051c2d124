"""Norms of data on which a careless variance fails."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

RANDOM = np.random.default_rng(3)


def standardised(groups):
    """Normalise the last axis, exactly enough: subtracting a nearby number rounds nothing."""
    distance = groups.astype(np.float64) - groups[..., -1:]
    return (distance - distance.mean(-1, keepdims=True)) / distance.std(-1, keepdims=True)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["channels first", "channels last"])
@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "tolerance"),
    [("float32", 3e6, 1, 1e-6), ("float32", 0, 1e30, 1e-6), ("float64", 1e14, 1, 1e-14)],
)
def test_group_norm_neither_cancels_nor_overflows(open_cpu, order, dtype, mean, spread, tolerance):
    open_cpu(threads=3)
    x = (RANDOM.standard_normal((2, 200, 301)) * spread + mean).astype(dtype)
    weight, bias = RANDOM.standard_normal((2, 200, 1)).astype(dtype)
    expected = standardised(x.reshape(2, 20, -1)).reshape(x.shape) * weight + bias
    laid = x.transpose(order).copy().transpose(order)
    y = hal.group_norm(laid, 20, weight[:, 0], bias[:, 0], eps=0).numpy()
    assert reference.relative_error(y, expected) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
def test_a_long_row_that_starts_with_an_outlier_keeps_its_precision(dtype, tolerance):
    x = RANDOM.standard_normal((1, 1_000_003)).astype(dtype)
    x[0, 0] = 1e4
    assert reference.relative_error(hal.layer_norm(x, eps=0).numpy(), standardised(x)) < tolerance


def test_nan_and_infinity_spoil_only_their_own_rows():
    x = np.float32([[1, np.nan, 2], [-1, 0, 1], [np.inf, 1, 2], [0, 0, -np.inf]])
    y = hal.layer_norm(x, eps=1 / 3).numpy()
    assert np.isnan(y[[0, 2, 3]]).all()
    assert y[1] == pytest.approx([-1, 0, 1])
