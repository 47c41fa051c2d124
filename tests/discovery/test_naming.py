import pickle

import numpy as np
import pytest

import hal_core as hal


def test_every_spelling_names_the_same_device(hal_sim):
    second = hal_sim.devices[1]
    for spec in [
        "sim:1",
        " SIM:1 ",
        1,
        "1",
        np.int64(1),
        second.info.uuid.upper(),
        second,
        second.info,
    ]:
        assert hal.device(spec) is second
    assert str(second) == "sim:1"
    assert hal.device() is hal.device("Auto") is hal.device("sim") is hal_sim.devices[0]
    assert hal.device(-1) is hal.device("CPU") is hal.device("cpu:0")
    assert pickle.loads(pickle.dumps(second)) is second


@pytest.mark.parametrize("spec", ["", "sim:", "sim:-1", "sim:0:1", "a b", -2, 1.0, True, None, [0]])
def test_what_is_no_name_is_an_argument_error(hal_sim, spec):
    with pytest.raises(hal.ArgumentError, match="does not name a device"):
        hal.device(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [("sim:2", "has sim:0, sim:1"), (7, "no sim:7"), ("cpuu", "mean 'cpu'"), ("GPU-1f", "UUID")],
)
def test_an_absent_device_raises_but_its_info_does_not(hal_sim, spec, message):
    with pytest.raises(hal.DeviceNotFoundError, match=message):
        hal.device(spec)
    assert hal.device_info(spec).validity is hal.Validity.UNKNOWN_DEVICE


def test_the_environment_chooses_the_automatic_device(hal_sim, monkeypatch):
    monkeypatch.setenv("HAL_DEVICE", "sim:1")
    assert hal.device() is hal_sim.devices[1]
    monkeypatch.setenv("HAL_DEVICE", "smi")
    with pytest.raises(hal.DeviceNotFoundError, match="HAL_DEVICE=smi"):
        hal.device()
