import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hal_core.contract import reference

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.splitlines()


def test_the_custom_kernel_touches_each_item_once_a_launch(device):
    last = 1_000_002
    expected = f"y[-1] = {3 * last}, sum = {3 * last * (last + 1) // 2}"
    assert run("custom_kernel.py", device)[-1] == expected


def test_the_server_answers_correctly_beside_its_background_work(device):
    def draw(seed, *shape):
        return np.random.default_rng(seed).standard_normal(shape, "float32").transpose(0, 3, 1, 2)

    geometry = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    w = draw(0, 32, 3, 3, 32)
    features = [
        reference.conv(draw(n, 1, 28, 28, 32), w, activation="relu", **geometry) for n in range(5)
    ]
    expected = [int(y.mean(axis=(2, 3)).argmax()) for y in features]
    assert (
        run("priority_server.py", "--device", device, "--requests", "5")[0]
        == f"answers: {expected}"
    )
