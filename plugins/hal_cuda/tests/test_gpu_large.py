"""Kernels whose counts or offsets pass 2**31. Only a few rows ever reach the host."""

import numpy as np
import pytest

import hal_core as hal

pytestmark = pytest.mark.gpu

ROWS, COLUMNS = 2**21 + 3, 1024
MARKED = [0, 2**20, 2**21 - 1, 2**21, ROWS - 1]


@pytest.fixture
def marked(gpu):
    """Return a vast tensor of zeros with a few rows of other numbers, and those rows."""
    if gpu.info.total_memory < 24 << 30:
        pytest.skip("needs 24 GB on the GPU")
    rows = np.random.default_rng(0).integers(-3, 4, (len(MARKED), COLUMNS)).astype("float16")
    rows[-1, -2] = 9
    x = gpu.zeros((ROWS, COLUMNS), "float16")
    for number, row in zip(MARKED, rows, strict=True):
        x[number].copy_from(row)
    yield x, rows
    del x
    gpu.empty_cache()


def marked_rows(y):
    return np.stack([y[number].numpy() for number in MARKED])


def each_entry(operation, *args, **options):
    for candidate in hal.plan(operation, *args, **options).candidates:
        if candidate.name.startswith("cuda:"):
            with hal.options(entry=candidate.name):
                result = operation(*args, **options)
            yield result


def test_maps_and_norms(marked):
    x, rows = marked
    assert np.array_equal(marked_rows(hal.subtract(x, x[-1])), rows - rows[-1])
    assert np.array_equal(marked_rows(hal.square(x[:, ::-512])), np.square(rows[:, ::-512]))
    exact = rows.astype(float)
    expected = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    assert hal.plan(hal.layer_norm, x).entry == "cuda:norm"
    np.testing.assert_allclose(marked_rows(hal.layer_norm(x)), expected, atol=1e-3, rtol=1e-3)


def test_reductions_and_scans(marked):
    x, rows = marked
    assert hal.argmax(x).item() == ROWS * COLUMNS - 2
    assert hal.sum(x).item() == rows.sum(dtype=float)
    assert np.array_equal(marked_rows(hal.sum(x, axis=1)), rows.sum(1))
    assert np.array_equal(hal.sum(x, axis=0).numpy(), rows.sum(0))
    for axis in (0, 1):
        assert np.array_equal(marked_rows(hal.cumulative_sum(x, axis=axis)), rows.cumsum(axis))
    whole = hal.cumulative_sum(x.reshape(-1)).reshape(x.shape)
    assert np.array_equal(marked_rows(whole).ravel(), rows.cumsum())


def test_gathers_and_scatters(gpu, marked):
    x, rows = marked
    assert np.array_equal(marked_rows(hal.take(x, gpu.arange(ROWS), axis=0)), rows)
    places = gpu.tensor(np.array([-2, 2**31 + 5]))
    assert hal.take(x.reshape(-1), places).numpy().tolist() == [9, rows[3, 5]]
    count, updates = 0, gpu.tensor(np.float16([20, 30]))
    for y in each_entry(hal.scatter, x.reshape(-1), places, updates, reduce="add"):
        changes = marked_rows(y.reshape(x.shape)) - rows
        assert (changes[-1, -2], changes[3, 5], abs(changes).sum()) == (20, 30, 50)
        count += 1
    assert count == 2


def test_linear_layers_of_halves_and_of_bytes(gpu, marked):
    x, rows = marked
    w = np.random.default_rng(1).integers(-1, 2, (8, COLUMNS))
    for dtype in ("float16", "int8"):
        results = list(each_entry(hal.linear, x.astype(dtype), gpu.tensor(w.astype(dtype))))
        assert results
        assert all(np.array_equal(marked_rows(y), rows @ w.T) for y in results)
