"""What the pool gives back on the host reaches the system, and does not stay in the C heap."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

WITH_AND_WITHOUT_THE_PLUGIN = pytest.mark.parametrize("disabled", ["", "cpu"])
PRELUDE = """
import mmap, os
host = hal.from_dlpack(np.zeros(1)).device
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
"""


@WITH_AND_WITHOUT_THE_PLUGIN
@pytest.mark.parametrize("size", [100_000, 400_000, 3_000_000])
def test_empty_cache_gives_each_burst_back_to_the_system(python, disabled, size):
    program = f"""
data, kept, total = np.ones({size}, "uint8"), [], 200 << 20
before = resident()
for _ in range(3):
    burst = [host.tensor(data) for _ in range(total // data.size)]
    assert resident() - before > 0.9 * total
    kept += burst[::-60]  # They keep the heap from shrinking at its end.
    del burst
    host.empty_cache()
    assert resident() - before < host.memory_stats().reserved + 0.15 * total
assert all(tensor.numpy().all() for tensor in kept)
"""
    python(PRELUDE + program, HAL_DISABLE_PLUGINS=disabled)


@WITH_AND_WITHOUT_THE_PLUGIN
def test_a_forked_child_has_its_own_copy_of_a_large_block(python, disabled):
    program = """
array = host.tensor(np.ones(1 << 20)).numpy(copy=False)
if not os.fork():
    array += 1
    os._exit(int(array.min() != 2))
assert os.wait()[1] == 0 and array.max() == 1
"""
    python(PRELUDE + program, HAL_DISABLE_PLUGINS=disabled)
