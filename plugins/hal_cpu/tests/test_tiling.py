"""Problems large enough to be cut into blocks and tiles, on machines unlike the host."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

RANDOM = np.random.default_rng(1)
LAYERS = {
    # batch, channels, filters, side, kernel, stride, groups
    "deep": (1, 640, 96, 7, 3, 1, 1),
    "few pixels": (1, 256, 256, 4, 3, 1, 1),
    "wide": (1, 32, 1100, 9, 1, 1, 1),
    "many pixels": (3, 16, 32, 41, 3, 1, 1),
    "strided": (2, 48, 64, 29, 3, 2, 1),
    "strided pointwise": (2, 300, 64, 28, 1, 2, 1),
    "large transformed weights": (2, 192, 192, 14, 3, 1, 1),
    "grouped": (2, 64, 96, 20, 3, 1, 2),
    "depthwise": (1, 330, 330, 9, 3, 1, 330),
    "strided depthwise": (3, 32, 32, 45, 3, 2, 32),
}


@pytest.fixture(params=[(1, 256 << 10), (5, 2 << 20)], ids=["1 thread", "5 threads"])
def cpu(request, open_cpu):
    return open_cpu(*request.param)


def draw(shape, channels_last=False):
    values = RANDOM.standard_normal(shape, np.float32)
    return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1) if channels_last else values


def check_every_entry(expected, operation, *arguments, **settings):
    candidates = hal.plan(operation, *arguments, **settings).candidates
    names = [each.name for each in candidates if each.name.startswith("cpu:")]
    assert names
    for name in names:
        with hal.options(entry=name):
            result = operation(*arguments, **settings).numpy()
        assert reference.relative_error(result, expected) < 1e-4, name


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_entry_convolves_in_each_direction(cpu, layer, channels_last):
    batch, channels, filters, side, kernel, stride, groups = LAYERS[layer]
    pads = [(kernel // 2, kernel // 2)] * 2
    settings = {"stride": [stride] * 2, "padding": pads, "dilation": [1, 1], "groups": groups}
    x = draw((batch, channels, side, side), channels_last)
    w, bias = draw((filters, channels // groups, kernel, kernel), channels_last), draw(filters)
    dy = draw(hal.conv_output_shape(x.shape, w.shape, **settings), channels_last)
    forward = {"residual": dy, "activation": "relu", **settings}
    check_every_entry(reference.conv(x, w, bias, **forward), hal.conv, x, w, bias, **forward)
    for name, operands in [
        ("conv_backward_data", (dy, w, x.shape)),
        ("conv_backward_weights", (x, dy, w.shape)),
    ]:
        expected = getattr(reference, name)(*operands, **settings)
        check_every_entry(expected, getattr(hal, name), *operands, **settings)


@pytest.mark.parametrize("order", ["CC", "CF", "FC"])
@pytest.mark.parametrize("sizes", [(1, 700, 1000), (530, 300, 530), (1100, 40, 1)], ids=str)
def test_each_entry_multiplies_matrices_in_either_order(cpu, sizes, order):
    a, b = (np.asarray(draw(sizes[at : at + 2]), order=order[at]) for at in (0, 1))
    bias = draw(sizes[2])
    check_every_entry(reference.matmul(a, b, bias), hal.matmul, a, b, bias)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_over_many_blocks_matches_the_reference(cpu, axis):
    x = draw((3, 1100, 150))
    check_every_entry(reference.softmax(x, axis), hal.softmax, x, axis=axis)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 18), ("float64", 40)])
def test_log_softmax_keeps_the_top_classs_tiny_logarithm(dtype, gap, axis):
    x = np.array([[0, -gap, -gap], [-gap, 0, 0]], dtype)
    y = hal.log_softmax(x if axis else x.T.copy(), axis=axis).numpy()
    assert y[0, 0] == pytest.approx(-np.log1p(2 * np.exp(-gap)), rel=1e-5, abs=0)
    assert y[1, 1] == pytest.approx(-np.log(2))


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 0, 1), (1, 2, 0), (2, 1, 0)], ids=str)
def test_large_transposed_copies_equal_numpys(cpu, order):
    x = draw((3, 301, 270)).transpose(order)[:, ::-1]
    assert np.array_equal(hal.copy(x, order="C").numpy(), x)


@pytest.mark.parametrize("channels_last", [False, True])
def test_padding_too_wide_for_32_bit_coordinates_leaves_the_centre_tap(channels_last):
    x, w = draw((2, 16, 5, 9), channels_last), draw((16, 16, 3, 3), channels_last)
    expected = np.einsum("nchw,oc->nohw", x.astype(np.float64), w[:, :, 1, 1])
    check_every_entry(expected, hal.conv, x, w, dilation=1 << 20, padding=1 << 20)


@pytest.mark.parametrize(("depth", "columns"), [(2**23 + 5, 1), (1089 * 256 + 7, 16)])
def test_a_very_deep_sum_keeps_its_precision(depth, columns):
    a, b = np.broadcast_to(np.float32(0.1), (2, depth)), np.ones((depth, columns), np.float32)
    bias = np.full(columns, 1000, np.float32)
    expected = np.full((2, columns), float(a[0, 0]) * depth + 1000)
    check_every_entry(expected, hal.matmul, a, b, bias)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_data_gradient_of_a_huge_window_matches_the_reference(channels_last):
    pads = [(1, 2), (0, 3)]
    settings = {"stride": [2, 3], "padding": pads, "dilation": [1, 2], "groups": 2, "flip": True}
    w, x_shape = draw((6, 2, 20, 15), channels_last), (3, 4, 22, 31)
    dy = draw(hal.conv_output_shape(x_shape, w.shape, **settings), channels_last)
    expected = reference.conv_backward_data(dy, w, x_shape, **settings)
    check_every_entry(expected, hal.conv_backward_data, dy, w, x_shape, **settings)


def test_staged_images_are_convolved_a_few_at_a_time(cpu):
    x, w = draw((7, 16, 100, 100)), draw((16, 16, 3, 3))
    settings = {"stride": [1, 1], "padding": [(1, 1)] * 2, "dilation": [1, 1]}
    with hal.options(entry="cpu:winograd"):
        assert hal.plan(hal.conv, x, w, **settings).workspace_bytes < x.nbytes * 2
        y = hal.conv(x, w, **settings).numpy()
    assert reference.relative_error(y, reference.conv(x, w, **settings)) < 1e-4


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layer", [name for name in LAYERS if "depthwise" not in name])
def test_the_workspace_does_not_grow_with_the_batch(cpu, layer, channels_last):
    _, channels, filters, side, kernel, stride, groups = LAYERS[layer]
    settings = {"stride": stride, "padding": kernel // 2, "groups": groups}
    w = draw((filters, channels // groups, kernel, kernel), channels_last)

    def workspaces(batch):
        x = draw((batch, channels, side, side), channels_last)
        dy = draw(hal.conv_output_shape(x.shape, w.shape, **settings), channels_last)
        return [
            hal.plan(hal.conv, x, w, **settings).workspace_bytes,
            hal.Conv(w, **settings).plan(x).workspace_bytes,
            hal.plan(hal.conv_backward_data, dy, w, x.shape, **settings).workspace_bytes,
            hal.plan(hal.conv_backward_weights, x, dy, w.shape, **settings).workspace_bytes,
        ]

    assert workspaces(1) == workspaces(10)


@pytest.mark.parametrize("window", [(5, 5), (1, 3), (3, 1), (1, 5), (1, 7), (7, 1)])
def test_winograd_takes_other_windows_in_each_direction(open_cpu, window):
    open_cpu(threads=3)
    random = np.random.default_rng(0)
    x = np.moveaxis(random.standard_normal((2, 19, 22, 32), "float32"), -1, 1)
    w = random.standard_normal((48, 32, *window), "float32")
    padding = [(taps // 2, taps // 3) for taps in window]
    settings = {"stride": [1, 1], "padding": padding, "dilation": [1, 1], "groups": 1}
    expected = reference.conv(x, w, **settings)
    dy = np.moveaxis(np.moveaxis(expected, 1, -1).astype("float32", order="C"), -1, 1)
    with hal.options(entry="cpu:winograd"):
        y = hal.conv(x, w, **settings)
        dx = hal.conv_backward_data(dy, w, x.shape, **settings)
        dw = hal.conv_backward_weights(x, dy, w.shape, **settings)
    for result, right in (
        (y, expected),
        (dx, reference.conv_backward_data(dy, w, x.shape, **settings)),
        (dw, reference.conv_backward_weights(x, dy, w.shape, **settings)),
    ):
        assert reference.relative_error(result.numpy(), right) < 3e-5
