from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.testing.conformance import Status, run_conformance


@pytest.fixture(autouse=True)
def example(install):
    install(Path(__file__).parents[2] / "examples" / "hal_relu")


def test_its_entry_serves_another_plugins_device_and_stream():
    assert hal.devices("relu") == []
    device = hal.device("cpu")
    x = device.tensor(np.array([-2, 0.5, 3], np.float32))
    assert hal.plan(hal.activate, x, "relu").entry == "relu:dense"
    assert hal.plan(hal.activate, x, "tanh").entry.startswith("cpu:")
    with device.stream():
        assert hal.activate(x, "relu").numpy().tolist() == [0, 0.5, 3]


def test_the_suite_checks_it_beside_the_owners_entries():
    (result,) = run_conformance("cpu", only=["elementwise.activate.float32"]).results
    assert result.status is Status.NATIVE, result.detail
    assert "relu:dense" in result.detail
