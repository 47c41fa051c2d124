import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference
from hal_core.runtime.device import device_state
from hal_core.testing.sim.streams import SimStream


@pytest.mark.parametrize("kind", ["in_order", "out_of_order", None])
def test_a_network_is_captured_cold_and_replays_on_new_inputs(dev, kind):
    random = np.random.default_rng(0)
    w = random.standard_normal((8, 8, 3, 3), "float32") / 8
    layer = hal.Conv(dev.tensor(w), padding=1, activation="relu")
    stream = dev.stream(kind=kind) if kind else dev.default_stream
    x = dev.empty((2, 8, 6, 7))
    with stream.capture() as graph:
        y = hal.softmax(layer(layer(x), residual=x), axis=1)
    del layer
    geometry = {
        "stride": (1, 1),
        "padding": ((1, 1),) * 2,
        "dilation": (1, 1),
        "activation": "relu",
    }
    for other in (None, dev.stream(), None):
        image = random.standard_normal(x.shape, "float32")
        x.copy_from(image)
        dev.empty_cache()
        graph.replay(stream=other)
        hidden = reference.conv(reference.conv(image, w, **geometry), w, residual=image, **geometry)
        assert reference.relative_error(y.numpy(), reference.softmax(hidden, 1)) < 1e-4


def test_capture_runs_nothing_and_an_unreplayed_result_says_so(dev):
    total = dev.zeros(4)
    with dev.stream().capture() as graph:
        hal.add(total, 1, out=total)
        doubled = hal.multiply(total, 2)
    assert total.numpy()[0] == 0
    with pytest.raises(hal.CaptureError, match="replay"):
        doubled.numpy()
    graph.replay()
    graph.replay().synchronize()
    assert (total.numpy()[0], doubled.numpy()[0]) == (2, 4)


def test_a_graph_reuses_dropped_temporaries_and_keeps_them_from_others(sim):
    x = sim.zeros(1024)
    with sim.stream().capture() as graph:
        y = x
        for _ in range(20):
            y = hal.add(y, 1)
    del x
    assert sim.memory_stats().in_use == 3 * 4096
    others = [sim.tensor(np.full(1024, 7, "float32")) for _ in range(4)]
    graph.replay()
    graph.close()
    assert y.numpy()[0] == 20 and all(other.numpy()[0] == 7 for other in others)
    del others
    assert sim.memory_stats().in_use == 4096


def test_a_replay_is_one_operation_and_can_itself_be_captured(dev):
    stream, total = dev.stream(profiling=True), dev.zeros(4)
    with stream.capture() as inner:
        hal.add(total, hal.add(dev.zeros(4), 1), out=total)
    with stream.capture() as outer:
        inner.replay()
        inner.replay()
    inner.close()
    outer.replay()
    assert total.numpy()[0] == 2
    assert [record.name for record in stream.profile()] == ["graph"]


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda dev, stream, x: x.numpy(),
        lambda dev, stream, x: stream.synchronize(),
        lambda dev, stream, x: stream.record(),
        lambda dev, stream, x: stream.close(),
        lambda dev, stream, x: dev.synchronize(),
        lambda dev, stream, x: dev.tensor([1.0]),
        lambda dev, stream, x: x.copy_from(np.ones(4)),
        lambda dev, stream, x: x.__dlpack__(),
        lambda dev, stream, x: stream.capture().__enter__(),
    ],
)
def test_waits_and_transfers_fail_the_capture_and_leave_the_stream_usable(dev, forbidden):
    stream, x = dev.stream(), dev.zeros(4)
    with pytest.raises(hal.CaptureError), stream.capture() as graph:
        hal.add(x, 1, out=x)
        forbidden(dev, stream, x)
    with pytest.raises(hal.ArgumentError, match="capture failed"):
        graph.replay()
    assert hal.add(x, 5, stream=stream).numpy()[0] == 5


def test_an_open_or_closed_graph_cannot_be_replayed(dev):
    with dev.stream().capture() as graph, pytest.raises(hal.CaptureError):
        graph.replay()
    graph.replay().synchronize()
    graph.close()
    with pytest.raises(hal.ArgumentError, match="closed"):
        graph.replay()


def test_another_thread_uses_and_captures_on_a_stream_that_is_capturing(dev):
    stream, x, y = dev.stream(), dev.zeros(4), dev.zeros(4)

    def other():
        hal.add(x, 1, out=x, stream=stream)
        with stream.capture() as graph:
            hal.add(x, 10, out=x)
        graph.replay()
        stream.wait(stream.record())
        stream.synchronize(), dev.synchronize(), dev.empty_cache()
        return dev.tensor([1], stream=stream).numpy()[0], x.numpy()[0]

    with stream.capture() as graph, ThreadPoolExecutor(1) as thread:
        hal.add(y, 2, out=y)
        assert thread.submit(other).result() == (1, 11)
    graph.replay()
    assert (x.numpy()[0], y.numpy()[0]) == (11, 2)


def test_a_device_wide_wait_never_overlaps_the_vendors_capture(sim, monkeypatch):
    context, inside, overlaps = device_state(sim).context, threading.Event(), []

    def capture(native, submit):
        inside.set()
        time.sleep(0.2)
        inside.clear()

    monkeypatch.setattr(SimStream, "capture", capture)
    monkeypatch.setattr(context, "synchronize", lambda: overlaps.append(inside.is_set()))
    x = sim.zeros(4)
    with ThreadPoolExecutor(1) as thread:
        waited = thread.submit(lambda: inside.wait(10) and sim.synchronize())
        with sim.stream().capture():
            hal.add(x, 1)
        waited.result()
    assert overlaps == [False]


@pytest.mark.parametrize(("priority", "expected"), [(-2, -2), (0, 0), (2, 0)])
def test_urgent_work_is_captured_on_a_stream_as_urgent(sim, monkeypatch, priority, expected):
    state, priorities, captured = device_state(sim), {}, []
    create = state.create_stream

    def create_stream(number):
        native = create(number)
        priorities[native] = number
        return native

    monkeypatch.setattr(state, "create_stream", create_stream)
    monkeypatch.setattr(SimStream, "capture", lambda self, _: captured.append(priorities[self]))
    x = sim.zeros(4)
    with sim.stream(priority=priority).capture():
        hal.add(x, 1)
    assert captured == [expected]


def _concatenate(x, both):
    hal.add(x, 1, out=both[:, 0]), hal.add(x, 2, out=both[:, 1])


def _activate_in_place(x, both):
    _concatenate(x, both)
    hal.activate(both, "relu", out=both)


def _sum_beside_a_write(x, both):
    hal.add(x, 1, out=both[:, 0]), hal.add(both[:, 1], 1, out=both[:, 1])


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("fill", [_concatenate, _activate_in_place, _sum_beside_a_write])
def test_a_replay_mends_a_failed_one_unless_it_reads_its_results(hal_sim, sim, fill, nested):
    stream, x, both = sim.stream(), sim.zeros(3), sim.zeros((3, 2))
    with stream.capture() as graph:
        fill(x, both)
        y = hal.multiply(both, 2)
    if nested:
        inner = graph
        with stream.capture() as graph:
            inner.replay()
    sim.synchronize()
    hal_sim.fail_next(stream)
    graph.replay()
    with pytest.raises(hal.BackendError):
        y.numpy()
    graph.replay()
    if fill is _sum_beside_a_write:
        with pytest.raises(hal.BackendError):
            y.numpy()
    else:
        assert y.numpy().tolist() == [[2, 4]] * 3


def test_a_replay_that_writes_part_of_a_tensor_keeps_anothers_failure(hal_sim, sim):
    stream, x, both = sim.stream(), sim.zeros(3), sim.zeros((3, 2))
    with stream.capture() as graph:
        hal.add(x, 1, out=both[:, 0])
    sim.synchronize()
    hal_sim.fail_next(stream)
    hal.add(both, 1, out=both, stream=stream)
    for _ in range(3):
        graph.replay()
        with pytest.raises(hal.BackendError):
            both.numpy()
