"""The simulated backend through the contract: it must notice what a real device would not."""

import threading

import numpy as np
import pytest
from importlib_metadata import EntryPoint

from hal_core.contract import BackendError, OutOfMemoryError
from hal_core.discovery.registry import Registry, registry


def discover():
    return Registry([EntryPoint("sim", "hal_core.testing.sim.plugin", "hal_core")])


@pytest.fixture
def contexts(hal_sim):
    plugin = registry().plugin("sim")
    return [plugin.open_device(info) for info in plugin.devices()]


def finish(stream):
    event = stream.record(False)
    assert event.wait(120)
    return event


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_it_is_absent_unless_asked_for(monkeypatch, setting):
    monkeypatch.delenv("HAL_SIM_DEVICES", raising=False)
    if setting is not None:
        monkeypatch.setenv("HAL_SIM_DEVICES", setting)
    assert discover().backends() == []


@pytest.mark.parametrize("setting", ["two", "-1", "1.5", "100000", "9" * 5000], ids=range(5))
def test_a_bad_count_gets_a_reason_and_a_fix(monkeypatch, setting):
    monkeypatch.setenv("HAL_SIM_DEVICES", setting)
    (backend,) = discover().backends()
    assert not backend.available
    assert backend.reason.startswith(f"HAL_SIM_DEVICES is {setting!r}, but must be a number")
    assert "HAL_SIM_DEVICES=2" in backend.fix


def test_fresh_memory_has_no_address_and_reads_as_nan(contexts):
    buffer, stream = contexts[0].allocate(16), contexts[0].create_stream(0)
    host = np.zeros(4, np.float32)
    stream.copy_to_host(host.ctypes.data, buffer, 16)
    finish(stream)
    assert buffer.address is None
    assert np.isnan(host).all()


@pytest.mark.hal_sim(memory=1000)
def test_each_device_has_its_own_capacity(contexts):
    buffer = contexts[0].allocate(600)
    with pytest.raises(OutOfMemoryError):
        contexts[0].allocate(401)
    contexts[1].allocate(1000)
    contexts[0].free(buffer)
    contexts[0].allocate(1000)


def test_misuse_of_memory_is_an_error(contexts):
    ours, theirs = (context.allocate(16) for context in contexts)
    stream = contexts[0].create_stream(0)
    with pytest.raises(BackendError, match="Bytes 1 to 17 lie outside"):
        stream.fill(ours.at(1), 0, 16)
    with pytest.raises(BackendError, match="not memory of this simulated device"):
        stream.copy_on_device(ours, theirs, 16)
    with pytest.raises(BackendError, match="overlap"):
        stream.copy_on_device(ours, ours.at(7), 8)
    contexts[0].free(ours)
    with pytest.raises(BackendError, match="freed twice"):
        contexts[0].free(ours)


def test_memory_freed_under_queued_work_fails_that_work_alone(hal_sim, contexts):
    buffer, stream = contexts[0].allocate(16), contexts[0].create_stream(0)
    with hal_sim.stall(stream):
        stream.fill(buffer, 0, 16)
        contexts[0].free(buffer)
    assert "after it had been freed" in str(finish(stream).failure)
    assert finish(stream).failure is None


def test_a_stream_waits_for_another_without_blocking_the_host(hal_sim, contexts):
    first, second = (contexts[0].create_stream(0) for _ in range(2))
    buffer, host = contexts[0].allocate(1), np.zeros(1, np.uint8)
    began = second.record(True)
    with hal_sim.stall(first):
        first.fill(buffer, 7, 1)
        second.wait(first.record(False))
        second.copy_to_host(host.ctypes.data, buffer, 1)
        ended = second.record(True)
        assert began.wait(120)
        assert not ended.wait(0.02)
    assert ended.wait(120)
    assert host[0] == 7
    assert began.elapsed(ended) >= 0.02


def test_a_thread_starts_with_the_first_work_and_ends_on_close(contexts):
    before = set(threading.enumerate())
    stream = contexts[0].create_stream(0)
    assert set(threading.enumerate()) <= before
    finish(stream)
    started = set(threading.enumerate()) - before
    stream.close()
    for thread in started:
        thread.join(120)
    assert set(threading.enumerate()) <= before
    with pytest.raises(BackendError, match="closed"):
        stream.record(False)
