import os
import threading
import time

import numpy as np
import pytest

import hal_core as hal
from hal_core.testing.simulator import simulate


def test_there_are_two_devices_and_they_come_first(hal_sim):
    assert [str(device) for device in hal_sim.devices] == ["sim:0", "sim:1"]
    assert hal.devices()[:2] == hal_sim.devices
    assert hal.device() is hal_sim.devices[0]


@pytest.mark.hal_sim(count=3, memory="64MiB")
def test_a_marker_sets_count_and_memory(hal_sim):
    assert [device.info.total_memory for device in hal_sim.devices] == [64 << 20] * 3


def test_a_stall_holds_one_stream_only(hal_sim):
    device = hal_sim.devices[0]
    held, free = device.stream(), device.stream()
    x = device.tensor(np.float32([1, 2]))
    with hal_sim.stall(held) as stall:
        late = hal.add(x, 1, stream=held)
        assert hal.multiply(x, 3, stream=free).numpy().tolist() == [3, 6]
        assert not held.query()
        stall.release()
        assert late.numpy().tolist() == [2, 3]


def test_an_injected_failure_spoils_the_next_work_only(hal_sim):
    device = hal_sim.devices[0]
    stream, x = device.stream(), device.tensor(np.float32([1]))
    hal_sim.fail_next(stream, RuntimeError("cosmic ray"))
    spoilt, sound = hal.add(x, 1, stream=stream), hal.add(x, 2, stream=stream)
    with pytest.raises(hal.BackendError, match="cosmic ray"):
        spoilt.numpy()
    assert sound.numpy().tolist() == [3]


def test_a_lost_device_stays_lost_and_spares_the_others(hal_sim):
    lost, other = (device.zeros(1) for device in hal_sim.devices)
    hal_sim.lose(lost.device)
    for use in (lost.numpy, lambda: lost.device.zeros(1)):
        with pytest.raises(hal.DeviceLostError):
            use()
    assert other.numpy().tolist() == [0]


def test_memory_can_be_taken_away_and_shows_in_the_load(hal_sim):
    device = hal_sim.devices[0]
    hal_sim.set_memory(device, "32MiB")
    kept = device.empty(24 << 20, "uint8")
    assert device.usage().free_memory <= 8 << 20
    with pytest.raises(hal.OutOfMemoryError):
        device.empty(kept.shape, "uint8")


def test_a_kernel_is_a_python_callable(hal_sim):
    def scale(config, data, count, factor):
        data[: 4 * count].view(np.float32)[:] *= factor

    device = hal_sim.devices[0]
    x = device.tensor(np.float32([1, 2, 3]))
    device.kernel(scale, "scale")(x[1:], 2, 10.0, items=2)
    assert x.numpy().tolist() == [1, 20, 30]
    with pytest.raises(hal.ArgumentError, match="Python callable"):
        device.kernel("__global__ void scale() {}", "scale")


def test_controls_refuse_what_is_not_simulated(hal_sim):
    with pytest.raises(hal.ArgumentError, match="not one of this test's"):
        hal_sim.lose("cpu")
    with pytest.raises(hal.ArgumentError, match="in-order stream of a simulated device"):
        hal_sim.stall(hal.device("cpu").default_stream)
    with pytest.raises(hal.ArgumentError, match="from 0 to 1"):
        hal_sim.set_load("sim:0", utilization=90)


def test_the_end_of_a_simulation_releases_stalls_and_leases_and_restores_all():
    devices, settings = hal.devices(), dict(os.environ)
    with simulate(count=1) as simulator:
        lease = hal.lease()
        stream = lease.device.stream()
        simulator.stall(stream)
        lease.device.zeros(1, stream=stream)
        event = stream.record()
        hal.select_device("sim:0")
    assert event.query()
    assert lease.released
    assert (hal.devices(), dict(os.environ)) == (devices, settings)


def test_the_end_of_a_simulation_waits_for_a_thread_that_is_slow_to_start(monkeypatch):
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (time.sleep(0.3), start(thread)))
    with simulate(count=1) as simulator:
        stream = simulator.devices[0].stream()
        simulator.stall(stream)
        event = stream.record()
    assert event.query()


def test_a_child_of_a_simulation_ranks_it_above_every_installed_backend(hal_sim, python):
    program = "print(max(hal.backends(), key=lambda backend: backend.info.rank).name, hal.device())"
    assert python(program).stdout == "sim sim:0\n"
