import ctypes
import gc
import time
import weakref

import numpy as np
import pytest

import hal_core as hal
from hal_core.runtime.device import device_state


@pytest.fixture
def dev():
    return hal.device("cpu")


class Producer:
    """A library that has only DLPack, of the legacy kind if asked."""

    def __init__(self, array, legacy=False):
        self.array, self.legacy = array, legacy

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        if self.legacy and "max_version" in keywords:
            raise TypeError("unexpected keyword")
        return self.array.__dlpack__(**keywords)


@pytest.mark.parametrize("wrap", [lambda a: a, Producer, lambda a: Producer(a, legacy=True)])
def test_a_numpy_round_trip_copies_nothing(dev, wrap):
    array = np.arange(12.0).reshape(3, 4)[:, ::2]
    tensor = hal.from_dlpack(wrap(array))
    hal.add(tensor, 1, out=tensor, stream=dev.stream())
    back = np.from_dlpack(tensor)
    assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
    assert array[1].tolist() == [5, 7]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_a_torch_round_trip_copies_nothing(dev, name):
    torch = pytest.importorskip("torch")
    source = torch.arange(6).reshape(2, 3).to(getattr(torch, name)).T
    tensor = hal.from_dlpack(source, stream=dev.stream())
    back = torch.from_dlpack(tensor)
    assert tensor.dtype.name == name
    assert (back.data_ptr(), back.stride(), back.dtype) == (source.data_ptr(), (1, 3), source.dtype)
    assert torch.equal(torch.from_dlpack(tensor[::-1]), source.flip(0))
    with pytest.raises(hal.ArgumentError, match="detach"):
        hal.softmax(torch.ones(2, requires_grad=True))


def test_an_export_waits_for_queued_work(dev, pause):
    stream, x = dev.stream(), dev.zeros(8)
    pause(x, 0.05, stream)
    hal.add(x, 7, out=x, stream=stream)
    assert np.from_dlpack(x).tolist() == [7] * 8


def test_overlapping_imports_are_ordered_against_each_other(dev, pause):
    array, slow, fast = np.zeros(12), dev.stream(), dev.stream()
    left, right, middle = (hal.from_dlpack(part) for part in (array[:5], array[7:], array[3:9]))
    for part in (left, right):
        pause(part, 0.02, slow)
        hal.add(part, 1, out=part, stream=slow)
    assert hal.multiply(middle, 2, stream=fast).numpy().tolist() == [2, 2, 0, 0, 2, 2]
    pause(left, 0.02, slow)
    hal.add(left, 1, out=left, stream=slow)
    assert dev.tensor(array).numpy()[0] == 2


def test_an_import_of_an_export_follows_the_original(dev, pause):
    x, slow = dev.zeros(8), dev.stream()
    again = hal.from_dlpack(np.from_dlpack(x)[2:])
    pause(x, 0.02, slow)
    hal.add(x, 3, out=x, stream=slow)
    assert again.numpy().tolist() == [3] * 6
    with pytest.raises(hal.ArgumentError, match="overlaps"):
        hal.softmax(x[:6], out=again)


@pytest.mark.parametrize("wrap", [lambda a: a, Producer])
def test_read_only_memory_stays_read_only_both_ways(wrap):
    array = np.ones(4)
    array.flags.writeable = False
    tensor = hal.from_dlpack(wrap(array))
    assert hal.add(tensor, 1).numpy()[0] == 2
    assert not np.from_dlpack(tensor[1:]).flags.writeable
    with pytest.raises(BufferError):
        tensor.__dlpack__()
    for write in (lambda: hal.add(np.ones(4), 1, out=tensor), lambda: tensor.copy_from(array)):
        with pytest.raises(hal.ArgumentError, match="read-only"):
            write()
    assert np.from_dlpack(hal.add(tensor, 1)).flags.writeable


def test_a_deleter_is_safe_from_a_native_thread_without_the_gil(dev):
    array = np.ones(4)
    alive = weakref.ref(array)
    capsule = hal.from_dlpack(Producer(array)).__dlpack__(max_version=(1, 0))
    del array
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    used = b"used_dltensor_versioned"
    api.PyCapsule_SetName(ctypes.py_object(capsule), used)
    del capsule
    assert alive() is not None
    deleter = ctypes.c_void_p.from_address(managed + 16)
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.pthread_create(ctypes.byref(thread), None, deleter, ctypes.c_void_p(managed)) == 0
    assert libc.pthread_join(thread, None) == 0
    assert alive() is None


def test_dropping_a_capsule_does_not_swallow_an_exception(dev):
    with pytest.raises(ZeroDivisionError):
        [dev.zeros(4).__dlpack__(), 1 / 0]


def test_exported_memory_is_not_reused_while_the_consumer_lives(dev):
    array = np.from_dlpack(dev.tensor(np.full(64, 5.0)))
    gc.collect()
    others = [dev.zeros(64, "float64") for _ in range(8)]
    assert array.tolist() == [5] * 64 and len(others) == 8


def test_a_device_without_a_dlpack_code_exports_only_a_host_copy(sim):
    x = sim.tensor([1.0, 2.0])
    with pytest.raises(BufferError):
        x.__dlpack__()
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    assert not hasattr(x, "__cuda_array_interface__") and not hasattr(
        sim.stream(), "__cuda_stream__"
    )


def test_wrap_uses_byte_strides_and_refuses_what_is_not_memory(dev):
    array = np.arange(6.0)
    wrapped = dev.wrap(array.ctypes.data + 40, (3,), "float64", strides=(-16,), owner=array)
    assert wrapped.numpy().tolist() == [5, 3, 1]
    start = array.ctypes.data
    for pointer, strides in [
        (0, None),
        (8, None),
        (start + 1, None),
        (start, (3,)),
        (start, (8, 8)),
        (start, (2**60,)),
        (-8, None),
        (2**70, None),
    ]:
        with pytest.raises(hal.ArgumentError):
            dev.wrap(pointer, (3,), "float64", strides=strides)


def test_ten_thousand_imports_leave_nothing_behind(dev):
    from hal_core.runtime.tensors import foreign

    big = np.ones(10_050)
    for start in range(10_000):
        hal.from_dlpack(big[start : start + 50])
    gc.collect()
    hal.from_dlpack(big)
    assert len(foreign._maps[device_state(dev)]._records) < 1000


@pytest.mark.parametrize("wrap", [lambda a: a, Producer, lambda a: a.view(np.recarray)])
def test_any_host_array_is_read_after_queued_writes_and_may_then_be_reused(dev, pause, wrap):
    array, target, stream = np.zeros(4), dev.empty(4, "float64"), dev.stream()
    pause(array, 0.02, stream)
    hal.add(array, 1, out=array, stream=stream)
    assert dev.tensor(wrap(array)).numpy()[0] == 1
    pause(target, 0.02, stream)
    target.copy_from(wrap(array), stream=stream)
    array[:] = 9
    assert target.numpy()[0] == 1


def test_finished_work_lets_go_of_its_arrays_at_the_next_import(dev):
    stream, array = dev.stream(), np.ones(4)
    alive = weakref.ref(array)
    hal.add(array, 1, stream=stream)
    del array
    for _ in range(6000):
        if alive() is not None:
            time.sleep(0.005)
            with stream:
                hal.plan(hal.add, np.ones(4), 1)
    assert alive() is None


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["tensor", "host", "converting", "layer"])
def test_a_copy_of_a_torch_tensor_waits_for_torch(way):
    import torch

    gpu, cpu = hal.device("cuda"), hal.device("cpu")
    ways = {
        "tensor": gpu.tensor,
        "host": cpu.tensor,
        "converting": lambda source: (t := cpu.empty((1, 1, 1), "float64"), t.copy_from(source))[0],
        "layer": lambda source: hal.Conv(source)(gpu.tensor([[[1]]], "float32")),
    }
    source = torch.zeros(1, 1, 1, device="cuda")
    assert ways[way](source).numpy().item() == 0  # Compiles all that is needed.
    side = torch.cuda.Stream(priority=-1)
    assert gpu.borrow_stream(side).priority == -1
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        assert ways[way](source.fill_(7)).numpy().item() == 7
