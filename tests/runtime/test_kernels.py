import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, seed, settings, strategies as st

import hal_core as hal


def test_every_launch_is_legal_and_covers_each_item_once(dev):
    limits = dev.launch_limits

    @seed(2)
    @settings(
        max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.one_of(st.integers(0, 5000), st.integers(0, 2**40)), st.booleans())
    @example(0, False)
    @example(2**40, True)
    def check(items, cooperative):
        config = dev.launch_config(items, cooperative=cooperative)
        for sizes, most in ((config.grid, limits.max_grid), (config.block, limits.max_block)):
            assert all(1 <= size <= top for size, top in zip(sizes, most, strict=True))
        assert np.prod(config.block) <= limits.max_block_workers
        assert not cooperative or config.workers <= limits.max_cooperative_workers
        assert config.workers * config.items_per_worker >= items
        if items <= 5000:
            share = config.items_per_worker
            runs = [range(w * share, min((w + 1) * share, items)) for w in range(config.workers)]
            assert [item for run in runs for item in run] == list(range(items))

    check()


@pytest.mark.parametrize("items", [-1, 2**63, 1.5, "3", None])
def test_a_bad_number_of_items_is_refused(dev, items):
    with pytest.raises(hal.ArgumentError):
        dev.launch_config(items)


def test_a_kernel_writes_each_tensor_unless_reads_lists_it(hal_sim, sim):
    kernel = sim.kernel(lambda config, tensor: None, "touch")
    x, stalled, other = sim.zeros(4), sim.stream(), sim.stream()
    with hal_sim.stall(stalled):
        hal.add(x, 1, stream=stalled)
        kernel(x, items=1, reads=[x], stream=other).synchronize(timeout=60)
        with pytest.raises(hal.WaitTimeoutError):
            kernel(x, items=1, stream=other).synchronize(timeout=0.02)


def test_no_launch_is_made_for_no_items(sim):
    calls = []
    kernel = sim.kernel(lambda config: calls.append(config.workers), "count")
    kernel(items=0).synchronize()
    kernel(config=sim.launch_config(0)).synchronize()
    kernel(config=hal.LaunchConfig(grid=(2, 3, 1))).synchronize()
    assert calls == [6]


def test_bad_launches_are_refused_before_anything_runs(hal_sim, sim):
    calls = []
    kernel, x = sim.kernel(lambda *args: calls.append(args), "count"), sim.zeros(4)
    for args, keywords in [
        ((x,), {}),
        ((x,), {"items": 1, "config": sim.launch_config(1)}),
        ((x,), {"config": hal.LaunchConfig(grid=(1, 65536, 1))}),
        ((x,), {"config": hal.LaunchConfig(grid=(1, 1, 1), block=(64, 32, 1))}),
        ((x,), {"config": hal.LaunchConfig(grid=(0, 1, 1))}),
        ((x,), {"config": (1, 1, 1)}),
        ((x,), {"items": 1, "reads": [sim.zeros(4)]}),
        (("text",), {"items": 1}),
        ((np.ones(4),), {"items": 1}),
        ((hal_sim.devices[1].zeros(4),), {"items": 1}),
    ]:
        with pytest.raises(hal.ArgumentError):
            kernel(*args, **keywords)
    sim.synchronize()
    assert not calls
