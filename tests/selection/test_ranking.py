import os

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import hal_core as hal
from hal_core.contract import DeviceInfo, DeviceUsage, ProcessInfo
from hal_core.selection.ranking import rank

GIB = 1 << 30


def load(free, utilization=0.0, pids=()):
    processes = tuple(ProcessInfo(pid=pid) for pid in pids)
    return DeviceUsage(free_memory=free * GIB, utilization=utilization, processes=processes)


def card(uuid, cores=1000, memory=16, **more):
    return {"uuid": uuid, "cores": cores, "total_memory": memory * GIB, **more}


def order(**options):
    with hal.lease(len(hal.devices("acme")), **options) as lease:
        return [info.uuid for info in lease.infos]


@pytest.mark.parametrize(
    ("prefer", "winner"),
    [("balanced", "good"), ("memory", "roomy"), ("idle", "asleep"), ("SPEED", "fast")],
)
def test_each_preference_has_its_own_winner(vendors, prefer, winner):
    cards = [card("fast", 9000), card("roomy", 1000, 80), card("asleep", 500), card("good", 4000)]
    vendors.add("acme", cards)
    vendors.load = {
        "fast": load(8, 0.9, [1]),
        "roomy": load(60, 0.5, [2]),
        "asleep": load(16),
        "good": load(16, 0.02),
    }
    assert order(prefer=prefer)[0] == winner


@settings(
    derandomize=True,
    max_examples=100,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    cores=st.integers(2, 10**6),
    memory=st.integers(1, 1000),
    sign=st.sampled_from(["utilization", "process", "memory"]),
    utilization=st.floats(0.06, 1),
)
def test_a_loaded_fast_card_never_beats_an_idle_slow_one(cores, memory, sign, utilization):
    fast = DeviceInfo(backend="acme", index=0, name="", **card("fast", cores, 2 * memory))
    slow = DeviceInfo(backend="acme", index=1, name="", **card("slow", 1, 1))
    loads = {
        "utilization": load(2 * memory, utilization),
        "process": load(2 * memory, pids=[1]),
        "memory": load(memory),
    }
    assert rank([fast, slow], {fast: loads[sign], slow: load(1)}.get, "balanced") == [slow, fast]


def test_among_idle_cards_speed_is_cores_times_clock(vendors):
    vendors.add("acme", [card("wide", 3000, clock_mhz=500), card("quick", 2000, clock_mhz=2000)])
    vendors.load = {"wide": load(16), "quick": load(16)}
    assert order() == ["quick", "wide"]


def test_among_loaded_cards_the_lighter_load_wins(vendors):
    vendors.add("acme", [card("crowded"), card("hot"), card("warm")])
    vendors.load = {
        "crowded": load(8, 0.9, [1, 2, 3]),
        "hot": load(8, 0.9, [1]),
        "warm": load(8, 0.2, [1]),
    }
    assert order() == ["warm", "hot", "crowded"]


def test_equal_cards_keep_their_order(vendors):
    vendors.add("acme", [card("c"), card("a"), card("b")])
    assert order() == ["c", "a", "b"]


def test_the_caller_is_not_another_process(vendors):
    vendors.add("acme", [card("theirs"), card("ours")])
    vendors.load = {"theirs": load(16, pids=[1]), "ours": load(16, pids=[os.getpid()])}
    assert order() == ["ours", "theirs"]


def test_a_card_without_telemetry_is_selectable_but_does_not_look_idle(vendors):
    vendors.add("acme", [card("busy"), {"uuid": "silent"}, card("idle", 10)])
    vendors.load = {"busy": load(9, 1.0), "idle": load(16)}
    assert order(min_memory="8GiB") == ["idle", "silent", "busy"]
    assert hal.device("acme:1").usage() == DeviceUsage(
        free_memory=None, utilization=None, processes=None
    )
