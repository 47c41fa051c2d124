import time

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import Entry, Packing
from hal_core.runtime.device import device_state
from hal_core.runtime.engine import ordering


@pytest.fixture
def x(sim):
    tensor = sim.tensor(np.ones(8, "float32"))
    sim.synchronize()
    return tensor


def test_a_failure_spoils_what_depends_on_it_and_nothing_else(hal_sim, sim, x):
    first, second = sim.stream(), sim.stream()
    hal_sim.fail_next(first, hal.BackendError("ECC error", call="launch", code=7))
    bad = hal.softmax(x, stream=first)
    derived = hal.add(hal.add(bad, 1, stream=second), 1, stream=first)
    good = hal.add(x, 1, stream=first)
    for tensor in (derived, bad, bad[2:], derived.to("cpu"), derived):
        with pytest.raises(hal.BackendError, match=r"softmax .*ECC error") as raised:
            tensor.numpy()
        assert (raised.value.call, raised.value.code) == ("launch", 7)
    assert good.numpy()[0] == 2


@pytest.mark.parametrize("wait", ["stream", "event", "device", "close"])
def test_the_stream_raises_once_and_stays_usable(hal_sim, sim, x, wait):
    stream = sim.stream()
    earlier = stream.record()
    hal_sim.fail_next(stream)
    hal.softmax(x, stream=stream)
    later = stream.record()
    earlier.synchronize()
    waits = {
        "stream": stream.synchronize,
        "event": later.synchronize,
        "device": sim.synchronize,
        "close": stream.close,
    }
    with pytest.raises(hal.BackendError, match="softmax"):
        waits[wait]()
    waits[wait]()
    sim.synchronize()
    assert hal.add(x, x, stream=None if wait == "close" else stream).numpy()[0] == 2


def test_the_failure_of_a_dropped_stream_is_not_lost(hal_sim, sim, x):
    stream = sim.stream()
    hal_sim.fail_next(stream)
    hal.softmax(x, stream=stream)
    stream.record().query()
    del stream
    sim.stream().synchronize()
    with pytest.raises(hal.BackendError, match="softmax"):
        sim.synchronize()


def test_overwriting_all_of_a_spoiled_tensor_mends_it_but_a_part_does_not(hal_sim, sim, x):
    stream = sim.stream()
    hal_sim.fail_next(stream)
    bad = hal.softmax(x, stream=stream)
    hal.add(x[:4], 1, out=bad[:4])
    with pytest.raises(hal.BackendError):
        bad.numpy()
    hal.add(x, 1, out=bad)
    assert bad.numpy().tolist() == [2] * 8


def test_reused_memory_does_not_inherit_a_failure(hal_sim, sim, x):
    stream = sim.stream()
    sim.empty_cache()
    hal_sim.fail_next(stream)
    hal.softmax(x, stream=stream)
    with pytest.raises(hal.BackendError):
        stream.synchronize()
    fresh = sim.empty(8)
    assert sim.memory_stats().cached == 0
    fresh[:4].copy_from(x[:4])
    assert fresh[:4].numpy().tolist() == [1] * 4


def test_an_entry_that_raises_is_reported_at_the_call_and_spoils_out(add_plugin, sim, x):
    def run(stream, buffers, workspace):
        raise KeyError("oops")

    add_plugin("bad", hal_softmax_entries=lambda: [Entry(name="e", rank=99, build=lambda: run)])
    out = sim.zeros(8)
    with pytest.raises(hal.BackendError, match=r"softmax \(bad:e\).*oops"):
        hal.softmax(x, out=out)
    with pytest.raises(hal.BackendError, match="softmax"):
        out.numpy()
    sim.synchronize()
    assert hal.add(x, x).numpy()[0] == 2


def test_a_lost_device_raises_from_then_on_and_spares_the_others(hal_sim, sim, x):
    stream = sim.stream()
    hal_sim.stall(stream)
    y = hal.add(x, x, stream=stream)
    hal_sim.lose(sim)
    uses = [stream.synchronize, y.numpy, x.numpy, sim.stream, sim.synchronize]
    for use in [*uses, lambda: hal.add(x, x), lambda: sim.empty(4)]:
        with pytest.raises(hal.DeviceLostError):
            use()
    stream.close()
    assert hal_sim.devices[1].zeros(2).numpy().tolist() == [0, 0]


def test_a_stream_made_while_its_device_is_lost_takes_no_work(sim, x, monkeypatch):
    def identities():
        device_state(sim).lose(hal.DeviceLostError("Another thread saw it go."))
        yield -1

    hal.add(x, 1, out=x)
    monkeypatch.setattr(ordering, "_identities", identities())
    stream = sim.stream()
    with pytest.raises(hal.DeviceLostError):
        hal.add(x, 1, out=x, stream=stream)


def test_a_failure_is_not_carried_silently_into_an_array():
    cpu = hal.device("cpu")
    stream, array = cpu.stream(), np.zeros(4, "float32")
    with stream.capture():
        never_computed = hal.add(cpu.zeros(4), 1)
    with pytest.raises(hal.CaptureError, match=r"add .* wrote no valid result"):
        hal.add(never_computed, 1, out=array)
    hal.add(never_computed, 1, out=array, stream=stream)
    with pytest.raises(hal.CaptureError, match="wrote no valid result"):
        stream.synchronize()
    cpu.synchronize()


def test_a_failed_packing_is_done_again(hal_sim, add_plugin, sim):
    def copy(source):
        return lambda stream, buffers, _: stream.copy_on_device(buffers[-1], buffers[source], 8)

    packing = Packing(nbytes=8, build=lambda: copy(0))
    add_plugin(
        "p",
        hal_conv_entries=lambda: [Entry(name="e", rank=9, build=lambda: copy(1), packing=packing)],
    )
    stream, x = sim.stream(), sim.tensor([[[1.0]]])
    layer = hal.Conv(sim.tensor([[[7.0]]]))
    sim.synchronize()
    hal_sim.fail_next(stream)
    with pytest.raises(hal.BackendError, match="pack"):
        layer(x, stream=stream).numpy()
    assert layer(x).numpy().item() == 7


@pytest.mark.parametrize("seen", [True, False])
def test_a_failed_stream_is_released_and_only_an_unseen_error_kept(hal_sim, sim, x, seen):
    queues = device_state(sim).queues
    x.numpy()
    before = len(queues)
    for _ in range(40):
        stream = sim.stream()
        hal_sim.fail_next(stream)
        y = hal.add(x, 1, stream=stream)
        while not stream.query():
            time.sleep(1e-4)
        if seen:
            with pytest.raises(hal.BackendError):
                y.numpy()
    assert len(queues) <= before + 2
    if not seen:
        with pytest.raises(hal.BackendError, match="add"):
            sim.synchronize()
    sim.synchronize()
