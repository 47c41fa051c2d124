"""The paths that the conformance suite cannot reach on a CPU device."""

import ctypes
import dataclasses
import gc
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import hal_core as hal
from hal_opencl import plugin
from hal_opencl.streams import OpenCLEvent


@pytest.fixture
def context(opencl):
    """A context of its own, which takes the device for a card."""
    return plugin.hal_open_device(dataclasses.replace(opencl.info, is_accelerator=True))


def test_a_cards_pinned_memory_carries_data_both_ways(context):
    stream = plugin.hal_create_stream(context, 0)
    pinned, memory = context.allocate_pinned(8), context.allocate(4)
    ctypes.memmove(pinned.address, b"abcd----", 8)
    stream.copy_to_device(memory, pinned.address, 4)
    stream.copy_to_host(pinned.address + 4, memory, 4)
    done = stream.record(False)
    stream.flush()
    assert done.wait(60)
    assert ctypes.string_at(pinned.address, 8) == b"abcdabcd"
    context.free_pinned(pinned)
    context.free(memory)


def test_allocations_stop_at_the_devices_size_until_some_are_freed(context):
    context.device = SimpleNamespace(global_mem_size=3000, max_mem_alloc_size=2000)
    with pytest.raises(hal.OutOfMemoryError, match="in one piece"):
        context.allocate(2001)
    held = context.allocate(2000)
    with pytest.raises(hal.OutOfMemoryError, match="no room"):
        context.allocate(1001)
    context.free(held)
    context.allocate(1001)


def test_host_copies_and_dropped_events_do_not_wait_for_a_stalled_queue(context):
    stream, gate = plugin.hal_create_stream(context, 0), cl.UserEvent(context.native)
    memory, source, target = context.allocate(8), np.array([7]), np.array([0])
    stream.wait(OpenCLEvent([gate]))
    try:
        stream.copy_to_device(memory, source.ctypes.data, 8)
        stream.record(False)
        stream.copy_to_host(target.ctypes.data, memory, 8)
        done = stream.record(False)
        stream.flush()
        gc.collect()
        assert not done.query()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert done.wait(60)
    assert target[0] == 7


def test_a_failed_command_shows_on_an_event_that_was_never_queried(context):
    failed, fine = cl.UserEvent(context.native), cl.UserEvent(context.native)
    failed.set_status(cl.status_code.OUT_OF_RESOURCES)
    fine.set_status(cl.command_execution_status.COMPLETE)
    failure = OpenCLEvent([failed, fine]).failure
    assert isinstance(failure, hal.BackendError)
    assert failure.code < 0
    assert OpenCLEvent([failed]).query()
    assert OpenCLEvent([fine]).failure is None


@pytest.mark.parametrize(("end", "hint"), [("greatest", 1), ("least", 4)])
def test_priorities_become_the_drivers_hints(context, monkeypatch, end, hint):
    context.info = dataclasses.replace(context.info, capability=(3, 0))
    context.device = SimpleNamespace(extensions="cl_khr_fp64")
    assert plugin.hal_priority_range(context) is None
    context.device.extensions += " cl_khr_priority_hints"
    monkeypatch.setattr(cl, "CommandQueue", lambda *given: SimpleNamespace(int_ptr=1, given=given))
    stream = plugin.hal_create_stream(context, getattr(plugin.hal_priority_range(context), end))
    # CL_QUEUE_PROPERTIES, CL_QUEUE_PROFILING_ENABLE, CL_QUEUE_PRIORITY_KHR, and high or low
    assert stream.queue.given[2] == [0x1093, 2, 0x1096, hint]


def test_a_child_forked_after_opencl_started_cannot_open_a_device(opencl, python):
    code = """
        import os, warnings
        from hal_opencl import plugin

        warnings.simplefilter("ignore", DeprecationWarning)
        device = hal.device("opencl")
        device.zeros(1, "int8").numpy()
        if os.fork() == 0:
            try:
                plugin.hal_open_device(device.info)
            except hal.DeviceLostError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in python(code)


def test_exit_waits_for_pocls_compiler_but_not_for_a_running_kernel(opencl, python, tmp_path):
    if opencl.info.is_accelerator or opencl.info.extra["platform"] != "Portable Computing Language":
        pytest.skip("needs PoCL's CPU device")
    code = """
        device = hal.device("opencl")
        endless = device.kernel("kernel void f(volatile global int *x) { while (!*x); }", "f")
        endless(device.zeros(1, "int32"), items=1)
    """
    python(code, POCL_CACHE_DIR=str(tmp_path), POCL_KERNEL_CACHE="1")
    assert list(tmp_path.rglob("f.so"))


def test_kernels_build_for_a_user_without_a_home(opencl, python):
    program = """
        import os, pwd
        for name in ("HOME", "XDG_CACHE_HOME", "PYOPENCL_NO_CACHE"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        print(hal.add(hal.device("opencl").tensor([1, 2], "float32"), 1).numpy().tolist())
    """
    assert python(program) == "[2.0, 3.0]"
