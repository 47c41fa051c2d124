import configparser
import warnings

import pytest

import hal_core as hal


def held():
    return [name for one in hal.leases() for name in one.devices]


def test_best_device_leases_once_and_stays_the_same(hal_sim):
    hal_sim.set_load("sim:0", utilization=0.8)
    best = hal.best_device()
    hal_sim.set_load("sim:0", utilization=0.0)
    assert hal.best_device() is best is hal.device()
    assert held() == ["sim:1"]


def test_best_device_warns_once_when_it_falls_back(hal_sim, program):
    holder = program("say(names(hal.lease(2))); pause()")
    assert holder.line() == "sim:0,sim:1"
    with pytest.warns(hal.HalWarning, match=f"Using the CPU.*pid {holder.pid}") as seen:
        assert str(hal.best_device()) == str(hal.best_device()) == "cpu:0"
    assert [warning.filename for warning in seen] == [__file__]
    assert str(hal.device()) == "cpu:0"


def test_best_device_is_quiet_on_a_machine_without_accelerators(vendors):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert str(hal.best_device()) == "cpu:0"


def test_selecting_another_device_gives_up_the_best_one(hal_sim):
    best = hal.best_device()
    assert hal.select_device(best.info.uuid) is best
    assert held() == ["sim:0"]
    with pytest.raises(hal.DeviceNotFoundError, match="sim:5"):
        hal.select_device("sim:5")
    assert held() == ["sim:0"]
    hal.select_device("sim:1")
    assert (held(), str(hal.device())) == ([], "sim:1")


def test_selecting_a_device_leaves_ordinary_leases_alone(hal_sim):
    with hal.lease():
        hal.select_device("cpu")
        assert held() == ["sim:0"]


@pytest.mark.hal_sim(count=3)
@pytest.mark.parametrize(
    ("config", "device", "locked"),
    [
        ({}, "sim:0", True),
        ({"deviceId": "auto", "epochs": 3, 7: None}, "sim:0", True),
        ({"deviceId": "Auto", "lockGPU": "false"}, "sim:0", False),
        ({"deviceId": "cpu"}, "cpu:0", False),
        ({"deviceId": -1}, "cpu:0", False),
        ({"deviceId": "-1"}, "cpu:0", False),
        ({"deviceId": "0"}, "sim:0", True),
        ({"deviceId": 2, "lockGPU": False}, "sim:2", False),
        ({"excludedDevices": "0:1"}, "sim:2", True),
        ({"excludedDevices": 0, "lockGPU": "F"}, "sim:1", False),
        ({"excludedDevices": ""}, "sim:0", True),
        ({"device": "sim:1", "lock": "true"}, "sim:1", True),
        ({"device": None, "exclude": ["sim:0", 1], "lock": 0}, "sim:2", False),
        ({"exclude": "sim:0"}, "sim:1", True),
    ],
)
def test_a_configuration_names_a_device(hal_sim, config, device, locked):
    assert str(hal.device_from_config(config)) == str(hal.device_from_config(config)) == device
    assert held() == ([device] if locked else [])


def test_a_section_of_an_ini_file_is_a_configuration(hal_sim):
    parser = configparser.ConfigParser()
    parser.read_string("[train]\ndeviceId = 1\nlockGPU = no\n")
    assert (str(hal.device_from_config(parser["train"])), held()) == ("sim:1", [])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"deviceId": "atuo"}, "deviceId: .*'atuo'"),
        ({"deviceId": 5}, "deviceId: There is no sim:5"),
        ({"deviceId": -3}, "deviceId: -3 does not name a device"),
        ({"lockGPU": "flase"}, "lockGPU is 'flase', but must be true or false"),
        ({"excludedDevices": "0;1"}, "excludedDevices: '0;1'"),
        ({"deviceId": 0, "device": "cpu"}, "deviceId=0 and device='cpu', which disagree"),
        ({"device": 1, "exclude": "0:1"}, "device is sim:1, which exclude excludes"),
        ("auto", "must be a mapping"),
    ],
)
def test_a_bad_configuration_names_the_key(hal_sim, config, cause):
    with pytest.raises(hal.HalError, match=cause):
        hal.device_from_config(config)
    assert held() == []


def test_a_configured_device_that_is_held_is_refused_unless_it_is_to_be_shared(hal_sim, program):
    assert program("say(names(hal.lease())); pause()").line() == "sim:0"
    with pytest.raises(hal.DeviceBusyError):
        hal.device_from_config({"deviceId": 0})
    assert str(hal.device_from_config({"deviceId": 0, "lockGPU": False})) == "sim:0"
    assert str(hal.device_from_config({"lockGPU": False})) == "sim:1"
    assert str(hal.device_from_config({"lockGPU": False, "excludedDevices": 1})) == "sim:0"


def test_excluding_the_cpu_forbids_the_fallback(hal_sim):
    with pytest.raises(hal.DeviceNotFoundError):
        hal.device_from_config({"excludedDevices": "0:1:-1"})
    with pytest.warns(hal.HalWarning, match="excluded"):
        assert str(hal.device_from_config({"excludedDevices": "0:1"})) == "cpu:0"


def test_excluded_cards_do_not_exclude_the_cpu_of_a_machine_that_has_none(vendors):
    assert str(hal.device_from_config({"excludedDevices": "0:1"})) == "cpu:0"
