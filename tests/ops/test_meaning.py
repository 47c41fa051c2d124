"""The front end's own work: spellings, shapes, memory order and empty cases."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("geometry", "sizes"),
    [
        ({}, (8, 6)),
        ({"padding": "VALID", "stride": [2, 3]}, (4, 2)),
        ({"padding": (1, 2), "dilation": 2}, (8, 7)),
        ({"padding": ((0, 3), (1, 0))}, (11, 7)),
        ({"padding": "same", "stride": np.int64(3)}, (4, 3)),
    ],
)
def test_output_shapes(geometry, sizes):
    assert hal.conv_output_shape((2, 6, 10, 9), (4, 3, 3, 4), groups=2, **geometry) == (
        2,
        4,
        *sizes,
    )
    last = hal.conv_output_shape((2, 10, 9, 6), (4, 3, 4, 3), groups=2, layout="nhwc", **geometry)
    assert last == (2, *sizes, 4)


def test_same_lower_puts_the_extra_padding_first(dev):
    x, w = dev.tensor([[[1.0, 2, 3, 4]]]), dev.tensor([[[1.0, 1]]])
    assert hal.conv(x, w, padding="same").numpy().ravel().tolist() == [3, 5, 7, 4]
    assert hal.conv(x, w, padding="same_lower").numpy().ravel().tolist() == [1, 3, 5, 7]
    assert hal.conv(x, w, padding=(1, 0)).numpy().ravel().tolist() == [1, 3, 5, 7]


def test_the_output_lies_in_memory_as_the_input_does(sim):
    first, w = sim.zeros((2, 4, 5, 6)), sim.zeros((8, 4, 1, 1))
    last = sim.zeros((2, 5, 6, 4)).transpose(0, 3, 1, 2)
    assert hal.conv(first, w).strides == (960, 120, 24, 4)
    assert hal.conv(last, w).strides == hal.conv(last[:, :, ::-1], w).strides == (960, 4, 192, 32)
    viewed = hal.conv(first.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), layout="NHWC")
    assert viewed.strides == (960, 24, 4, 120)
    for result in (
        hal.softmax(last, 1),
        hal.add(last, first),
        hal.copy(last),
        hal.max_pool(last, 1),
    ):
        assert result.strides == last.strides
    assert hal.copy(last, order="C").strides == first.strides


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 5, 3), (3,)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((2, 5, 3), (1, 1, 3, 2)),
        ((2, 0), (0, 3)),
        ((0, 2, 3), (3, 4)),
    ],
)
def test_matmul_follows_numpy(dev, a, b):
    a, b = random.standard_normal(a), random.standard_normal(b)
    bias = random.standard_normal(b.shape[-1] if b.ndim > 1 else 1)
    expected = np.maximum(a @ b + (bias if b.ndim > 1 else bias[0]), 0)
    result = hal.matmul(dev.tensor(a), dev.tensor(b), dev.tensor(bias), activation="relu")
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-12, strict=True)


def test_an_empty_batch_has_a_zero_gradient(dev):
    x, dy = dev.empty((0, 2, 5)), dev.empty((0, 3, 3))
    out = dev.tensor(np.full((3, 2, 6), np.nan, "float32"))
    hal.conv_backward_weights(x, dy, (3, 2, 3), out=out[..., ::2])
    assert not out.numpy()[..., ::2].any() and np.isnan(out.numpy()[..., 1::2]).all()
    assert hal.conv(x, dev.empty((3, 2, 3))).shape == (0, 3, 3)


def test_numbers_keep_their_sign_and_kind(dev):
    one = dev.tensor([1.0])
    results = [
        hal.multiply(one, b).numpy()[0] for b in (0.0, -0.0, 2, np.float32(0.5), float("nan"))
    ]
    assert list(map(repr, map(float, results))) == ["0.0", "-0.0", "2.0", "0.5", "nan"]


def test_a_layer_keeps_the_weights_that_it_was_given(dev):
    w, bias, padding = dev.tensor(np.ones((1, 1, 2))), dev.tensor([10.0]), [0]
    layer = hal.Conv(w, bias, padding=padding)
    w.copy_from(np.zeros((1, 1, 2)))
    bias.copy_from([0.0])
    padding[0] = 5
    assert layer(dev.tensor([[[1.0, 2, 3]]])).numpy().tolist() == [[[13, 15]]]


def test_a_layer_snapshots_an_array_before_it_returns():
    w = np.ones((1, 1, 2))
    with hal.device("cpu").stream():
        layer = hal.Conv(w)
        w[:] = 0
        assert layer(np.ones((1, 1, 2))).numpy().item() == 2


def test_options_nest_and_are_restored():
    with hal.options(deterministic=True, workspace_limit="1MiB"):
        with hal.options(workspace_limit=None, tune=True):
            assert hal.current_options() == hal.Options(deterministic=True, tune=True)
        assert hal.current_options() == hal.Options(deterministic=True, workspace_limit=1 << 20)
    assert hal.current_options() == hal.Options()


@pytest.mark.parametrize("taps", [(70, 70), (1500, 1500)])
def test_a_window_with_far_more_taps_than_outputs_is_right_in_every_direction(dev, taps):
    geometry = {"stride": (2, 1), "padding": ((1, 2), (0, 0)), "dilation": (1, 2), "flip": True}
    x = random.standard_normal((1, 2, taps[0], 2 * taps[1]), "float32")
    w, bias = random.standard_normal((2, 2, *taps), "float32"), np.float32([3, 4])
    dy = random.standard_normal((1, 2, 2, 2), "float32")
    on_x, on_w, on_bias, on_dy = map(dev.tensor, (x, w, bias, dy))
    for result, expected in [
        (hal.conv(on_x, on_w, on_bias, **geometry), reference.conv(x, w, bias, **geometry)),
        (
            hal.conv_backward_data(on_dy, on_w, x.shape, **geometry),
            reference.conv_backward_data(dy, w, x.shape, **geometry),
        ),
        (
            hal.conv_backward_weights(on_x, on_dy, w.shape, **geometry),
            reference.conv_backward_weights(x, dy, w.shape, **geometry),
        ),
    ]:
        assert reference.relative_error(result.numpy(), expected) < 1e-4
