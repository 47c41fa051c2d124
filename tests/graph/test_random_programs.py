"""Random programs give the same under `hal.jit` as without it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal

PROGRAMS = runpy.run_path(str(Path(__file__).with_name("random_programs.py")))
WIDTH = PROGRAMS["WIDTH"]


def compare(device, seed, shapes=((2, 5), (1, 3), (2, 5), (2, 5), (2, 5))):
    program = PROGRAMS["Program"](seed, device)
    compiled, random = hal.jit(program), np.random.default_rng(seed)
    kept = []
    for n, length in shapes:
        sizes = (n, WIDTH, 4, 4), (n, length, WIDTH), (WIDTH,)
        arrays = [random.uniform(-1, 1, size).astype("float32") for size in sizes]
        both = []
        for function in (compiled, program):
            arguments = [device.tensor(array) for array in arrays]
            last, others = function(*arguments)
            both.append([last, *others["others"], *arguments])
        kept += zip(*both, strict=True)
    for got, expected in kept:  # Only now, so that a later call would have overwritten them.
        scale = max(abs(expected.numpy()).max(initial=0), 1)
        np.testing.assert_allclose(
            got.numpy(),
            expected.numpy(),
            rtol=0,
            atol=2e-4 * scale,
            strict=True,
            err_msg=f"{seed=}",
        )


def test_programs_on_the_simulator(sim):
    for seed in range(12):
        compare(sim, seed)


@pytest.mark.long
@pytest.mark.parametrize("first", range(12, 212, 100))
def test_many_more_programs(sim, first):
    for seed in range(first, first + 100):
        compare(sim, seed, ((2, 5), (3, 1)))


@pytest.mark.long
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", [1000, 1003])
def test_programs_on_real_kernels(backend, first):
    for seed in range(first, first + 3):
        compare(hal.device(backend), seed)
