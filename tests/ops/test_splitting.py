"""Problems that every entry declines for their size."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

MOST = 1000
GEOMETRY = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,)}


@pytest.fixture
def small_only(sim, monkeypatch):
    entries = sim._plugin.entries

    def picky(context, problem):
        if any(spec and spec.size > MOST for spec in problem.operands):
            raise hal.UnsupportedError(f"an operand has over {MOST} elements")
        return entries(context, problem)

    monkeypatch.setattr(sim._plugin, "entries", picky)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (hal.add, [(4096,), (4096,)], np.add),
        (hal.add, [(10007,), (10007,)], np.add),  # A prime.
        (hal.multiply, [(70, 1), (1, 90)], np.multiply),
        (lambda x: hal.activate(x, "tanh", out=x), [(5003,)], np.tanh),
        (lambda x: hal.copy(x.T, order="C"), [(61, 67)], np.transpose),
        (hal.softmax, [(101, 50)], softmax),
        (hal.matmul, [(6, 20, 20), (6, 20, 20)], np.matmul),
        (hal.matmul, [(211, 16), (16, 8)], np.matmul),
        (hal.matmul, [(100, 8), (8, 307), (307,)], lambda a, b, bias: a @ b + bias),
        (lambda x: hal.max_pool(x, 2), [(1, 64, 40)], lambda x: x.reshape(1, 64, 20, 2).max(3)),
        (hal.conv, [(13, 4, 100), (4, 4, 3)], lambda x, w: reference.conv(x, w, **GEOMETRY)),
        (
            lambda x, dy: hal.conv_backward_weights(x, dy, (4, 4, 3)),
            [(13, 4, 100), (13, 4, 98)],
            lambda x, dy: reference.conv_backward_weights(x, dy, (4, 4, 3), **GEOMETRY),
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_it_is_solved_in_parts(sim, small_only, function, shapes, expected):
    arrays = [np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate(shapes)]
    result = function(*map(sim.tensor, arrays)).numpy()
    np.testing.assert_allclose(result, expected(*arrays), atol=1e-11)


def test_what_cannot_be_split_is_refused_with_the_plugins_reason(sim, small_only):
    with pytest.raises(hal.UnsupportedError, match="sim: an operand has over 1000 elements"):
        hal.softmax(sim.zeros((3, 2000)))
