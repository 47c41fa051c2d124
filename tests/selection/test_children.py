import os
import subprocess
import sys

import pytest

import hal_core as hal

READ_A_LINE = [sys.executable, "-S", "-c", "input()"]


@pytest.mark.hal_sim(count=3)
def test_a_child_sees_only_the_leased_devices_and_adopts_them(hal_sim, program):
    hal_sim.set_load("sim:1", utilization=0.5)
    with hal.lease(2, exclude=[0]) as lease:
        child = program(
            """
            say(*(device.info.uuid for device in hal.devices() if device.info.is_accelerator))
            with hal.lease(2) as adopted:
                say(names(adopted))
            try:
                hal.lease(3, timeout=None)
            except hal.DeviceNotFoundError:
                say("no more")
            """,
            env=lease.env,
        )
        assert child.line().split() == [hal_sim.devices[n].info.uuid for n in (2, 1)]
        assert (child.line(), child.line(), child.wait()) == ("sim:0,sim:1", "no more", 0)
        assert [(one.pid, one.devices) for one in hal.leases()] == [
            (os.getpid(), ("sim:2", "sim:1"))
        ]


def test_children_of_one_lease_spread_over_it_and_then_share(hal_sim, program):
    with hal.lease(2) as lease:
        code = "say(names(hal.lease())); pause()"
        assert [program(code, env=lease.env).line() for _ in range(3)] == [
            "sim:0",
            "sim:1",
            "sim:0",
        ]


def test_the_environment_of_an_ended_lease_adopts_nothing(hal_sim, program):
    with hal.lease() as lease:
        stale = lease.env
    hal.lease(2)
    assert program("say(names(hal.lease(cpu_fallback=True)))", env=stale).line() == "cpu:0"


def test_a_lease_lasts_while_a_child_from_popen_lives(hal_sim):
    with hal.lease(2) as lease:
        child = lease.popen(READ_A_LINE, stdin=subprocess.PIPE)
    assert [one.children for one in hal.leases()] == [(child.pid,)]
    with pytest.raises(hal.DeviceBusyError):
        hal.lease()
    child.communicate(b"\n")
    hal.lease(2)


def test_other_children_do_not_keep_a_lease(hal_sim):
    with hal.lease(2):
        child = subprocess.Popen(READ_A_LINE, stdin=subprocess.PIPE, close_fds=False)
    assert hal.leases() == []
    child.communicate(b"\n")


def test_popen_confines_an_environment_that_the_caller_gives(hal_sim):
    script = 'echo "$COLOUR $HAL_SIM_VISIBLE_DEVICES ${HAL_SIM_DEVICES-unset}"'
    given = {"COLOUR": "red", "HAL_SIM_VISIBLE_DEVICES": "0,1"}
    with hal.lease(exclude=[0]) as lease:
        child = lease.popen(["/bin/sh", "-c", script], env=given, stdout=subprocess.PIPE)
        assert child.communicate()[0] == b"red 1 unset\n"


def test_every_vendors_variables_are_set(vendors, monkeypatch):
    monkeypatch.setenv("HAL_DEVICE", "first:1")
    vendors.add("first", ["GPU-a", "GPU-b"], rank=90, visibility_variables=("FIRST", "FIRST_TOO"))
    vendors.add("other", ["X-c"], rank=60, visibility_variables=("OTHER",))
    portable = [
        {"uuid": "GPU-a", "visibility_token": "p0"},
        {"uuid": "GPU-b", "visibility_token": "p1"},
        {"uuid": "host", "visibility_token": "p2", "is_accelerator": False},
    ]
    vendors.add("portable", portable, rank=40, visibility_variables=("PORTABLE",))
    env = hal.lease(exclude=["first:0"]).env
    found = [env.get(name) for name in ("FIRST", "FIRST_TOO", "OTHER", "PORTABLE", "HAL_DEVICE")]
    assert found == ["GPU-b", "GPU-b", "", "p1,p2", None]
    assert env["PATH"] == os.environ["PATH"]


def test_a_fallback_to_the_cpu_hides_the_busy_devices(vendors):
    vendors.add("acme", ["a"], visibility_variables=("ACME",))
    hal.lease()
    assert hal.lease(cpu_fallback=True).env["ACME"] == ""


def test_without_a_visibility_variable_a_child_still_keeps_to_the_lease(vendors, monkeypatch):
    vendors.add("acme", ["card-a", "card-b"])
    env = hal.lease(exclude=[0]).env
    for name in ("HAL_DEVICE", "HAL_LEASE"):
        monkeypatch.setenv(name, env[name])
    vendors.add("unrelated")  # A fresh registry, as the child would have.
    assert str(hal.device()) == str(hal.lease().device) == "acme:1"
    with pytest.raises(hal.DeviceNotFoundError, match="acme:0 is outside the lease"):
        hal.lease(2)


def test_a_process_may_confine_itself_to_its_lease(hal_sim):
    uuid = hal_sim.devices[1].info.uuid
    with hal.lease(exclude=[0]) as lease, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_SIM_VISIBLE_DEVICES", lease.env["HAL_SIM_VISIBLE_DEVICES"])
        assert (str(lease.device), lease.device.info.uuid) == ("sim:0", uuid)
        assert hal.device() is lease.device
        assert lease.env["HAL_SIM_VISIBLE_DEVICES"] == "1"
