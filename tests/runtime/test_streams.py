import asyncio
import json
import threading

import numpy as np
import pytest

import hal_core as hal
from hal_core.runtime.streams import state as stream_module


def ones(dev, size=8, **keywords):
    return dev.tensor(np.ones(size, "float32"), **keywords)


def test_named_priorities_map_to_the_ends_of_the_range(dev):
    allowed = dev.priority_range
    assert allowed.greatest < allowed.default <= allowed.least
    for names, number in [
        (["max", "PRIORITY_MAX", hal.Priority.MAX, allowed.greatest], allowed.greatest),
        (["Min", "priority_min"], allowed.least),
        (["default", "PRIORITY_DEFAULT"], allowed.default),
    ]:
        assert [dev.stream(priority=name).priority for name in names] == [number] * len(names)


@pytest.mark.parametrize("priority", [1000, -1000, "high", 0.5, True, None])
def test_a_priority_is_never_clamped_or_guessed(dev, priority):
    with pytest.raises(hal.ArgumentError, match="most urgent"):
        dev.stream(priority=priority)


def test_kinds_and_flags_are_those_of_onednn(dev):
    kinds = ["def", "DEFAULT", "in_order", hal.StreamKind.OUT_OF_ORDER]
    assert [dev.stream(kind=kind).flags for kind in kinds] == [1, 1, 1, 2]
    assert dev.stream(kind="Out_Of_Order", profiling=True).flags == 6
    with pytest.raises(hal.ArgumentError, match="out_of_order"):
        dev.stream(kind="unordered")


def test_a_closed_stream_has_finished_its_work_and_refuses_more(dev, pause):
    stream, x = dev.stream(), ones(dev)
    event = pause(x, 0.02, stream)
    stream.close()
    stream.close()
    assert event.query()
    uses = [stream.synchronize, stream.query, stream.record, stream.__enter__]
    for use in [*uses, lambda: hal.add(x, x, stream=stream), lambda: ones(dev, stream=stream)]:
        with pytest.raises(hal.ArgumentError, match="is closed"):
            use()
    with pytest.raises(hal.ArgumentError, match="cannot be closed"):
        dev.default_stream.close()


def test_the_current_stream_nests_and_belongs_to_one_thread_and_device(hal_sim):
    first, second = hal_sim.devices
    outer, inner, seen = first.stream(), first.stream(), []
    with outer:
        with inner:
            thread = threading.Thread(target=lambda: seen.append(first.current_stream))
            thread.start()
            thread.join()
            seen += [first.current_stream, second.current_stream]
        seen.append(first.current_stream)
    assert seen == [first.default_stream, inner, second.default_stream, outer]


def test_a_time_out_stops_no_work(hal_sim, sim):
    stream, x = sim.stream(), ones(sim)
    with hal_sim.stall(stream):
        y = hal.add(x, x, stream=stream)
        event = stream.record()
        assert not event.query() and not stream.query()
        for wait in (stream.synchronize, event.synchronize, sim.synchronize):
            with pytest.raises(hal.WaitTimeoutError):
                wait(timeout=0.01)
    assert y.numpy()[0] == 2
    for timeout in (-1, "1", float("nan")):
        with pytest.raises(hal.ArgumentError, match="timeout"):
            stream.synchronize(timeout)


def test_an_urgent_reader_does_not_queue_behind_a_busy_one(hal_sim, sim):
    busy, urgent = sim.stream(), sim.stream(priority="max")
    weights = hal.add(ones(sim, stream=busy), 1, stream=busy)
    with hal_sim.stall(busy):
        for _ in range(3):
            hal.add(weights, 1, stream=busy)  # Dropped, so the pool holds busy blocks too.
        y = hal.multiply(weights, 5, stream=urgent)
        urgent.synchronize(timeout=60)
        assert y.numpy()[0] == 10 and weights.numpy()[0] == 2
        assert not busy.query()


def test_a_stream_waits_for_another_streams_event(hal_sim, sim):
    first, x = sim.stream(), ones(sim)
    followers = [sim.stream(), sim.stream(kind="out_of_order")]
    with hal_sim.stall(first):
        event = first.record()
        for follower in followers:
            follower.wait(event)
        copies = [sim.empty(8).copy_from(x, stream=s) for s in followers for _ in range(3)]
        for copy in copies:
            with pytest.raises(hal.WaitTimeoutError):
                copy.synchronize(0.01)
    sim.synchronize()
    assert all(copy.query() for copy in copies)


def test_independent_work_overlaps_on_an_out_of_order_stream(sim):
    meeting = threading.Barrier(4)
    kernel = sim.kernel(lambda config, x: meeting.wait(60), "meet")
    stream = sim.stream(kind="out_of_order")
    for tensor in [sim.empty(4) for _ in range(4)]:
        kernel(tensor, items=1, stream=stream)
    stream.synchronize()
    assert not meeting.broken


@pytest.mark.parametrize("kind", ["in_order", "out_of_order", None])
def test_elapsed_time_covers_the_work_between_two_events(dev, pause, kind):
    stream = dev.stream(kind=kind) if kind else dev.default_stream
    x = ones(dev)
    start = stream.record(timing=True)
    pause(x, 0.02, stream)
    end, other = stream.record(timing=True), dev.stream()
    other.wait(end)
    later = other.record(timing=True)
    later.synchronize()
    assert 0.019 < start.elapsed(end) < 60
    assert 0.019 < start.elapsed(later) < 60


def test_elapsed_tells_untimed_unfinished_and_unrecorded_events_apart(hal_sim, sim):
    stream, x = sim.stream(), ones(sim)
    start = stream.record(timing=True)
    with hal_sim.stall(stream):
        with pytest.raises(hal.WaitTimeoutError, match="not been reached"):
            start.elapsed(stream.record(timing=True))
        with pytest.raises(hal.ArgumentError, match="timing=True"):
            start.elapsed(stream.record())
    with stream.capture():
        captured = sim.empty(8).copy_from(x)
    with pytest.raises(hal.CaptureError):
        start.elapsed(captured)


def test_awaiting_leaves_the_loop_free_and_cancelling_stops_no_work(hal_sim, sim):
    stream, x = sim.stream(), ones(sim)

    async def main():
        stall = hal_sim.stall(stream)
        y = hal.add(x, 2, stream=stream)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stream.record(), 0.01)
        asyncio.get_running_loop().call_later(0.01, stall.release)
        await stream.record()
        assert stream.query()
        return y.numpy()[0]

    assert asyncio.run(main()) == 3


def test_a_profile_has_one_timed_record_for_each_operation(dev, pause, tmp_path):
    stream, x = dev.stream(profiling=True), ones(dev)
    hal.add(x, x, stream=stream)
    stream.reset_profile()
    pause(x, 0.01, stream)
    stream.record()
    hal.softmax(x, stream=stream)
    slow, softmax = stream.profile()
    assert (slow.name, softmax.name) == ("pause", "softmax")
    assert softmax.entry == hal.plan(hal.softmax, x).entry
    assert slow.duration_ns > 9e6 and softmax.start_ns >= slow.start_ns + slow.duration_ns
    stream.close()
    hal.write_trace(tmp_path / "trace.json", stream)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(event["name"], event["dur"]) for event in events if event["ph"] == "X"]
    assert spans == [("pause", slow.duration_ns / 1000), ("softmax", softmax.duration_ns / 1000)]
    with pytest.raises(hal.ArgumentError, match="profiling=True"):
        dev.stream().profile()
    with pytest.raises(hal.ArgumentError, match="cannot write"):
        hal.write_trace(tmp_path / "absent" / "trace.json", stream)


def test_a_profile_keeps_only_the_newest_records(sim, monkeypatch):
    monkeypatch.setattr(stream_module, "MOST_RECORDS", 10)
    stream, x = sim.stream(profiling=True), ones(sim)
    for _ in range(600):
        hal.add(x, x, stream=stream)
    hal.softmax(x, stream=stream)
    assert [record.name for record in stream.profile()] == ["add"] * 9 + ["softmax"]


def test_a_borrowed_stream_is_the_same_queue(hal_sim, sim):
    own, x = sim.stream(), ones(sim)
    borrowed = sim.borrow_stream(own.handle)
    with hal_sim.stall(own):
        y = hal.add(x, x, stream=borrowed)
        assert not borrowed.query()
    borrowed.close()
    assert hal.add(y, y, stream=own).numpy()[0] == 4


def test_work_refuses_another_devices_stream(hal_sim):
    first, second = hal_sim.devices
    with pytest.raises(hal.ArgumentError, match="stream is on sim:1"):
        hal.softmax(ones(first), stream=second.stream())
    with pytest.raises(hal.ArgumentError, match="borrow_stream"):
        hal.softmax(ones(first), stream=7)
