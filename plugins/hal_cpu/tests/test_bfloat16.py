"""Products of bfloat16 in pairs. A host without that instruction runs them as float32."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference
from hal_cpu.jit import cache, compiler, forms
from hal_cpu.kernels.gemm import gemm
from hal_cpu.kernels.microkernel import microkernel
from hal_cpu.kernels.pairs import gather_pairs

RANDOM = np.random.default_rng(0)
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "reversed": lambda x: x[..., ::-1, :].copy()[..., ::-1, :],
    # Its neighbours are NaN, which would spread from a pair that reached them.
    "inner": lambda x: np.pad(x, [(1, 1)] * x.ndim, constant_values=np.nan)[
        (slice(1, -1),) * x.ndim
    ],
}


def draw(*shape):
    """Sums of these are exact in float32, so the one rounding leaves one right result."""
    return RANDOM.integers(-8, 9, shape).astype(hal.bfloat16)


def assert_exact(result, expected):
    np.testing.assert_array_equal(
        result.numpy().astype("float32"), expected.astype(hal.bfloat16).astype("float32")
    )


@pytest.mark.parametrize("entry", ["gemm", "small_gemm"])
@pytest.mark.parametrize("depth", [1, 2, 33, 64, 1101, 1200])
def test_matmul_is_exact_for_any_depth_and_layout(entry, depth):
    a, b = draw(2, 13, depth), draw(2, depth, 70)
    for left in LAYOUTS.values():
        for right in LAYOUTS.values():
            with hal.options(entry=f"cpu:{entry}"):
                y = hal.matmul(left(a), right(b))
            assert_exact(y, a.astype("float64") @ b.astype("float64"))


@pytest.mark.parametrize("rows", [1, 150])
@pytest.mark.parametrize("depth", [2, 33, 1200])
def test_a_packed_layer_is_exact(rows, depth):
    x, w, bias = draw(rows, depth), draw(70, depth), draw(70)
    expected = x.astype("float64") @ w.astype("float64").T + bias.astype("float64")
    for layout in LAYOUTS.values():
        assert_exact(hal.Linear(layout(w), bias)(layout(x)), expected)


@pytest.mark.parametrize(("channels", "groups", "window"), [(12, 2, 3), (6, 2, 3), (8, 2, 1)])
def test_convolution_and_its_weight_gradient_are_exact(channels, groups, window):
    x = np.moveaxis(draw(3, 15, 15, channels), -1, 1)
    w = draw(40, channels // groups, window, window)
    settings = {"stride": [1, 1], "padding": [(window // 2,) * 2] * 2, "groups": groups}
    exact = {"dilation": [1, 1], **settings}
    assert_exact(hal.Conv(w, **settings)(x), reference.conv(x, w, **exact))
    dy = draw(3, 40, 15, 15)
    dw = hal.conv_backward_weights(x, dy, w.shape, **settings)
    assert_exact(dw, reference.conv_backward_weights(x, dy, w.shape, **exact))


def test_the_kernels_compile_to_the_instruction():
    form = forms.AVX512_BF16
    assembly = compiler.compile_assembly(cache.generate(form, microkernel, "bfloat16", 6, 4), form)
    assert "vdpbf16ps" in assembly and "vfmadd" not in assembly
    assert compiler.compile_assembly(cache.generate(form, gemm, "bfloat16"), form)
    assert compiler.compile_assembly(cache.generate(form, gather_pairs), form)
