"""A producer that outruns its device."""

import json
import threading

import numpy as np
import pytest

import hal_core as hal
from hal_core.runtime.tensors.foreign import unordered

MIB = 1 << 20

# The device takes ten times as long over an operand as the producer does.
_OUTRUN = """
    import ctypes, json, time, psutil
    dev, random, process = hal.device("cpu"), np.random.default_rng(0), psutil.Process()
    dev.queue_limit, stream, base = "96MiB", dev.stream(), np.ones(4 << 20, "uint8")

    @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_double)
    def work(begin, end, operand, seconds):
        time.sleep(seconds)

    kernel, resident, queued = dev.kernel(work, "work"), [], []
    kernel(dev.zeros(1), 0.0, items=1, stream=stream).synchronize()
    before = process.memory_info().rss
    for _ in range(150):
        began = time.perf_counter()
        operand = {operand}
        kernel(operand, min(10 * (time.perf_counter() - began), 0.02), items=1, stream=stream)
        resident.append(process.memory_info().rss - before)
        queued.append(dev.memory_stats().queued)
    print(json.dumps([max(resident), max(queued)]))
"""


@pytest.mark.parametrize(
    "operand",
    ["dev.tensor(base)", "dev.tensor(base[: random.integers(1 << 20, 4 << 20)])", "base.copy()"],
    ids=["fixed", "varying", "numpy"],
)
def test_resident_memory_levels_off_at_the_limit(python, operand):
    resident, queued = json.loads(python(_OUTRUN.format(operand=operand)).stdout)
    assert 64 * MIB < queued < 112 * MIB  # Reusing an idle block needs no room.
    assert resident < 144 * MIB  # Of 370 MiB or more that went through; idle blocks count too.


def test_uploads_wait_at_the_limit(hal_sim, sim):
    sim.queue_limit = 8 * 4096
    stream, x = sim.stream(), sim.empty(1024)
    threading.Timer(0.2, hal_sim.stall(stream).release).start()
    for number in range(100):
        x.copy_from(np.full(1024, number, "float32"), stream=stream)
    assert sim.memory_stats().pinned <= 9 * 4096 and x.numpy()[0] == 99


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("hal_core.runtime.engine.backlog._LEAST_PATIENCE_SECONDS", 0.02)


def test_a_producer_that_alone_can_unblock_the_device_gets_through(impatient, hal_sim, sim):
    sim.queue_limit = 4096
    stream, total = sim.stream(), sim.zeros(1024)
    with hal_sim.stall(stream), stream:
        for _ in range(200):
            hal.add(total, sim.tensor(np.ones(1024, "float32")), out=total)
        assert sim.memory_stats().queued >= 200 * 4096
    assert total.numpy()[0] == 200
    assert sim.memory_stats().queued == 0


def test_so_does_one_that_queues_more_operations_than_a_stream_keeps(impatient, hal_sim, sim):
    stream, total = sim.stream(), sim.zeros(1)
    with hal_sim.stall(stream), stream:
        for _ in range(8500):
            hal.add(total, 1, out=total)
    assert total.numpy()[0] == 8500


def test_tensors_that_are_held_do_not_count(hal_sim, sim):
    stream, x = sim.stream(), sim.zeros(1024)
    with hal_sim.stall(stream), stream:
        y = hal.add(x, 1)
        assert sim.memory_stats().queued == 0
        del y
        assert sim.memory_stats().queued == 4096


def test_unordered_memory_does_not_count_and_holds_up_no_other_stream(hal_sim, sim):
    stalled, free, x = sim.stream(), sim.stream(), sim.zeros(1024)
    sim.synchronize()
    with hal_sim.stall(stalled):
        hal.add(unordered(x), 1, out=unordered(x), stream=stalled)
        assert sim.memory_stats().queued == 0
        before = hal.add(unordered(x), 5, stream=free)
        free.synchronize(timeout=30)
    stalled.synchronize()
    assert (before.numpy()[0], x.numpy()[0]) == (5, 1)


def test_the_limit_is_checked(sim):
    assert sim.queue_limit == 1 << 30
    for bad in (-1, "much", None, True):
        with pytest.raises(hal.ArgumentError, match="queue_limit"):
            sim.queue_limit = bad
