"""The primitives where their work is cut into many tiles, and what is the CPU's own in them."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.ops.mapping import mapper
from hal_cpu import tuning
from hal_cpu.jit import cache

RANDOM = np.random.default_rng(0)


@pytest.fixture
def cpu(open_cpu, monkeypatch):
    monkeypatch.setattr(tuning, "SMALLEST_TILE_CYCLES", 50)
    monkeypatch.setattr(tuning, "LARGEST_TILE_CYCLES", 3000)
    return open_cpu(threads=3)


def whole(*shape):
    """Sums of these are exact in any order, and their extremes have ties."""
    return RANDOM.integers(-99, 99, shape).astype("float32")


def same(result, expected):
    np.testing.assert_array_equal(result.numpy(), expected)


def test_a_map_of_many_operands_and_numbers_can_be_captured_and_replayed(cpu):
    arrays = [whole(70, 131) for _ in range(7)]
    tensors, stream = [cpu.tensor(x) for x in arrays], cpu.stream()
    with stream.capture() as graph:
        total = mapper(7, "total").run(tuple(tensors), (lambda *x: sum(x), None), None, stream)
        y = hal.subtract(2.5, total, stream=stream)
    tensors[6][...] = arrays[6] = whole(70, 131)
    graph.replay()
    same(y, 2.5 - sum(arrays))


@pytest.mark.parametrize("shape", [(3, 70, 131), (2, 3000, 3)])
def test_a_map_covers_turned_and_short_rows(cpu, shape):
    a, b = whole(*shape), whole(*shape[::-1]).T
    same(hal.subtract(a, b), a - b)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1.5])
def test_one_exponent_for_all_elements_gives_the_c_librarys_powers(cpu, exponent):
    x = np.float32([0, -0.0, 4, -4, 0.25, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        same(hal.pow(x, exponent), np.power(np.float64(x), np.full(8, exponent, "float64")))


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("mean", (2, 16384), 1),
        ("mean", (4096, 37), 0),
        ("sum", (31, 2, 211), (0, 2)),
        ("sum", (300, 2, 1100), 0),
        ("argmax", (2, 9001), 1),
        ("argmax", (3001, 37), 0),
    ],
)
def test_few_results_are_found_in_parts_unless_there_is_no_workspace(cpu, name, shape, axis):
    x, function = whole(*shape), getattr(hal, name)
    for limit, entry in ((None, "cpu:reduce_in_parts"), (0, "cpu:reduce")):
        with hal.options(workspace_limit=limit):
            assert hal.plan(function, x, axis=axis).entry == entry
            same(function(x, axis=axis), getattr(np, name)(x, axis=axis))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_float32_sums_lose_nothing(cpu, axis):
    x = np.full((16, 100_000) if axis else (100_000, 16), 0.1, "float32")
    exact = np.cumsum(x, axis, "float64")
    with hal.options(workspace_limit=0):
        np.testing.assert_allclose(hal.sum(x, axis=axis).numpy(), exact.take(-1, axis), 1e-7)
    np.testing.assert_allclose(hal.cumulative_sum(x, axis=axis).numpy(), exact, 1e-7)


@pytest.mark.parametrize(("axis", "spread"), [(0, True), (0, False), (1, False)])
def test_indexing_by_rows_and_by_elements_matches_numpy(cpu, axis, spread):
    x, updates = whole(150, 333), whole(150, 333)
    indices = np.broadcast_to(RANDOM.integers(-150, 150, (150, 1 if spread else 333)), x.shape)
    same(hal.take_along_axis(x, indices, axis=axis), np.take_along_axis(x, indices, axis))
    places, expected, y = list(np.indices(x.shape)), x.copy(), cpu.tensor(x)
    places[axis] = indices
    np.add.at(expected, tuple(places), updates)
    for out in (None, y):
        same(hal.scatter(y, indices, updates, axis=axis, reduce="add", out=out), expected)


@pytest.mark.parametrize(("channels", "last"), [(3, False), (3, True), (32, True)])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_matches_its_decomposition(cpu, mode, channels, last):
    x = whole(2, 20, 300, channels) if last else whole(2, channels, 20, 300)
    settings = {"mode": mode, "layout": "channels_last" if last else "channels_first"}
    results = []
    for entry in ("cpu:resize", "core:decomposition"):
        with hal.options(entry=entry):
            results.append(hal.resize(x, (33, 411), **settings).numpy())
    np.testing.assert_allclose(*results, atol=2e-4)


def test_a_new_length_or_number_compiles_nothing(open_cpu, monkeypatch):
    open_cpu()
    keys, load = [], cache.load
    monkeypatch.setattr(cache, "load", lambda key, make: keys[-1].add(key) or load(key, make))
    for length in (40, 41, 77):
        keys.append(set())
        x = hal.subtract(whole(20, length), length)
        hal.take(hal.cumulative_sum(x, axis=0), hal.argmax(x, axis=0), axis=0).numpy()
    assert keys[0] >= keys[1] == keys[2] != set()
