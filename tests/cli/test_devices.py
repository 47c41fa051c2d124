import json
import os
import threading
import time

import pytest

import hal_core as hal
from hal_core.cli.main import main
from hal_core.discovery.registry import Registry, replace_registry


@pytest.fixture
def output(capsys):
    def run(*argv):
        assert main(argv) == 0
        return capsys.readouterr().out

    return run


def test_the_table_shows_load_and_holder_and_labels_simulations(hal_sim, output):
    hal_sim.set_load("sim:0", free_memory="1GiB", utilization=0.75, processes=2)
    hal_sim.set_load("sim:1", free_memory=None, utilization=None, processes=None)
    hal.lease(exclude=[1])
    rows = {line.split()[0]: " ".join(line.split()) for line in output("devices").split("\n")[:3]}
    assert "(simulated) 1.0 1024 4.0 GiB 1.0 GiB 75% 2 " in rows["sim:0"]
    assert f"pid {os.getpid()}" in rows["sim:0"]
    assert rows["sim:1"].endswith("(simulated) 1.0 1024 4.0 GiB - - - -")


def test_json_has_every_fact_with_null_for_the_unknown(hal_sim, output):
    hal_sim.set_load("sim:1", utilization=None)
    hal.lease(exclude=[1])
    first, second = json.loads(output("devices", "--json", "--backend", "SIM"))
    expected = {
        "device": "sim:0",
        "backend": "sim",
        "index": 0,
        "uuid": hal_sim.devices[0].info.uuid,
        "capability": [1, 0],
        "total_memory": 4 << 30,
        "validity": "valid",
        "simulated": True,
        "utilization": 0.0,
        "processes": [],
    }
    assert {key: first[key] for key in expected} == expected
    assert first["holder"]["pid"] == os.getpid()
    assert (second["utilization"], second["holder"]) == (None, None)


def test_the_core_alone_says_which_plugin_to_install(output):
    before = replace_registry(Registry([]))
    try:
        assert "hal_cpu" in output("devices")
        assert "hal_cpu" in output("doctor")
        assert json.loads(output("devices", "--json")) == []
    finally:
        replace_registry(before)


def test_devices_are_listed_even_if_the_lock_directory_is_unusable(hal_sim, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_LOCK_DIR", __file__)
        assert main(["devices"]) == 0
        out, err = capsys.readouterr()
        assert "sim:1" in out
        assert f"warning: Holders are not shown. The lock directory {__file__}" in err
        assert main(["leases"]) == main(["run", "true"]) == 2
        assert capsys.readouterr().err.count(f"{__file__} cannot be used: Not a directory") == 2


def test_leases_lists_holders_and_then_waiters(hal_sim, output):
    assert (output("leases"), output("leases", "--json")) == ("No device is leased.\n", "[]\n")
    waiter = threading.Thread(target=lambda: hal.lease(timeout=120).release())
    with hal.lease(2):
        waiter.start()
        while len(hal.leases()) < 2 and waiter.is_alive():
            time.sleep(0.01)
        table, listed = output("leases").splitlines(), json.loads(output("leases", "--json"))
    waiter.join()
    assert table[1].split()[:2] == ["holding", "sim:0,sim:1"]
    assert table[2].split()[:4] == ["waiting", "1", "of", "sim:0,sim:1"]
    assert [(one["state"], one["count"], one["pid"]) for one in listed] == [
        ("holding", 2, os.getpid()),
        ("waiting", 1, os.getpid()),
    ]
