"""Launch sizing and users' kernels. Expected sizes are worked out by hand, with 4 cores a cluster.

A class is filled by 256 items a core: Union1 by 1024, Union2 by 2048, and so on.
"""

import ctypes
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal

pytestmark = pytest.mark.standin
IMAGE = b"standin-fatbin 372"
MANY = 10**6


def sized(device, items, cooperative=False):
    config = device.launch_config(items, cooperative=cooperative)
    assert config.block == (1, 1, 1) and config.grid[2] == 1
    return [config.extra["job_class"], *config.grid[:2]]


@pytest.mark.parametrize(
    ("settings", "isa", "limit", "cooperating", "class_x_y"),
    [
        ({"CARDS": "270"}, 270, 16, 16, [16, 16, 1]),
        ({"CARDS": "270", "UNION_LIMIT": 1}, 270, 1, 1, [1, 1, 16]),
        ({"CARDS": "270", "UNION_LIMIT": 4}, 270, 4, 4, [4, 4, 4]),
        ({"CARDS": "270", "UNION_LIMIT": 8}, 270, 8, 8, [8, 8, 2]),
        ({"CARDS": "290"}, 290, 64, 64, [64, 64, 1]),
        ({"CARDS": "290", "UNION_LIMIT": 1}, 290, 1, 1, [1, 1, 64]),
        ({"CARDS": "290", "UNION_LIMIT": 4}, 290, 4, 4, [4, 4, 16]),
        ({"CARDS": "290", "UNION_LIMIT": 8}, 290, 8, 8, [8, 8, 8]),
        ({"CARDS": "290", "UNION_LIMIT": 16}, 290, 16, 16, [16, 16, 4]),
        ({"CARDS": "290", "UNION_LIMIT": 32}, 290, 32, 32, [32, 32, 2]),
        *(
            ({"CARDS": card, "UNION_LIMIT": limit}, isa, limit, limit, [limit, limit, jobs])
            for card, isa in (("370", 372), ("590", 592))
            for limit, jobs in ((1, 32), (4, 8), (8, 4), (16, 2), (32, 1))
        ),
        ({"CARDS": "370-S4"}, 372, 16, 16, [16, 16, 1]),
        ({"CARDS": "370-S4", "UNION_LIMIT": 8}, 372, 8, 8, [8, 8, 3]),
        # A limit above the card's clusters, or above those that the context may use.
        ({"CARDS": "370-S4", "UNION_LIMIT": 32}, 372, 32, 32, [16, 16, 1]),
        ({"CARDS": "370", "VISIBLE_CLUSTERS": 3}, 372, 32, 32, [8, 8, 1]),
        # Unknown classes: the cores of a cluster times the raw value.
        ({"CARDS": "370", "UNION_LIMIT": 12}, 372, 12, 48, [8, 8, 4]),
        ({"CARDS": "370", "UNION_LIMIT": 255}, 372, 255, 1020, [32, 32, 1]),
        ({"CARDS": "edge"}, 322, 1, 1, [1, 1, 1]),
    ],
)
def test_much_work_takes_the_largest_legal_class(settings, isa, limit, cooperating, class_x_y):
    device = hal.device("mlu")
    limits = device.launch_limits
    assert (limits.extra["job_limit"], limits.max_cooperative_workers) == (limit, cooperating)
    assert (limits.alignment, limits.max_grid) == (128, (65535,) * 3)
    assert sized(device, MANY) == class_x_y
    assert sized(device, MANY, cooperative=True) == [*class_x_y[:2], 1]

    kernel = device.kernel(b"standin-fatbin %d" % isa, "describe_launch")
    seen = device.zeros((4,), "int32")
    kernel(seen, items=MANY)
    job_class, x, y = class_x_y
    assert seen.numpy().tolist() == [x, y, 1, job_class]


def test_little_work_takes_the_class_that_it_fills():
    device = hal.device("mlu")
    for items, job_class in {1: 1, 1023: 1, 1024: 4, 2047: 4, 2048: 8, 8191: 16, 8192: 32}.items():
        assert sized(device, items, cooperative=True) == [job_class, job_class, 1]
    assert sized(device, 256) == [1, 1, 1]
    assert sized(device, 1000) == [1, 1, 4]
    assert sized(device, 3000) == [8, 8, 2]


def test_each_tasks_share_starts_on_128_bytes():
    device = hal.device("mlu")
    assert device.launch_config(MANY).items_per_worker == 31360  # 10**6 / 32, up to 245 * 128
    config = device.launch_config(2**63 - 1)
    assert config.workers * config.items_per_worker >= 2**63 - 1


def test_the_limit_is_read_live_and_in_the_calling_thread():
    device = hal.device("mlu")
    kernel, seen = device.kernel(IMAGE, "describe_launch"), device.zeros((4,), "int32")
    stale = device.launch_config(MANY)
    driver, context = ctypes.CDLL(None), ctypes.c_void_p()
    driver.cnCtxGetCurrent(ctypes.byref(context))
    assert driver.cnSetCtxConfigParam_pt(context, 2, ctypes.byref(ctypes.c_uint64(8))) == 0

    assert device.launch_limits.extra["job_limit"] == 8
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: device.launch_limits.extra["job_limit"]).result() == 32
    with pytest.raises(hal.ArgumentError, match=r"now allows 1 \(BLOCK\), 4 \(UNION1\), 8"):
        kernel(seen, config=stale)


def test_a_kernel_from_bytes_or_a_file_gets_its_arguments_and_covers_its_items():
    device = hal.device("mlu")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cnfatbin")
        path.write_bytes(IMAGE)
        kernels = [device.kernel(code, "add_scaled") for code in (IMAGE, path, str(path))]
    for kernel, items, scale in zip(
        kernels, (5, 1025, 100_003), (-1.5, np.float32(-1.5), -1.5), strict=True
    ):
        values = np.arange(items, dtype=np.float32)
        x, y = device.tensor(values), device.tensor(values)
        config = device.launch_config(items, kernel=kernel)
        kernel(y, x, scale, items, np.int16(config.items_per_worker), config=config, reads=[x])
        assert np.array_equal(y.numpy(), -0.5 * values)


def test_bad_code_and_bad_launches_are_refused_in_plain_words():
    device = hal.device("mlu")
    for code, name, words in [
        (IMAGE, "absent", "no kernel called 'absent'"),
        (b"standin-fatbin 592", "trap", "built for ISA 372"),
        (b"", "trap", "path of a cnfatbin"),
        ("__mlu_global__ void f() {}", "f", "cncc"),
        (os.devnull + "\0", "f", "path of a cnfatbin"),
    ]:
        with pytest.raises(hal.ArgumentError, match=words):
            device.kernel(code, name)

    kernel, seen = device.kernel(IMAGE, "describe_launch"), device.zeros((4,), "int32")
    config = device.launch_config(2048, cooperative=True)
    for changes, words in [
        ({"grid": (4, 1, 1)}, "multiple of the 8 cores"),
        ({"grid": (8, 2, 1)}, "has 8, not 16"),
        ({"extra": {"job_class": 64}}, "job_class is 64"),
        ({"extra": {"job_class": "union1"}}, "job_class is 'union1'"),
    ]:
        with pytest.raises(hal.ArgumentError, match=words):
            kernel(seen, config=replace(config, **changes))
    for number in (2**64, 1e300):
        with pytest.raises(hal.ArgumentError, match=r"Argument 1 .* does not fit"):
            kernel(seen, number, config=config)
    with pytest.raises(hal.BackendError, match="cnInvokeKernel"):
        kernel(config=config)
