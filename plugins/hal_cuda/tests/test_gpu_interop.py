"""Memory and streams shared with PyTorch and CuPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal_core as hal

pytestmark = pytest.mark.gpu

SLOW_FILL = """
extern "C" __global__ void slow_fill(float* x, float value) {
  for (long long began = clock64(); clock64() - began < 100000000;) {}
  x[threadIdx.x] = value;
}
"""


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


@pytest.fixture
def cupy():
    import cupy

    return cupy


def test_pytorch_reads_our_pending_work_on_its_side_stream(gpu, torch):
    x, side = gpu.zeros(32, np.float32), torch.cuda.Stream()
    torch.zeros(32, device="cuda").add(1)  # loads the kernel, which would wait for everything
    gpu.kernel(SLOW_FILL, "slow_fill")(x, 7.0, items=32, stream=gpu.stream())
    with torch.cuda.stream(side):
        shared = torch.from_dlpack(x)
        assert shared.add(1).tolist() == [8] * 32
    assert shared.data_ptr() == x.__cuda_array_interface__["data"][0]


def test_we_read_pytorchs_pending_work_from_its_side_stream(gpu, torch):
    x = torch.zeros(32, device="cuda")
    hal.add(gpu.zeros(32, np.float32), 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), gpu.stream():
        torch.cuda._sleep(100_000_000)
        x.fill_(7)
        shared = hal.from_dlpack(x)
        assert hal.add(shared, 1).numpy().tolist() == [8] * 32
    assert shared.__cuda_array_interface__["data"][0] == x.data_ptr()


@pytest.mark.parametrize("protocol", ["from_dlpack", "asarray"])
def test_a_round_trip_with_cupy_on_side_streams_copies_nothing(gpu, cupy, protocol):
    fill = cupy.RawKernel(SLOW_FILL, "slow_fill")
    with cupy.cuda.Stream(non_blocking=True), gpu.stream():
        theirs = cupy.zeros(32, np.float32)
        fill((1,), (32,), (theirs, np.float32(7)))
        ours = hal.from_dlpack(theirs)
        assert hal.add(ours, 1).numpy().tolist() == [8] * 32
        gpu.kernel(SLOW_FILL, "slow_fill")(ours, 9.0, items=32)
        back = getattr(cupy, protocol)(ours)
        assert back.get().tolist() == [9] * 32
    assert back.data.ptr == theirs.data.ptr


def test_a_channels_last_tensor_of_pytorch_is_convolved_in_place(gpu, torch):
    x = torch.randn(2, 16, 9, 9, device="cuda").half().to(memory_format=torch.channels_last)
    w = torch.randn(8, 16, 3, 3, device="cuda").half().to(memory_format=torch.channels_last)
    assert hal.plan(hal.conv, x, w).entry.count("+") == 0
    y = torch.from_dlpack(hal.conv(x, w))
    assert y.is_contiguous(memory_format=torch.channels_last)
    expected = torch.nn.functional.conv2d(x.double(), w.double())
    torch.testing.assert_close(y.double(), expected, rtol=2e-3, atol=2e-2)


def test_streams_are_borrowed_and_lent(gpu, torch, cupy):
    from_torch, from_cupy, ours = (
        torch.cuda.Stream(),
        cupy.cuda.Stream(),
        gpu.stream(priority="max"),
    )
    assert gpu.borrow_stream(from_torch).handle == from_torch.cuda_stream
    assert gpu.borrow_stream(from_cupy).handle == from_cupy.ptr
    assert gpu.borrow_stream(torch.cuda.default_stream()).handle == gpu.default_stream.handle == 0
    assert ours.__cuda_stream__() == (0, ours.handle)
    assert cupy.cuda.runtime.streamGetPriority(ours.handle) == gpu.priority_range.greatest < 0
    gpu.borrow_stream(from_cupy.ptr).close()
    from_cupy.synchronize()


@pytest.mark.parametrize("handle", [-1, 2, 12345, 2**70, True, "stream", 1.5])
def test_what_is_no_stream_is_refused(gpu, handle):
    with pytest.raises(hal.ArgumentError, match="stream"):
        gpu.borrow_stream(handle)


def test_dlpack_stream_0_is_refused(gpu):
    with pytest.raises(hal.ArgumentError, match="stream=0"):
        gpu.zeros(4, np.float32).__dlpack__(stream=0)


def test_only_memory_of_the_gpu_can_be_wrapped(gpu, cupy):
    host, memory = np.zeros(256, np.float32), cupy.cuda.Memory(4 << 20)
    assert gpu.wrap(memory.ptr + 1024, (256,), np.float32, owner=memory).shape == (256,)
    for pointer in (host.ctypes.data, 4096):
        with pytest.raises(hal.ArgumentError, match="not in the memory of cuda"):
            gpu.wrap(pointer, (256,), np.float32)
    with pytest.raises(hal.ArgumentError, match="run past"):
        gpu.wrap(memory.ptr, (1 << 40,), np.float32)


def test_pytorchs_expandable_segments_can_be_imported(python, torch):
    result = python(
        """
        import torch, hal_core as hal
        print(hal.add(torch.ones(30_000_000, device="cuda"), 1).numpy().min())
        """,
        PYTORCH_ALLOC_CONF="expandable_segments:True",
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )
    assert result.stdout == "2.0\n", result.stderr


def test_an_event_that_is_still_needed_is_not_recorded_again(gpu):
    stream, fill = gpu.stream(), gpu.kernel(SLOW_FILL, "slow_fill")
    early, late = gpu.zeros(32, np.float32), gpu.zeros(32, np.float32)
    hal.add(late, 1, out=late).numpy()  # loads the kernel, which would wait for everything
    with stream:
        fill(early, 7.0, items=32)
        for _ in range(20):
            fill(late, 0.0, items=32)
        for _ in range(200):  # more than the stream keeps events for
            hal.add(late, 1, out=late)
    assert early.numpy().tolist() == [7] * 32
    assert not stream.query()
    assert late.numpy().tolist() == [200] * 32


def test_managed_memory_can_be_wrapped_up_to_its_end(gpu, cupy):
    memory = cupy.cuda.ManagedMemory(4 << 20)
    theirs = cupy.ndarray((256,), np.float32, cupy.cuda.MemoryPointer(memory, 1024))
    theirs.set(np.arange(256, dtype=np.float32))
    cupy.cuda.Device().synchronize()
    ours = gpu.wrap(memory.ptr + 1024, (256,), np.float32, owner=memory)
    assert hal.add(ours, 1, out=ours).numpy().tolist() == list(range(1, 257))
    assert theirs.get().tolist() == list(range(1, 257))
    with pytest.raises(hal.ArgumentError, match="run past"):
        gpu.wrap(memory.ptr, (1 << 40,), np.float32)


def test_managed_memory_is_imported_through_dlpack(gpu, cupy):
    memory = cupy.cuda.MemoryPointer(cupy.cuda.ManagedMemory(1024), 0)
    theirs = cupy.ndarray((256,), np.float32, memory)
    theirs.set(np.arange(256, dtype=np.float32))
    assert theirs.__dlpack_device__()[0] == 13
    ours = hal.from_dlpack(theirs)
    assert ours.device is gpu and hal.add(ours, 1).numpy().tolist() == list(range(1, 257))


def test_an_import_happens_with_the_tensors_device_current(gpu, torch):
    """A new thread has no context, as one that works on another GPU has not this one's."""
    from cupy.cuda import driver

    class Watched:
        tensor = torch.ones(4, device="cuda")
        __dlpack_device__ = tensor.__dlpack_device__

        def __dlpack__(self, **keywords):
            current.append(driver.ctxGetCurrent())
            return self.tensor.__dlpack__(**keywords)

    current = []
    gpu.zeros(1)
    with ThreadPoolExecutor(1) as thread:
        ours = thread.submit(hal.from_dlpack, Watched()).result()
    assert current == [driver.ctxGetCurrent()] and ours.numpy().tolist() == [1] * 4
