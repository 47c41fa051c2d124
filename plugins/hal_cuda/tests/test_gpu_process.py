"""The life of a process that uses a GPU."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import hal_core as hal
from hal_core.contract.toolkit import Helper
from hal_cuda import probe
from hal_cuda.plugin import hal_enumerate_devices

pytestmark = pytest.mark.gpu

EVERYTHING_ALIVE = """
import os, sys, numpy as np, hal_core as hal
gpu = hal.device("cuda")
stream = gpu.stream()
x = gpu.tensor(np.ones((8, 8, 8, 8), np.float32))
layer, pinned = hal.Conv(x, padding=1), gpu.pinned((4,), np.float32)
kernel = gpu.kernel("__global__ void f() { for (auto t = clock64(); clock64() - t < 1e8;); }", "f")
with stream.capture() as graph:
    y = hal.softmax(hal.matmul(layer(x), x[0, 0, :3]))
event, capsule = graph.replay(), x.__dlpack__()
"""


def driver_shows(**variables):
    with Helper(probe.devices, variables=variables) as helper:
        return helper.answer()


def test_nvml_and_the_driver_describe_the_same_devices():
    from_nvml = [(i.uuid[4:], i.compute_units, *i.capability) for i in hal_enumerate_devices()]
    keys = ("uuid", "multiprocessors", "major", "minor")
    assert from_nvml == [tuple(device[key] for key in keys) for device in driver_shows()]


def test_visibility_is_read_as_this_driver_reads_it(gpu, one_card_cases, monkeypatch):
    settings = [*one_card_cases(gpu.info.uuid), gpu.info.uuid[4:]]
    with ThreadPoolExecutor(4) as pool:
        shown = list(pool.map(lambda value: driver_shows(CUDA_VISIBLE_DEVICES=value), settings))
    for setting, devices in zip(settings, shown, strict=True):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        found = [info.uuid[4:] for info in hal_enumerate_devices()]
        assert found == [device["uuid"] for device in devices], setting


def test_a_child_forked_after_listing_can_use_the_gpu(python):
    result = python(
        """
        import os, hal_core as hal
        gpu = hal.device("cuda")
        gpu.usage(), gpu.libraries
        if os.fork() == 0:
            print(hal.add(gpu.zeros(1, "float32"), 3).numpy(), flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert result.stdout == "[3.]\n", result.stderr


def test_a_child_of_a_parent_that_used_cupy_is_told_to_spawn(python):
    result = python(
        """
        import os, cupy, hal_core as hal
        cupy.cuda.runtime.malloc(1)
        if os.fork() == 0:
            try:
                hal.device("cuda").zeros(1, "float32")
            except hal.HalError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert '"spawn"' in result.stdout, result.stderr


def test_a_forked_child_frees_nothing_of_its_parents(python):
    program = """
        expected = y.numpy()
        if os.fork() == 0:
            del stream, x, y, layer, pinned, kernel, graph, event, capsule
            import gc; gc.collect()
            sys.exit(0)
        status = os.wait()[1]
        graph.replay()
        print(status, np.array_equal(y.numpy(), expected))
    """
    result = python(EVERYTHING_ALIVE + textwrap.dedent(program))
    assert result.stdout == "0 True\n", result.stderr


def test_exit_with_queued_work_is_quiet(python):
    result = python(EVERYTHING_ALIVE + "kernel(items=1, stream=stream); graph.replay()")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_fault_is_reported_as_a_lost_device_from_then_on(python):
    program = """
        gpu.kernel('__global__ void f() { asm("trap;"); }', "f")(items=1)
        for attempt in (gpu.synchronize, lambda: layer(x).numpy(), graph.replay, gpu.stream):
            try:
                attempt()
            except hal.DeviceLostError:
                print("lost")
    """
    result = python(EVERYTHING_ALIVE + textwrap.dedent(program))
    assert (result.stdout, result.stderr, result.returncode) == ("lost\n" * 4, "", 0)


def test_a_thread_gets_back_the_context_that_it_had(python):
    result = python(
        """
        import numpy as np, hal_core as hal
        from cupy.cuda import driver
        gpu = hal.device("cuda")
        x = gpu.tensor(np.ones((1, 1, 3), np.float32))
        other = driver.ctxCreate(0)
        print(hal.conv(x, hal.add(x, 1)).numpy().item(), driver.ctxGetCurrent() == other)
        """
    )
    assert result.stdout == "6.0 True\n", result.stderr


def test_an_impossible_allocation_leaves_the_gpu_usable(gpu):
    with pytest.raises(hal.OutOfMemoryError):
        gpu.empty(gpu.info.total_memory * 2, "uint8")
    assert hal.add(gpu.zeros(1, "float32"), 2).numpy().item() == 2
