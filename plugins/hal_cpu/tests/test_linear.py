"""Linear layers, which run on the convolution's entries."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

RANDOM = np.random.default_rng(2)


def draw(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "entries"),
    [
        (1, 1100, 320, {"packed_gemm", "gemm"}),
        (204, 48, 64, {"direct", "packed_gemm", "gemm"}),
        (12, 300, 1, {"gemm"}),
    ],
)
def test_each_entry_fuses_the_whole_epilogue(open_cpu, rows, inputs, outputs, entries):
    open_cpu(threads=3)
    x, w, bias = draw(rows, inputs), draw(outputs, inputs) / 8, draw(outputs)
    residual = draw(rows, outputs + 3)[:, 3:]
    expected = gelu_tanh(x.astype(np.float64) @ w.T + bias + residual)
    layer = hal.Linear(w, bias, activation="gelu_tanh")
    for name in entries:
        with hal.options(entry=f"cpu:{name}"):
            assert reference.relative_error(layer(x, residual).numpy(), expected) < 1e-5, name


def test_gelu_tanh_keeps_its_tails():
    x = np.float32([-1e30, -6, -1, 0, 1e-20, 2, 1e30, np.inf, np.nan])
    expected = [0, -8.439646e-11, -0.15880801, 0, 5e-21, 1.9545977, 1e30, np.inf, np.nan]
    y = hal.activate(hal.device("cpu").tensor(x), "gelu_tanh").numpy()
    np.testing.assert_allclose(y, expected, rtol=1e-5)
