"""Every entry of the products of 8-bit integers, beside NumPy."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

pytestmark = pytest.mark.gpu

LAYERS = {
    # batch, side, channels, filters, taps, stride, groups; the kernel that must take it
    "split": ((1, 7, 272, 72, 3, 1, 1), "split"),
    "large": ((9, 45, 48, 184, 3, 1, 1), "tiled"),
    "deep": ((7, 31, 96, 248, 3, 1, 1), "tiled"),
    "pointwise": ((5, 47, 80, 264, 1, 1, 1), "tiled"),
    "strided": ((2, 15, 16, 40, 1, 2, 1), "tiled"),
    "stem": ((2, 37, 3, 40, 7, 2, 1), "few_channels"),
    "depthwise": ((2, 14, 24, 24, 3, 1, 24), "depthwise"),
    "odd depthwise": ((2, 9, 7, 7, 5, 2, 7), "depthwise"),
    "odd pointwise": ((3, 2, 37, 10, 1, 1, 1), "dots"),
}


def anything(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def results_of_each_entry(gpu, operation, *args, **options):
    args = [gpu.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    names = [c.name for c in hal.plan(operation, *args, **options).candidates]
    results = {}
    for name in (name for name in names if name.startswith("cuda:")):
        with hal.options(entry=name):
            results[name] = operation(*args, **options).numpy()
    return results


def layer(gpu, name, x_type, w_type, x_zero, w_zero):
    """Return x, w, the geometry and the exact sums, all channels last."""
    (batch, side, channels, filters, taps, stride, groups), kernel = LAYERS[name]
    if gpu.info.capability < {"split": (9, 0), "depthwise": (), "dots": ()}.get(kernel, (8, 0)):
        pytest.skip("this GPU is too old for that kernel")
    x = anything(x_type, batch, side, side, channels)
    w = anything(w_type, filters, taps, taps, channels // groups)
    geometry = {"stride": (stride,) * 2, "padding": ((taps // 2,) * 2,) * 2, "dilation": (1, 1)}
    geometry["groups"] = groups
    centred = x.astype(int) - x_zero, w.astype(int) - np.reshape(w_zero, (-1, 1, 1, 1))
    sums = reference.conv(*(np.moveaxis(each, -1, 1) for each in centred), **geometry)
    return x, w, geometry | {"layout": "channels_last"}, np.moveaxis(sums, 1, -1)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("x_type", "w_type", "x_zero", "has_w_zero"),
    [("int8", "int8", 0, False), ("uint8", "int8", 131, False), ("int8", "uint8", -7, True)],
)
def test_the_sums_are_exact(gpu, name, x_type, w_type, x_zero, has_w_zero):
    w_zero = anything(w_type, LAYERS[name][0][3]) if has_w_zero else 0
    x, w, geometry, sums = layer(gpu, name, x_type, w_type, x_zero, w_zero)
    bias, zeros = anything("int16", len(w)).astype("int32"), {"x_zero": x_zero, "w_zero": w_zero}
    results = results_of_each_entry(
        gpu, hal.conv, x, w, bias, quantization=hal.Quantization(**zeros), **geometry
    )
    assert any(LAYERS[name][1] in entry for entry in results)
    assert [entry for entry, y in results.items() if not np.array_equal(y, sums + bias)] == []


@pytest.mark.parametrize("name", ["split", "pointwise", "stem", "depthwise", "odd pointwise"])
@pytest.mark.parametrize(
    ("dtype", "y_zero", "activation"),
    [("uint8", 0, "relu"), ("int8", -9, "relu"), ("uint8", 99, "silu"), ("float32", 0, "relu")],
)
def test_the_whole_epilogue_is_fused(gpu, name, dtype, y_zero, activation):
    x, w, geometry, sums = layer(gpu, name, "uint8", "int8", 120, 0)
    random = np.random.default_rng(0)
    w_scale = (random.uniform(1, 2, len(w)) / sums.std()).astype("float32")
    bias, residual = random.standard_normal(len(w), "float32"), anything("int8", *sums.shape)
    real = reference.activate(sums * 0.5 * w_scale + bias + (residual + 3.0) / 64, activation)
    on_gpu = {"x_scale": np.float32(0.5), "x_zero": np.uint8(120)}
    given = {name: gpu.tensor(np.asarray(value)) for name, value in on_gpu.items()}
    given |= {"w_scale": w_scale, "residual_scale": 1 / 64, "residual_zero": -3}
    if dtype != "float32":
        given |= {"y_scale": 0.013, "y_zero": y_zero, "y_dtype": dtype}
    epilogue = {"residual": gpu.tensor(residual), "activation": activation}
    results = results_of_each_entry(
        gpu, hal.conv, x, w, bias, quantization=hal.Quantization(**given), **epilogue, **geometry
    )
    assert results
    for entry, y in results.items():
        if dtype == "float32":
            assert reference.relative_error(y, real) < 1e-5, entry
        else:
            limits = np.iinfo(dtype)
            steps = np.clip(np.round(real / 0.013) + y_zero, limits.min, limits.max)
            assert abs(y - steps).max() <= 1 and (y != steps).mean() < 0.01, entry


def test_the_longest_sums_of_the_extreme_values_are_exact(gpu):
    x, w = np.full((70, 32768), 255, "uint8"), np.full((8, 32768), 255, "uint8")
    x[::2], w[::2] = 0, 0
    for zero in (0, 255):
        quantization = hal.Quantization(x_zero=zero, w_zero=zero)
        expected = (x.astype(int) - zero) @ (w.astype(int) - zero).T
        for operation, second in ((hal.linear, w), (hal.matmul, w.T.copy())):
            results = results_of_each_entry(gpu, operation, x, second, quantization=quantization)
            assert results
            assert [entry for entry, y in results.items() if (y != expected).any()] == []


def test_ties_round_to_even_before_the_zero_point_is_added(gpu):
    x, w = np.zeros((256, 16), "int8"), np.ones((8, 16), "int8")
    x[:, 0] = np.arange(-128, 128)
    quantization = hal.Quantization(x_scale=1.0, w_scale=1.0, y_scale=2.0, y_zero=3)
    results = results_of_each_entry(gpu, hal.linear, x, w, quantization=quantization)
    assert results
    for entry, y in results.items():
        assert (y == np.round(x[:, :1] / 2) + 3).all(), entry


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_padding_never_wins_a_maximum_of_bytes(gpu, dtype):
    x = anything(dtype, 2, 9, 9, 32)
    x[:, :2] = np.iinfo(dtype).min
    geometry = {"window": (3, 3), "stride": (2, 2), "padding": ((1, 1),) * 2}
    expected = reference.pool(np.moveaxis(x, -1, 1), "max", (5, 5), dilation=(1, 1), **geometry)
    results = results_of_each_entry(gpu, hal.max_pool, x, layout="channels_last", **geometry)
    assert np.array_equal(results["cuda:pool"], np.moveaxis(expected, 1, -1))
