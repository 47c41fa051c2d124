"""Attention that is large enough to be cut into blocks of queries and of keys."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference
from hal_cpu.jit import cache

RANDOM = np.random.default_rng(4)


def draw(batch, heads, length, size):
    """The heads lie side by side, as a projection leaves them."""
    return RANDOM.standard_normal((batch, length, heads, size), np.float32).swapaxes(1, 2)


def attend(q, k, v, addend):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + addend)
    return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300)


@pytest.mark.parametrize("mask", [None, "padding", "transposed"])
@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "size", "causal"),
    [
        (3, 3, 197, 197, 64, False),
        (6, 2, 290, 300, 24, True),
        (1, 1, 600, 270, 32, "bottom_right"),
        (2, 2, 1, 777, 64, False),
        (4, 2, 2, 515, 40, "bottom_right"),
        (1, 1, 20, 30, 530, False),
    ],
)
def test_blocks_add_up_to_the_whole(open_cpu, heads, key_heads, queries, keys, size, causal, mask):
    open_cpu(threads=3)
    q = draw(2, heads, queries, size) * 3
    k, v = (draw(2, key_heads, keys, size) for _ in range(2))
    addend = 0
    if mask == "padding":  # On the left, so that whole blocks are masked before the first weight.
        mask = np.arange(keys) >= np.reshape([3, keys - 5], (2, 1, 1, 1))
        addend = np.where(mask, 0, -np.inf)
    elif mask == "transposed":
        addend = mask = draw(1, heads, keys, queries).swapaxes(2, 3)
    if causal:
        seen = np.tri(queries, keys, 0 if causal is True else keys - queries)
        addend = np.where(seen, addend, -np.inf)
    with hal.options(entry="cpu:attention"):
        y = hal.attention(q, k, v, mask, causal=causal).numpy()
    assert reference.relative_error(y, attend(q, k, v, addend)) < 1e-5


def test_a_nan_score_spoils_its_row_unless_it_is_masked():
    q, k, v = np.ones((1, 2, 16), np.float32), *np.ones((2, 1, 600, 16), np.float32)
    k[0, 5], k[0, 500] = np.nan, 9
    y = hal.attention(q, k, v, np.arange(600) != np.array([[5], [6]])).numpy()
    assert y[0, 0] == pytest.approx(1)
    assert np.isnan(y[0, 1]).all()


def test_the_workspace_does_not_grow_with_the_length():
    def workspace(length):
        x = draw(1, 2, length, 64)
        return hal.plan(hal.attention, x, x, x, causal=True).workspace_bytes

    assert workspace(10_000) == workspace(1000)


def test_a_new_length_or_scale_needs_no_new_kernel(open_cpu, monkeypatch):
    open_cpu()
    needed, load = [], cache.load
    monkeypatch.setattr(cache, "load", lambda key, make: needed.append(key) or load(key, make))

    def kernels(length):
        needed.clear()
        x = draw(1, 2, length, 64)
        hal.attention(x, x, x, scale=1 / length).numpy()
        return set(needed)

    first = kernels(20)
    assert first >= kernels(45) | kernels(333) != set()
