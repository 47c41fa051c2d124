"""Users' own kernels, as LLVM IR and as ctypes functions."""

import ctypes
import gc
from ctypes import CFUNCTYPE, c_bool, c_double, c_float, c_int8, c_int64, c_uint64, c_void_p

import numpy as np
import pytest

import hal_core as hal

SCALE = """
define void @scale(i64 %begin, i64 %end, ptr %x, float %factor) {
entry:
  br label %test
test:
  %i = phi i64 [ %begin, %entry ], [ %next, %body ]
  %more = icmp slt i64 %i, %end
  br i1 %more, label %body, label %done
body:
  %place = getelementptr float, ptr %x, i64 %i
  %value = load float, ptr %place
  %scaled = fmul float %value, %factor
  store float %scaled, ptr %place
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}
"""


def function(*parameters, body=lambda *arguments: None):
    return CFUNCTYPE(None, c_int64, c_int64, *parameters)(body)


@pytest.fixture
def cpu():
    return hal.device("cpu")


@pytest.mark.parametrize("items", [1, 7, 1000, 100_003])
def test_ir_runs_once_on_each_item_and_on_no_more(cpu, items):
    x = cpu.tensor(np.ones(items + 50, np.float32))
    cpu.kernel(SCALE, "scale")(x, 3, items=items, stream=cpu.stream())
    assert x.numpy().tolist() == [3] * items + [1] * 50


def test_a_graph_keeps_its_kernel_and_arguments(cpu):
    x, stream = cpu.tensor(np.ones(999, np.float32)), cpu.stream()
    with stream.capture() as graph:
        cpu.kernel(SCALE, "scale")(x, 2.0, items=999)
    gc.collect()
    for _ in range(3):
        graph.replay()
    assert x.numpy().tolist() == [8] * 999


def test_numbers_arrive_as_the_types_that_the_function_declares(cpu):
    got = []
    types = (c_int8, c_float, c_uint64, c_double, c_bool, ctypes.c_int32, ctypes.c_uint16, c_int64)
    sent = (-128, np.float32(0.5), 2**64 - 1, 0.1, True, np.int64(-7), 65535, -(2**63))
    cpu.kernel(function(*types, body=lambda *arguments: got.append(arguments)), "f")(*sent, items=1)
    assert got == [(0, 1, *sent)]


def test_workers_past_the_last_item_get_empty_runs(cpu):
    runs = []
    config = hal.LaunchConfig(grid=(4, 1, 1), items_per_worker=2**62, extra={"items": 2**62 + 5})
    cpu.kernel(function(body=lambda *run: runs.append(run)), "f")(config=config)
    assert sorted(runs) == [(0, 2**62), (2**62, 2**62 + 5), *[(2**62 + 5, 2**62 + 5)] * 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x,), "takes 2 arguments"),
        (lambda x: (4096, 1), "Argument 1 .* must be a tensor"),
        (lambda x: (x, x), "Argument 2 .* is a tensor"),
        (lambda x: (x, 128), "fits int8"),
        (lambda x: (x, 1.5), "fits int8"),
    ],
)
def test_arguments_that_do_not_fit_the_signature_are_refused(cpu, arguments, message):
    kernel = cpu.kernel(function(c_void_p, c_int8), "f")
    with pytest.raises(hal.ArgumentError, match=message):
        kernel(*arguments(cpu.zeros((4,), np.float32)), items=4)


def with_body(body, declarations=""):
    return f"{declarations}\ndefine void @f(i64 %begin, i64 %end) {{\n{body}\nret void\n}}"


BAD_CODE = {
    "C source": ("void f(long begin, long end) {}", "not LLVM IR"),
    "a null byte": (with_body("") + "\0", "not LLVM IR"),
    "another name": (SCALE, "no function called 'f'. It has: scale"),
    "no begin and end": ("define void @f(ptr %x) { ret void }", "int64_t begin"),
    "a result": ("define i32 @f(i64 %a, i64 %b) { ret i32 0 }", "returns void"),
    "a vector": ("define void @f(i64 %a, i64 %b, <4 x float> %v) { ret void }", "only pointers"),
    "invalid IR": (with_body("%a = add i64 %b, 1\n%b = add i64 %a, 1"), "does not compile"),
    "a missing function": (with_body("call void @gone()", "declare void @gone()"), "gone"),
    "a GPU's instruction": (
        with_body("call void @llvm.amdgcn.s.barrier()", "declare void @llvm.amdgcn.s.barrier()"),
        "does not compile",
    ),
    "a number": (4096, "ctypes function"),
    "a null pointer": (CFUNCTYPE(None, c_int64, c_int64)(), "no code"),
    "no argtypes": (ctypes.CDLL(None)["labs"], "argtypes"),
    "a library without it": (ctypes.CDLL(None), "library that has 'f'"),
    "needs the GIL": (ctypes.PYFUNCTYPE(None, c_int64, c_int64)(print), "GIL"),
    "a Python object": (function(ctypes.py_object), "only pointers"),
}


@pytest.mark.parametrize("fault", BAD_CODE)
def test_code_that_cannot_run_is_refused_and_the_process_lives(cpu, fault):
    code, message = BAD_CODE[fault]
    with pytest.raises(hal.ArgumentError, match=message):
        cpu.kernel(code, "f")


def test_launches_are_sized_by_threads_and_cache(open_cpu):
    cpu = open_cpu(threads=4, l2_bytes=1 << 20)
    assert cpu.launch_limits.max_cooperative_workers == 4
    assert cpu.launch_config(10**6, cooperative=True).workers == 4
    assert cpu.launch_config(4).workers == 4
    assert cpu.launch_config(10**9).items_per_worker * 16 <= 1 << 20
