"""Queues, notifiers, memory and the per-thread context."""

import contextlib
import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal_core as hal
from hal_core.runtime.device import device_state

pytestmark = pytest.mark.standin
IMAGE = b"standin-fatbin 372"
both_releases = pytest.mark.parametrize("settings", [{"build": "old"}, {"build": "new"}])


def neuware():
    """The libraries as another user of them sees them, once the plugin has loaded them."""
    return ctypes.CDLL(None)


def fetch(function, kind, *args):
    value = kind()
    assert getattr(neuware(), function)(*args, ctypes.byref(value)) == 0
    return value.value


@contextlib.contextmanager
def stalled(device, stream):
    reader, writer = os.pipe()
    device.kernel(IMAGE, "wait_for_byte")(reader, items=1, stream=stream)
    try:
        yield
    finally:
        os.write(writer, b"x")


def test_priorities_run_from_7_to_0_and_reach_the_queue():
    device = hal.device("mlu")
    assert (device.priority_range.least, device.priority_range.greatest) == (7, 0)
    for priority, expected in {"min": 7, "default": 4, "max": 0, 3: 3}.items():
        stream = device.stream(priority=priority)
        queue = ctypes.c_void_p(stream.handle)
        assert fetch("cnrtQueueGetPriority", ctypes.c_int, queue) == stream.priority == expected


@pytest.mark.standin(QUIRKS="fewer_priorities")
def test_a_clamped_priority_is_not_passed_off_as_the_one_asked_for():
    with pytest.raises(hal.BackendError, match="gave priority 2 to a queue that asked for 0"):
        hal.device("mlu").stream(priority="max")


@both_releases
def test_a_stalled_queue_holds_back_its_readers_and_nobody_else(settings):
    device = hal.device("mlu")
    slow, reader, free = device.stream(), device.stream(), device.stream()
    x = device.tensor(np.ones(4, np.float32))
    device.synchronize()
    with stalled(device, slow):
        doubled = hal.add(x, x, stream=slow)
        tripled = hal.add(doubled, x, stream=reader)
        assert hal.multiply(x, 5, stream=free).numpy().tolist() == [5] * 4
        assert not slow.query() and not reader.query()
        assert neuware().cnrtPeekAtLastError() == 0
        with pytest.raises(hal.WaitTimeoutError):
            reader.synchronize(timeout=0.01)
    assert tripled.numpy().tolist() == [3] * 4


def test_an_event_is_not_held_up_by_what_others_queue_behind_it():
    device = hal.device("mlu")
    ours = device.stream()
    event = ours.record(timing=True)
    with stalled(device, device.borrow_stream(ours.handle)):
        event.synchronize(timeout=60)
        assert neuware().cnrtQueueQuery(ctypes.c_void_p(ours.handle)) != 0


@pytest.mark.standin(CARDS="370,370")
def test_another_librarys_device_and_context_are_put_back():
    first, second = hal.devices("mlu")
    first.zeros((1,), "int8").numpy()
    before = fetch("cnCtxGetCurrent", ctypes.c_void_p)
    assert hal.add(second.tensor(np.float32([1, 2])), 1).numpy().tolist() == [2, 3]
    assert fetch("cnrtGetDevice", ctypes.c_int) == 0
    assert before and fetch("cnCtxGetCurrent", ctypes.c_void_p) == before

    assert neuware().cnrtSetDevice(1) == 0  # CNDrv's context is still that of the first card.
    assert hal.add(first.tensor(np.float32([1, 2])), 1).numpy().tolist() == [2, 3]
    assert fetch("cnrtGetDevice", ctypes.c_int) == 1


@pytest.mark.standin(CARDS="370,370")
def test_new_threads_use_both_cards_at_once():
    devices = hal.devices("mlu")

    def work(number):
        device = devices[number % 2]
        with device.stream():
            x = device.tensor(np.full((number + 1, 3), number, np.float32))
            for _ in range(20):
                x = hal.add(x.to(device), 1)
            return hal.softmax(x).to(devices[1 - number % 2]).numpy(), x.numpy()

    with ThreadPoolExecutor(4) as threads:
        for number, (shares, x) in enumerate(threads.map(work, range(8))):
            assert np.allclose(shares, 1 / 3) and (x == number + 20).all()


@both_releases
def test_a_fault_that_only_a_sync_reports_never_gives_numbers(settings):
    device = hal.device("mlu")
    x = device.tensor(np.ones(4, np.float32))
    hal.add(x, 1).numpy()
    with pytest.raises(hal.DeviceLostError, match="100132"):
        device.kernel(IMAGE, "trap")(items=1)
        hal.add(x, 1).numpy()
    with pytest.raises(hal.DeviceLostError):
        device.zeros((2,), "int8")


@pytest.mark.parametrize(
    "code", [100003, 100016, *range(100123, 100128), 100130, *range(100134, 100139)]
)
def test_every_fatal_code_loses_the_device_whichever_call_gives_it(code):
    x = hal.device("mlu").tensor(np.ones(4, np.float32))
    os.environ["STANDIN_FAIL"] = f"cnrtMemcpyAsync={code}"
    with pytest.raises(hal.DeviceLostError, match=str(code)):
        x.numpy()


@pytest.mark.parametrize("code", [100053, 100061])
def test_a_queue_for_which_there_is_no_memory_is_out_of_memory(code):
    device = hal.device("mlu")
    os.environ["STANDIN_FAIL"] = f"cnrtQueueCreateWithPriority={code}"
    with pytest.raises(hal.OutOfMemoryError, match=str(code)):
        device.stream().synchronize()


def test_a_failed_call_names_itself_and_leaves_the_stream_usable():
    device = hal.device("mlu")
    x = device.tensor(np.zeros(4, np.float32))
    hal.softmax(x)
    os.environ["STANDIN_FAIL"] = "cnnlSoftmaxForward_v2=6"
    with pytest.raises(hal.BackendError) as caught:
        hal.softmax(x)
    assert (caught.value.call, caught.value.code) == ("cnnlSoftmaxForward_v2", 6)
    del os.environ["STANDIN_FAIL"]
    assert hal.softmax(x).numpy().tolist() == [0.25] * 4


@pytest.mark.parametrize("settings", [{"USED_MB": 23308 - 64}, {"CAP_MB": 64}])
def test_a_full_card_or_a_memory_cap_raises_and_recovers(settings):
    device = hal.device("mlu")
    held = device.empty((40 << 20,), "uint8")
    with pytest.raises(hal.OutOfMemoryError):
        device.empty((48 << 20,), "uint8")
    del held
    assert device.empty((48 << 20,), "uint8").shape == (48 << 20,)


@pytest.mark.standin(QUIRKS="loose_alignment")
def test_memory_is_aligned_even_if_cnrts_is_not():
    device = hal.device("mlu")
    context = device_state(device).context
    device.synchronize()
    buffer = context.allocate(1000)
    assert buffer.handle % 128 and buffer.address % 128 == 0
    context.free(buffer)
    values = np.arange(1 << 18, dtype=np.int32)
    assert np.array_equal(device.tensor(values).numpy(), values)


def allocated(nbytes):
    address = ctypes.c_void_p()
    assert neuware().cnrtMalloc(ctypes.byref(address), ctypes.c_size_t(nbytes)) == 0
    return address.value


@pytest.mark.standin(CARDS="370,370")
def test_the_driver_is_asked_whose_memory_a_pointer_is():
    first, second = hal.devices("mlu")
    first.zeros((1,), "int8").numpy()
    address, later, host = allocated(16), allocated(16), np.zeros(16, np.uint8)
    for device, pointer, size in (
        (first, host.ctypes.data, 16),
        (first, address, 17),
        (first, address, later + 16 - address),  # Its two ends are the card's.
        (second, address, 16),
    ):
        with pytest.raises(hal.ArgumentError, match="not all in the memory of"):
            device.wrap(pointer, (size,), "uint8")
    inside = first.wrap(address + 4, (3,), "int32")
    inside.copy_from(np.int32([3, 1, 4]))
    assert inside.numpy().tolist() == [3, 1, 4]


@pytest.mark.standin(CARDS="370,370")
def test_only_this_cards_queues_are_borrowed():
    first, second = hal.devices("mlu")
    x = first.zeros((4,), "int32")
    queue = fetch("cnrtQueueCreate", ctypes.c_void_p)
    x.copy_from(np.int32([3, 1, 4, 1]), stream=first.borrow_stream(queue))
    assert x.numpy().tolist() == [3, 1, 4, 1]
    for device, stream in ((second, queue), (first, 0), (first, "queue"), (first, True)):
        with pytest.raises(hal.ArgumentError, match=r"[Qq]ueue"):
            device.borrow_stream(stream)


@both_releases
def test_streams_kernels_and_descriptors_are_given_back(settings):
    from hal_core.contract import SoftmaxProblem, TensorSpec
    from hal_mlu.entries import softmax

    device = hal.device("mlu")
    x = device.tensor(np.zeros((2, 3), np.float32))
    spec = TensorSpec(shape=(2, 3, 1), strides=(3, 1, 1), dtype=x.dtype, alignment=64)

    def live_after(rounds):
        for _ in range(rounds):
            stream = device.stream()
            hal.softmax(x, stream=stream)
            stream.close()
            device.kernel(IMAGE, "trap")
            softmax.entries(device_state(device).context, SoftmaxProblem(x=spec, y=spec))
        gc.collect()
        device.synchronize()
        return neuware().standin_live_handles()

    # Notifiers are kept for reuse, so a few more may be needed at once.
    settled = live_after(5)
    assert live_after(50) < settled + 25
