import gc
import threading
import weakref

import numpy as np
import pytest

import hal_core as hal

MIB = 1 << 20


def test_a_dropped_tensor_is_not_reused_under_a_queued_reader(hal_sim, sim):
    maker, reader = sim.stream(), sim.stream()
    x = sim.tensor(np.ones(64, "float32"), stream=maker)
    with hal_sim.stall(reader):
        seen = hal.copy(x, stream=reader)
        del x
        sim.tensor(np.full(64, 2, "float32"), stream=maker)
        maker.synchronize(timeout=60)  # The pool skipped the busy block.
    assert seen.numpy().tolist() == [1] * 64


def test_an_upload_on_a_stalled_stream_does_not_see_later_changes(hal_sim, sim):
    stream = sim.stream()
    with hal_sim.stall(stream):
        source = np.arange(1000.0)
        x = sim.tensor(source, stream=stream)
        source[:] = 0
        del source
        others = [sim.tensor(np.full(1000, -1.0), stream=stream) for _ in range(3)]
    np.testing.assert_array_equal(x.numpy(), np.arange(1000.0))
    assert others[2].numpy()[0] == -1


def test_one_stream_reuses_its_own_blocks_without_waiting(hal_sim, sim):
    stream, x = sim.stream(), sim.zeros(1024)
    with hal_sim.stall(stream):
        for _ in range(50):
            x = hal.add(x, 1, stream=stream)
        assert sim.memory_stats().reserved <= 3 * 4096
    assert x.numpy()[0] == 50


def test_the_collector_may_drop_tensors_at_any_moment(dev):
    one = dev.tensor(np.ones(16, "float32"))
    gc.collect()
    before, thresholds = dev.memory_stats().in_use, gc.get_threshold()
    gc.set_threshold(1, 1, 1000)
    try:
        kept = []
        for number in range(300):
            cycle = [hal.multiply(one, number % 7)]
            cycle.append(cycle)
            if number % 10 == 0:
                kept.append((number % 7, cycle[0]))
    finally:
        gc.set_threshold(*thresholds)
    assert all(tensor.numpy().tolist() == [value] * 16 for value, tensor in kept)
    del kept, cycle
    gc.collect()
    assert dev.memory_stats().in_use == before


@pytest.mark.hal_sim(memory=MIB)
def test_a_full_pool_waits_for_a_busy_block_before_it_gives_up(hal_sim, sim):
    stream = sim.stream()
    stall = hal_sim.stall(stream)
    sim.zeros(MIB, "uint8", stream=stream)
    threading.Timer(0.05, stall.release).start()
    assert sim.empty(MIB, "uint8").nbytes == MIB


@pytest.mark.hal_sim(memory=MIB)
def test_the_cache_and_cycles_are_freed_before_memory_runs_out(sim):
    cycle = [sim.empty(MIB // 8, "uint8") for _ in range(4)]
    cycle.append(cycle)
    small = [sim.empty(MIB // 8, "uint8") for _ in range(4)]
    del cycle, small
    whole = sim.empty(MIB, "uint8")
    with pytest.raises(hal.OutOfMemoryError, match=r"sim:0 has no room for 4 B.*holds 1\.0 MiB"):
        sim.empty(1)
    del whole
    assert sim.zeros(2).numpy().tolist() == [0, 0]


def test_statistics_follow_allocation_and_empty_cache(sim):
    x = sim.empty(MIB, "uint8")
    stats = sim.memory_stats()
    assert (stats.in_use, stats.cached, stats.reserved) == (MIB, 0, MIB)
    del x
    assert (sim.memory_stats().in_use, sim.memory_stats().cached) == (0, MIB)
    sim.empty_cache()
    assert (sim.memory_stats().reserved, sim.memory_stats().peak_in_use) == (0, MIB)


def test_closing_a_stream_returns_its_blocks(sim):
    stream = sim.stream()
    sim.zeros(MIB, "uint8", stream=stream)
    stream.close()
    assert sim.zeros(MIB, "uint8").device.memory_stats().reserved == MIB


def test_ever_new_sizes_do_not_grow_the_cache_without_bound():
    cpu = hal.device("cpu")
    cpu.empty_cache()
    for mebibytes in range(16, 400, 8):
        cpu.empty(mebibytes * MIB, "uint8")
    stats = cpu.memory_stats()
    cpu.empty_cache()
    assert stats.cached <= 2 * max(stats.peak_in_use, 416 * MIB)


@pytest.mark.parametrize("shape", [2**45, (2**31, 2**31, 4), (-1,), (1.5,), "big", (1,) * 40])
def test_an_impossible_size_is_an_error(dev, shape):
    with pytest.raises(hal.OutOfMemoryError if shape == 2**45 else hal.ArgumentError):
        dev.empty(shape, "float32")


def test_pinned_copies_are_asynchronous_both_ways(hal_sim, sim):
    stream, host, back = sim.stream(), sim.pinned(8), sim.pinned(8)
    host.numpy(copy=False)[:] = range(8)
    x = sim.empty(8)
    with hal_sim.stall(stream):
        x.copy_from(host, stream=stream)
        assert not back.copy_from(hal.add(x, 1, stream=stream), stream=stream).query()
    assert str(back.device) == "cpu:0"
    assert hal.multiply(back, 2).numpy().tolist() == [2, 4, 6, 8, 10, 12, 14, 16]


def test_an_owner_lives_until_the_queued_work_ends(dev, pause):
    backing, stream = dev.zeros(8), dev.stream()
    if backing._view.buffer.address is None:
        with pytest.raises(hal.UnsupportedError):
            dev.wrap(4096, 8, "float32")
        return
    owner = threading.Event()
    alive = weakref.ref(owner)
    dev.synchronize()
    pause(dev.wrap(backing._view.buffer.address, 8, "float32", owner=owner), 0.05, stream)
    del owner
    assert alive() is not None
    stream.synchronize()
    assert alive() is None


FLAT = """
import gc, psutil
dev, process = hal.device({name!r}), psutil.Process()
def measure():
    dev.synchronize()
    gc.collect()
    return process.memory_info().rss, process.num_threads(), dev.memory_stats().reserved
x, stream = dev.zeros(4), dev.stream()
def churn(operations, streams):
    for _ in range(operations):
        hal.copy(x, stream=stream)
    for number in range(streams):
        other = dev.stream(kind=["in_order", "out_of_order"][number % 2])
        hal.copy(x, stream=other)
        other.close()
churn(30_000, 300)
before = measure()
churn({operations}, 10_000)
after = measure()
print(*(new - old for old, new in zip(before, after)))
"""


@pytest.mark.long
def test_a_million_operations_and_ten_thousand_streams_leave_the_process_flat(dev, python):
    name = dev.info.backend
    # The simulator is the same core under slower streams, so it gets a tenth of the operations.
    program = FLAT.format(name=name, operations=10**5 if name == "sim" else 10**6)
    memory, threads, reserved = map(int, python(program).stdout.split())
    assert memory < 12 * MIB and threads <= 0 and reserved < 4096


def test_a_request_that_fits_only_unrounded_is_served_and_its_block_reused(hal_sim, sim):
    hal_sim.set_memory(sim, MIB + 1000)
    for _ in range(2):
        assert not sim.zeros(MIB + 1000, "uint8").numpy().any()
    assert sim.memory_stats().reserved == MIB + 1000
    with pytest.raises(hal.OutOfMemoryError):
        sim.empty(MIB + 1001, "uint8")


def test_a_tensor_freed_by_the_collector_is_lent_again_only_once(sim):
    cycle = [sim.empty(1024)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert (sim.memory_stats().in_use, sim.memory_stats().cached) == (0, 4096)
    a, b = sim.tensor(np.zeros(1024, "float32")), sim.tensor(np.ones(1024, "float32"))
    assert (a.numpy()[0], b.numpy()[0]) == (0, 1)


def test_exported_pinned_memory_is_reused_after_a_device_wide_wait(sim):
    for _ in range(20):
        sim.pinned(4).numpy(copy=False)
        sim.synchronize()
    assert sim.memory_stats().pinned == 256
