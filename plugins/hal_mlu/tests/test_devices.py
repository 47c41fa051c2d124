"""Enumeration, visibility, load and leases. The stand-in's CNDev numbers cards backwards."""

import ctypes
import json
import os
import subprocess
import sys

import pytest

import hal_core as hal

pytestmark = pytest.mark.standin
A, B, C = (f"57a2d120-0000-4000-8000-00000000c00{slot}" for slot in range(3))
MIB = 1 << 20


def backend():
    return next(one for one in hal.backends() if one.name == "mlu")


@pytest.mark.parametrize(
    ("settings", "name", "capability", "clusters", "mebibytes"),
    [
        ({"CARDS": "270"}, "MLU270", [2, 0], 4, 16384),
        ({"CARDS": "290"}, "MLU290-M5", [2, 0], 16, 32768),
        ({"CARDS": "370", "build": "new"}, "MLU370-X4", [3, 0], 8, 23308),
        ({"CARDS": "590", "build": "new"}, "MLU590-M9DG", [5, 0], 8, 81920),
    ],
)
def test_each_card_is_described(settings, name, capability, clusters, mebibytes):
    info = hal.device_info("mlu")
    assert (info.name, list(info.capability), info.uuid) == (name, capability, A)
    assert (info.compute_units, info.cores) == (clusters, 4 * clusters)
    assert info.total_memory == mebibytes * MIB


@pytest.mark.standin(CARDS="370,370,370")
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [A, B, C]),
        ({"CN_VISIBLE_DEVICES": "2,0"}, [C, A]),
        ({"CN_VISIBLE_DEVICES": "2,0", "QUIRKS": "cndev_hides_cards"}, [C, A]),
        ({"MLU_VISIBLE_DEVICES": "1"}, [B]),
        ({"CN_VISIBLE_DEVICES": "2", "MLU_VISIBLE_DEVICES": "1"}, [C]),
        ({"CN_VISIBLE_DEVICES": "", "MLU_VISIBLE_DEVICES": "1"}, []),
        ({"CN_VISIBLE_DEVICES": "1,7,0"}, [B]),
        ({"CN_VISIBLE_DEVICES": "-1"}, []),
        ({"CN_VISIBLE_DEVICES": f"{C},{B}"}, [C, B]),
        ({"CN_VISIBLE_DEVICES": f"{B},0,{C}"}, [B]),
        ({"CN_VISIBLE_DEVICES": f"0,{C}"}, [A]),
    ],
)
def test_the_visible_cards_are_the_drivers_and_each_opens(settings, expected):
    devices = hal.devices("mlu")
    assert [device.info.uuid for device in devices] == expected
    assert backend().available or "no device is visible" in backend().reason
    for device in devices:
        assert os.getpid() not in [process.pid for process in device.usage().processes]
        assert device.tensor([3, 1, 4]).numpy().tolist() == [3, 1, 4]
        assert os.getpid() in [process.pid for process in device.usage().processes]


@pytest.mark.standin(CARDS="370,370", CN_VISIBLE_DEVICES="0,1,0")
def test_a_repeated_ordinal_is_an_error_that_shows_the_list():
    assert "'0,1,0'" in backend().reason and "once" in backend().fix


@pytest.mark.standin(CARDS="370,370", USED_MB="100,20000", UTILIZATION="5,80", PROCESSES="0,40")
@pytest.mark.parametrize("settings", [{"build": "old"}, {"build": "new"}])
def test_the_load_is_that_of_the_card_with_the_uuid(settings):
    idle, busy = (device.usage() for device in hal.devices("mlu"))
    assert (idle.free_memory, idle.utilization, idle.processes) == (23208 * MIB, 0.05, ())
    assert (busy.free_memory, busy.utilization) == (3308 * MIB, 0.8)
    assert [(one.pid, one.memory) for one in busy.processes] == [
        (5000000 + number, 3 * MIB) for number in range(40)
    ]


@pytest.mark.standin(
    FAIL="cndevGetMemoryUsage=10,cndevGetProcessInfo=13,cndevGetDeviceUtilizationInfo=10"
)
def test_telemetry_that_is_refused_is_unknown_and_the_card_stays_usable():
    device = hal.device("mlu")
    assert device.info.total_memory is None
    assert set(vars(device.usage()).values()) == {None}
    assert device.zeros((2,), "int8").numpy().tolist() == [0, 0]


@pytest.mark.standin(CARDS="370,370", USED_MB="20000,0", UTILIZATION="90,0")
def test_a_lease_takes_the_idle_card_and_its_child_sees_that_alone():
    script = "import hal_core as hal; print(*(d.info.uuid for d in hal.devices()))"
    with hal.lease() as lease:
        assert lease.device.info.uuid == B
        with hal.lease() as second, pytest.raises(hal.DeviceBusyError):
            assert second.device.info.uuid == A
            hal.lease()
        child = lease.popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)
        assert child.communicate()[0].split() == [B]


@pytest.mark.standin(CARDS="370,590")
def test_mixed_generations_are_listed_and_refused_with_the_way_out():
    assert [device.info.uuid for device in hal.devices("mlu")] == [A, B]
    with pytest.raises(hal.BackendError, match="one generation in CN_VISIBLE_DEVICES"):
        hal.device("mlu:1").zeros((2,), "int8")


@pytest.mark.standin(CARDS="370,370")
def test_a_list_changed_after_another_library_started_the_driver_is_refused():
    ctypes.CDLL(f"{os.environ['NEUWARE_HOME']}/lib64/libcndrv.so").cnInit(0)
    os.environ["CN_VISIBLE_DEVICES"] = B
    with pytest.raises(hal.DeviceNotFoundError, match=f"device 0 is not {B}"):
        hal.device("mlu:0").zeros((2,), "int8")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"build": "ancient"}, "is CNRT 4"),
        ({"build": "old-without-libcnrt.so"}, "libcnrt.so was not found"),
        ({"FAIL": "cndevGetDeviceCount=3"}, "neither version 5 nor version 6"),
        ({"FAIL": "cndevInit=1"}, "there is no driver"),
        ({"FAIL": "cnInit=100009", "CARDS": "370,370"}, "cnInit failed with code 100009"),
    ],
)
def test_a_broken_installation_is_unavailable_with_its_reason(settings, words):
    assert words in backend().reason and backend().fix
    with pytest.raises(hal.DeviceNotFoundError, match=words):
        hal.device("mlu")


@pytest.mark.standin(CNRT_MAJOR=4)
def test_cnrt_4_is_refused_even_if_it_has_the_newer_names():
    with pytest.raises(hal.DeviceNotFoundError, match="is CNRT 4"):
        hal.device("mlu").zeros((2,), "int8")


@pytest.mark.standin("ancient")
def test_a_lease_does_not_pass_over_a_card_that_cannot_be_used():
    os.environ["HAL_SIM_DEVICES"] = "0"
    with pytest.raises(hal.HalError, match="CNRT 4"):
        hal.lease()


def doctor():
    command = [sys.executable, "-m", "hal_core", "doctor", "--json"]
    plugins = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["plugins"]
    return next(plugin for plugin in plugins if plugin["name"] == "mlu")


def test_doctor_without_neuware_gives_the_reason_and_the_notice():
    os.environ["NEUWARE_HOME"] += "/elsewhere"
    report = doctor()
    assert not report["available"] and "elsewhere" in report["reason"]
    assert "NEUWARE_HOME" in report["fix"]
    for words in ("stand-in", "never on a card", "`hal conformance mlu`"):
        assert words in report["notice"]


@pytest.mark.standin("old-without-libcnnl.so")
def test_doctor_names_a_missing_cnnl():
    libraries = {library["name"]: library for library in doctor()["libraries"]}
    assert libraries["cnrt"]["version"] == "6.0.2"
    assert "libcnnl.so was not found" in libraries["cnnl"]["problem"]


@pytest.mark.standin("new")
def test_versions_are_the_same_before_and_after_a_device_is_opened():
    expected = {"driver": "5.10.22", "cndev": "6.5.40", "cndrv": "2.15.5", "cnrt": "7.6.2"}
    expected |= {"cnnl": "2.2.6", "cnnl.h": None}
    assert {one["name"]: one["version"] for one in doctor()["libraries"]} == expected
    hal.device("mlu").synchronize()
    assert dict(hal.device("mlu").libraries) == expected
