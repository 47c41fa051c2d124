"""The stand-in is worth something only if it refuses the mistakes that a binding could make."""

import ctypes
import os
import signal
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest

pytestmark = pytest.mark.standin


def libraries():
    for name in ("cndev", "cndrv", "cnrt", "cnnl"):
        ctypes.CDLL(f"{os.environ['NEUWARE_HOME']}/lib64/lib{name}.so", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


def made(function, *args):
    handle = c_void_p()
    assert function(byref(handle), *args) == 0
    return handle


def opened():
    api, device = libraries(), c_uint64()
    assert api.cnInit(0) == api.cnDeviceGet(byref(device), 0) == 0
    assert api.cnCtxSetCurrent(made(api.cnSharedContextAcquire, device)) == 0
    return api


def ints(*values):
    return (c_int * len(values))(*values)


def status_of_child(work):
    child = os.fork()
    if not child:
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_device_memory_is_not_host_memory():
    api = opened()
    address = made(api.cnrtMalloc, c_size_t(8))
    assert status_of_child(lambda: len(ctypes.string_at(address, 1))) == -signal.SIGSEGV
    host = ctypes.create_string_buffer(16)
    assert api.cnrtMemcpy(address, host, c_size_t(8), 0) == 0
    assert api.cnrtMemcpy(address, host, c_size_t(9), 0) != 0
    assert api.cnrtSyncDevice() == 0
    assert api.cnrtMemcpy(address, host, c_size_t(8), 1) == 0  # CUDA's number for this direction
    assert api.cnrtSyncDevice() == 100131
    assert api.cnrtFree(address) == 0 and api.cnrtFree(address) != 0


@pytest.mark.standin(CARDS="370,370")
def test_handles_have_a_kind_a_width_and_a_card():
    api = opened()
    queue, notifier = made(api.cnrtQueueCreate), made(api.cnrtNotifierCreateWithFlags, 0)
    assert api.cnrtQueueWaitNotifier(notifier, queue, 0) == 0
    assert api.cnrtQueueWaitNotifier(queue, notifier, 0) != 0  # CNDrv's order
    assert api.cnrtQueueSync(c_void_p(queue.value & 0xFFFFFFFF)) != 0
    assert api.cnDeviceGetAttribute(byref(c_int()), 1, c_uint64(0)) != 0  # an ordinal, not a CNdev
    assert api.cnrtSetDevice(1) == 0 and api.cnrtQueueSync(queue) != 0


def test_the_driver_needs_a_context_and_does_not_survive_a_fork():
    api = libraries()
    assert api.cnrtSetDevice(0) == api.cnInit(0) == 0
    assert api.cnModuleLoadFatBinary(b"standin-fatbin 372", byref(c_void_p())) == 100201
    assert status_of_child(lambda: api.cnInit(0) == 100002) == 1


def test_cndev_checks_the_version_of_each_struct():
    api = libraries()
    assert api.cndevGetDeviceCount(ints(5, 0)) == 4
    assert api.cndevInit(0) == api.cndevGetDeviceCount(ints(5, 0)) == 0
    assert api.cndevGetDeviceCount(ints(6, 0)) == 3


@pytest.mark.standin(CARDS="370-S4")
def test_a_launch_must_have_a_legal_class_and_size():
    api, module, kernel = opened(), c_void_p(), c_void_p()
    assert api.cnModuleLoadFatBinary(b"standin-fatbin 372", byref(module)) == 0
    assert api.cnModuleGetKernel(module, b"trap", byref(kernel)) == 0
    queue = made(api.cnrtQueueCreate)
    for x, y, job_class, status in [
        (32, 1, 32, 100120),
        (12, 1, 8, 100006),
        (1, 65536, 1, 100006),
        (0, 1, 1, 100006),
        (32, 3, 16, 0),
    ]:
        assert api.cnInvokeKernel(kernel, x, y, 1, job_class, 0, queue, None, None) == status


def test_a_convolution_needs_its_layout_its_shapes_and_its_workspace():
    api = opened()
    handle, settings = made(api.cnnlCreate), made(api.cnnlCreateConvolutionDescriptor)
    geometry = ints(0, 0, 0, 0), ints(1, 1), ints(1, 1)
    assert api.cnnlSetQueue(handle, made(api.cnrtQueueCreate)) == 0
    assert api.cnnlSetConvolutionDescriptor(settings, 2, *geometry, 1, 2) == 3  # cuDNN's rank
    assert api.cnnlSetConvolutionDescriptor(settings, 4, *geometry, 1, 2) == 0

    def operand(layout, *sizes):
        tensor = made(api.cnnlCreateTensorDescriptor)
        assert api.cnnlSetTensorDescriptor(tensor, layout, 2, 4, ints(*sizes)) == 0
        return tensor, made(api.cnrtMalloc, c_size_t(1024))

    x, w, y = operand(1, 1, 5, 4, 2), operand(1, 3, 2, 2, 2), operand(1, 1, 4, 3, 3)
    needed, room = c_size_t(), made(api.cnrtMalloc, c_size_t(1024))
    question = handle, x[0], w[0], y[0], None, settings, 1, byref(needed)
    assert api.cnnlGetConvolutionForwardWorkspaceSize(*question) == 0

    def forward(x, nbytes):
        inputs = handle, settings, 1, None, *x, *w, None, None
        return api.cnnlConvolutionForward(*inputs, room, c_size_t(nbytes), None, *y)

    assert forward(x, needed.value) == 0
    assert forward(x, needed.value - 1) == 3
    assert forward(operand(0, 1, 5, 4, 2), needed.value) == 3
    assert forward(operand(1, 1, 2, 5, 4), needed.value) == 3  # sizes in cuDNN's order
