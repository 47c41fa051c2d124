import gc
import os
import sys
import threading
import time

import pytest

import hal_core as hal
from hal_core.contract import BackendError, BackendUnavailableError, Validity


def names(lease):
    return [str(device) for device in lease.devices]


def test_leases_exclude_each_other_until_released(hal_sim):
    with hal.lease() as first, hal.lease() as second:
        assert names(first) + names(second) == ["sim:0", "sim:1"]
        with pytest.raises(hal.DeviceBusyError, match="sim:0, sim:1 are held by this process"):
            hal.lease()
    assert hal.leases() == []
    assert names(hal.lease(2)) == ["sim:0", "sim:1"]


def test_a_lease_is_all_or_nothing(hal_sim):
    hal.lease(exclude="sim:0")
    with pytest.raises(hal.DeviceBusyError, match="sim:0 is free; sim:1 is held"):
        hal.lease(2, timeout=0.05)
    assert [one.devices for one in hal.leases()] == [("sim:1",)]
    assert names(hal.lease()) == ["sim:0"]


def test_a_dropped_lease_still_holds(hal_sim):
    device = hal.lease().device
    gc.collect()
    assert hal.lease().device is not device


def test_a_released_lease_cannot_be_used_and_frees_nothing_twice(hal_sim):
    old = hal.lease(2)
    old.release()
    hal.lease(2)
    old.release()
    assert len(hal.leases()) == 1
    for use in (lambda: old.env, lambda: old.popen(["true"]), old.__enter__):
        with pytest.raises(hal.ArgumentError, match="released"):
            use()


def test_auto_is_the_selection_then_the_variable_then_a_lease(hal_sim, monkeypatch):
    with hal.lease(exclude=[0]):
        assert str(hal.device()) == "sim:1"
        monkeypatch.setenv("HAL_DEVICE", "sim:0")
        assert str(hal.device()) == "sim:0"
        hal.select_device("cpu")
        assert str(hal.device()) == "cpu:0"
        hal.select_device("auto")
        monkeypatch.delenv("HAL_DEVICE")
        assert str(hal.device()) == "sim:1"
    assert str(hal.device()) == "sim:0"


def test_min_memory_is_free_memory(hal_sim):
    hal_sim.set_load("sim:0", free_memory="1GiB")
    hal_sim.set_load("sim:1", free_memory="3GiB", utilization=1.0)
    assert names(hal.lease(min_memory="2GiB", prefer="idle")) == ["sim:1"]
    with pytest.raises(hal.DeviceBusyError, match=r"1.0 GiB free, 2.0 GiB wanted"):
        hal.lease(min_memory=2 << 30)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"count": 3}, "3 devices: only sim:0, sim:1 would do"),
        ({"min_memory": "5GiB"}, "has 4.0 GiB of memory in all, not 5.0 GiB"),
        ({"exclude": "sim"}, "sim:0 is excluded; sim:1 is excluded"),
        ({"backend": "smi"}, "no backend called 'smi'"),
    ],
)
def test_what_can_never_be_met_fails_without_waiting(hal_sim, options, cause):
    with pytest.raises(hal.DeviceNotFoundError, match=cause):
        hal.lease(timeout=None, **options)
    assert names(hal.lease(cpu_fallback=True, **options)) == ["cpu:0"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prefer": "memroy"}, "'memroy'.*Did you mean 'memory'"),
        ({"prefer": None}, "prefer is None"),
        ({"min_memory": "8 gigs"}, "min_memory is '8 gigs'.*8GiB"),
        ({"min_memory": -1}, "min_memory is -1"),
        ({"count": 0}, "count is 0"),
        ({"count": "sim"}, "count is 'sim'"),
        ({"count": True}, "count is True"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": "5"}, "timeout is '5'"),
        ({"backend": "sim:1"}, "'sim:1'.*no index"),
        ({"exclude": ["sim:one"]}, "'sim:one' does not name a device"),
        ({"exclude": ["simm:0"]}, "'simm'.*Did you mean 'sim'"),
        ({"exclude": 1.5}, "1.5 does not name a device"),
    ],
)
def test_a_bad_argument_gets_one_line_even_with_a_fallback(hal_sim, options, cause):
    with pytest.raises(hal.HalError, match=cause) as caught:
        hal.lease(cpu_fallback=True, **options)
    assert "\n" not in str(caught.value)


def test_exclude_takes_every_way_of_naming_a_device(hal_sim):
    first = hal_sim.devices[0]
    for exclude in (0, "0", "SIM:0", [first], {first.info.uuid}, first.info, "0,7", [0, "sim:9"]):
        with hal.lease(exclude=exclude) as lease:
            assert names(lease) == ["sim:1"]


def test_busy_devices_become_the_cpu_only_if_that_is_allowed(hal_sim):
    hal.lease(2)
    assert names(hal.lease(cpu_fallback=True)) == ["cpu:0"]
    with pytest.raises(hal.DeviceBusyError):
        hal.lease(cpu_fallback=True, exclude=[-1])


def test_without_accelerators_the_cpu_is_given_unlocked(vendors):
    vendors.add("acme", failure=BackendUnavailableError("no driver"))
    assert names(hal.lease()) == names(hal.lease(exclude=[0])) == ["cpu:0"]
    assert not os.path.exists(os.environ["HAL_LOCK_DIR"])
    with pytest.raises(hal.DeviceNotFoundError, match="acme is unavailable: no driver"):
        hal.lease(backend="acme")
    with pytest.raises(hal.DeviceNotFoundError, match="2 devices"):
        hal.lease(2)
    with pytest.raises(hal.DeviceNotFoundError, match="of memory in all"):
        hal.lease(min_memory="1TiB")


def fail_to_import():
    raise OSError("libacme.so is damaged")


@pytest.mark.parametrize(
    ("install", "cause"),
    [
        (lambda v: v.add("acme", failure=BackendError("fell off the bus")), "fell off the bus"),
        (
            lambda v: v.add("acme", failure=BackendUnavailableError("old", hardware_present=True)),
            r"acme is broken \(old\)",
        ),
        (lambda v: v.add_entry_point("acme", fail_to_import), "libacme.so is damaged"),
        (
            lambda v: v.add("acme", [{"uuid": "a", "validity": Validity.UNSUPPORTED_CAPABILITY}]),
            "unsupported capability",
        ),
    ],
)
def test_broken_accelerators_never_become_the_cpu_silently(vendors, install, cause):
    install(vendors)
    with pytest.raises(hal.DeviceNotFoundError, match=cause):
        hal.lease()
    with pytest.warns(hal.HalWarning, match=cause):
        assert str(hal.best_device()) == "cpu:0"
    assert names(hal.lease(backend="cpu")) == ["cpu:0"]


def test_a_disabled_plugin_is_not_a_broken_one(vendors, monkeypatch):
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "acme")
    vendors.add_entry_point("acme", fail_to_import)
    assert names(hal.lease()) == ["cpu:0"]


def test_one_card_seen_through_two_backends_has_one_lease(vendors):
    vendors.add("native", ["GPU-aa"], rank=90)
    vendors.add("portable", ["GPU-AA", "GPU-bb"], rank=40)
    with pytest.raises(hal.DeviceNotFoundError):
        hal.lease(3)
    with hal.lease(backend="portable", exclude=[1]):
        assert [one.devices for one in hal.leases()] == [("native:0",)]
        with pytest.raises(hal.DeviceBusyError):
            hal.lease(backend="native")
    assert names(hal.lease()) == ["native:0"]
    assert names(hal.lease()) == ["portable:1"]
    with pytest.raises(hal.DeviceBusyError):
        hal.lease()


def test_a_backend_that_sees_every_card_can_meet_a_count_that_the_first_cannot(vendors):
    vendors.add("native", ["GPU-aa"], rank=90)
    vendors.add("portable", ["GPU-aa", "GPU-bb"], rank=40)
    assert names(hal.lease(2)) == ["portable:0", "portable:1"]


def test_busy_hardware_is_never_replaced_by_a_simulation(vendors):
    vendors.add("real", ["a"], rank=90)
    vendors.add("pretend", ["b"], rank=80, simulated=True)
    hal.lease()
    with pytest.raises(hal.DeviceBusyError):
        hal.lease()


def test_slices_of_one_card_are_leased_apart_whatever_their_uuids_contain(vendors):
    vendors.add("acme", ["MIG-GPU-aa/1/0", "MIG-GPU-aa/2/0", "../outside"])
    assert [names(hal.lease()) for _ in range(3)] == [["acme:0"], ["acme:1"], ["acme:2"]]
    assert os.listdir(os.path.dirname(os.environ["HAL_LOCK_DIR"])) == ["locks"]


def test_threads_of_one_process_exclude_each_other(hal_sim):
    inside, clashes, served = set(), [], []

    def work(count):
        for _ in range(4):
            with hal.lease(count, timeout=120) as lease:
                clashes.extend(inside.intersection(lease.infos))
                inside.update(lease.infos)
                time.sleep(0.002)
                inside.difference_update(lease.infos)
            served.append(count)

    threads = [threading.Thread(target=work, args=(1 + n % 2,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (clashes, len(served), hal.leases()) == ([], 24, [])


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_leasing_leaves_no_descriptor_or_file_behind(hal_sim):
    def round_trip():
        with hal.lease(2), pytest.raises(hal.DeviceBusyError):
            hal.leases()
            hal.lease(timeout=0.001)

    def ours():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return [link for link in links if link.startswith(folder)]

    folder = os.path.realpath(os.environ["HAL_LOCK_DIR"])
    for _ in range(20):
        round_trip()
    assert ours() == []
    assert len(os.listdir(folder)) == 3  # a lock for each device, and the turn
