"""8-bit integers, against NumPy's integer arithmetic."""

import itertools

import numpy as np
import pytest

import hal_core as hal
from hal_core import ArgumentError, Quantization

RANDOM = np.random.default_rng(0)
X, W = np.ones((2, 3), "uint8"), np.ones((4, 3), "int8")


def whole_range(dtype, *shape):
    return RANDOM.integers(0, 256, shape, "uint8").view(dtype)


def test_quantizing_rounds_ties_to_even_and_saturates(dev):
    x = dev.tensor(np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -np.inf, np.nan, 122.6]) * 3)
    assert hal.quantize(x, 3, 5).numpy().tolist() == [5, 7, 7, 5, 3, 127, -128, 0, 127]


def test_scales_and_zero_points_may_lie_along_an_axis(dev):
    q, scales, zeros = whole_range("uint8", 2, 3, 4), [0.5, 2, 0.1], np.uint8([0, 255, 9])
    real = hal.dequantize(dev.tensor(q), scales, dev.tensor(zeros), axis=-2)
    expected = (np.float32(q) - zeros[:, None]) * np.float32(scales)[:, None]
    assert np.array_equal(real.numpy(), expected)
    assert np.array_equal(hal.quantize(real, scales, zeros, dtype="uint8", axis=1).numpy(), q)


def test_pairs_of_products_do_not_saturate_in_16_bits(dev):
    y = hal.matmul(dev.tensor(np.uint8([[250, 250]])), dev.tensor(np.int8([[120], [120]])))
    assert y.dtype == np.int32
    assert y.numpy().tolist() == [[60000]]


def test_padding_is_the_zero_point(dev):
    x, w = dev.tensor(np.uint8([[[101, 102, 103]]])), dev.tensor(np.int8([[[1, 1, 1]]]))
    y = hal.conv(x, w, padding=1, quantization=Quantization(x_zero=100))
    assert y.numpy().tolist() == [[[3, 6, 5]]]


@pytest.mark.parametrize("entry", [None, "core:decomposition"])
def test_the_longest_sums_of_extreme_values_are_exact_and_longer_ones_are_refused(dev, entry):
    for x_type, w_type, x_zero, w_zero, most in [
        ("uint8", "int8", 0, 0, 65793),
        ("int8", "int8", 0, 0, 131071),
        ("int8", "uint8", 127, 255, 33025),
    ]:
        x, w = (np.tile([[t.min], [t.max]], most + 1) for t in map(np.iinfo, (x_type, w_type)))
        on_x, on_w = dev.tensor(x, x_type), dev.tensor(w, w_type)
        zeros = Quantization(x_zero=x_zero, w_zero=w_zero)
        with hal.options(entry=entry):
            y = hal.linear(on_x[:, 1:], on_w[:, 1:], quantization=zeros)
        assert np.array_equal(y.numpy(), (x[:, 1:] - x_zero) @ (w[:, 1:] - w_zero).T)
        with pytest.raises(ArgumentError, match=f"{most + 1} terms.*than {most} could overflow"):
            hal.linear(on_x, on_w, quantization=zeros)


def test_the_decomposition_never_convolves_by_a_transform():
    x, w = whole_range("uint8", 1, 28, 28, 64), whole_range("int8", 64, 3, 3, 64)
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x), (3, 3), (1, 2))
    with hal.options(entry="core:decomposition"):
        y = hal.conv(x, w, layout="channels_last")
    assert np.array_equal(y.numpy(), np.tensordot(windows, w, [(4, 5, 3), (1, 2, 3)]))


def test_a_layer_keeps_a_snapshot_of_its_scales_and_takes_either_type(dev):
    w, w_zero, bias = whole_range("int8", 5, 9), np.arange(5), np.int32([7, -7, 0, 900, 1])
    w_scale, x_scale = np.float32([1, 2, 4, 8, 16]), dev.tensor(np.float32(0.25))
    scales = Quantization(x_scale, 3, w_scale, w_zero, residual_scale=0.5, residual_zero=2)
    layer = hal.Linear(dev.tensor(w), dev.tensor(bias), quantization=scales)
    factors = w_scale / 4
    w_scale[:] = 1
    x_scale.copy_from(np.float32(99))
    for dtype in ("int8", "uint8"):
        x, residual = whole_range(dtype, 4, 9), whole_range(dtype, 4, 5)
        expected = ((np.int64(x) - 3) @ (w - w_zero[:, None]).T + bias) * factors
        y = layer(dev.tensor(x), dev.tensor(residual))
        assert np.array_equal(y.numpy(), expected + (residual - 2.0) / 2)


def test_a_convolution_layer_quantizes_its_result(dev):
    scales = Quantization(0.5, 10, [1, 4], 0, y_scale=2, y_zero=100, y_dtype="uint8")
    w, bias = dev.tensor(np.int8([[[1, -1]], [[1, 1]]])), dev.tensor(np.float32([1, -4]))
    layer = hal.Conv(w, bias, activation="relu", quantization=scales)
    x = dev.tensor(np.uint8([[[20, 10, 11, 255]]]))
    assert layer(x).numpy().tolist() == [[[103, 100, 100], [108, 100, 255]]]
    assert layer.plan(x).problem.packs_once


def test_products_follow_numpys_rules_for_vectors_batches_and_empty_axes(sim):
    lefts, rights = [(3,), (2, 1, 4, 3), (0, 3)], [(3,), (3, 5), (6, 3, 1)]
    for a, b in [*itertools.product(lefts, rights), ((2, 0), (0, 3))]:
        a, b = whole_range("int8", *a), whole_range("uint8", *b)
        y = hal.matmul(sim.tensor(a), sim.tensor(b), quantization=Quantization(1, -4, 2, 200))
        assert np.array_equal(y.numpy(), (a + 4.0) @ (b - 200.0) * 2)
    x, w, bias = sim.empty((2, 0), "int8"), sim.empty((2, 0), "int8"), sim.tensor(np.int32([4, 5]))
    assert hal.linear(x, w, bias).numpy().tolist() == [[4, 5], [4, 5]]


def test_padding_never_wins_a_maximum_of_integers(dev):
    x = dev.tensor(np.int8([[[-128, -5, 127, -7]]]))
    assert hal.max_pool(x, 2, padding=1).numpy().tolist() == [[[-128, 127, -7]]]


def test_tuning_takes_scales_that_are_numbers(sim):
    scales = Quantization(0.5, 3, 0.5, y_scale=1)
    with hal.options(tune=True):
        plan = hal.plan(hal.linear, sim.tensor(X), sim.tensor(W), quantization=scales)
    assert "fastest of those timed" in plan.reason
    assert not any(candidate.excluded for candidate in plan.candidates)


@pytest.mark.parametrize("scale", [0, -1.0, np.nan, np.inf, 1e-60, 1e60, [1, 0]])
def test_a_scale_must_be_positive_and_finite(scale):
    for call in (
        lambda: Quantization(w_scale=scale),
        lambda: hal.quantize(np.float32([1, 2]), scale, axis=0),
        lambda: hal.dequantize(X, scale, axis=0),
    ):
        with pytest.raises(ArgumentError, match="must be positive and finite"):
            call()


def linear(x=X, bias=None, residual=None, activation=None, **scales):
    quantization = Quantization(**scales)
    return hal.linear(
        x, W, bias, residual=residual, activation=activation, quantization=quantization
    )


MISTAKES = {
    "x_zero is 256, but .* uint8 .* 0 to 255": lambda: linear(x_zero=256),
    "w_zero holds 128, but .* -128 to 127": lambda: linear(w_zero=[0, 0, 0, 128]),
    "y_zero is 128": lambda: linear(x_scale=1, w_scale=1, y_scale=1, y_zero=128),
    "zero_point is -1": lambda: hal.quantize(np.float32([1]), 1, -1, dtype="uint8"),
    "x_zero is 1.5, but must be an integer": lambda: linear(x_zero=1.5),
    "x_zero is int8, but must be uint8": lambda: linear(x_zero=hal.copy(W[0, :1])),
    "x_scale is 'big'": lambda: linear(x_scale="big"),
    "x_scale needs w_scale": lambda: linear(x_scale=1),
    "y_zero needs y_scale": lambda: linear(y_zero=1),
    "an activation needs x_scale": lambda: linear(activation="relu"),
    "a float32 bias needs x_scale": lambda: linear(bias=np.ones(4, "float32")),
    "needs residual_scale": lambda: linear(residual=np.ones((2, 4), "int8"), x_scale=1, w_scale=1),
    "each of the 4 output channels": lambda: linear(x_scale=1, w_scale=[1, 2]),
    "x is float32, but must be int8 or uint8": lambda: linear(np.float32(X)),
    "y_dtype is int32": lambda: linear(y_dtype="int32"),
    "one for each place along `axis`": lambda: hal.dequantize(X, [1, 2]),
    "must be a `hal.Quantization`": lambda: hal.matmul(X, W.T, quantization=0.5),
    "Linear: w_zero is 200": lambda: hal.Linear(W, quantization=Quantization(w_zero=200)),
    "Conv: w is float32": lambda: hal.Conv(np.ones((1, 1, 1), "f"), quantization=Quantization()),
    "x is uint8, but must be float16": lambda: hal.avg_pool(X[None], 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(ArgumentError, match=message):
        MISTAKES[message]()
