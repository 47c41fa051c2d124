"""Run a kernel of your own, y += a * x, on the CPU or on an NVIDIA GPU.

python examples/custom_kernel.py [DEVICE]
"""

from __future__ import annotations

import sys

import numpy as np

import hal_core as hal

# Each worker takes every `workers`-th item, so any configuration covers them all.
CUDA_C = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, long long n) {
    long long workers = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += workers)
        y[i] += a * x[i];
}
"""

# On the CPU each worker is one call, which is handed its run of items first.
LLVM_IR = """
define void @saxpy(i64 %begin, i64 %end, float %a, ptr %x, ptr %y, i64 %n) {
entry:
  br label %test
test:
  %i = phi i64 [%begin, %entry], [%next, %body]
  %more = icmp slt i64 %i, %end
  br i1 %more, label %body, label %done
body:
  %from = getelementptr float, ptr %x, i64 %i
  %to = getelementptr float, ptr %y, i64 %i
  %value = load float, ptr %from
  %old = load float, ptr %to
  %scaled = fmul float %a, %value
  %new = fadd float %old, %scaled
  store float %new, ptr %to
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}
"""

CODE = {"cuda": CUDA_C, "cpu": LLVM_IR}


def main(spec: str = "auto") -> None:
    device = hal.device(spec)
    if device.info.backend not in CODE:
        sys.exit(f"This example has no kernel for {device}. Choose one of: {', '.join(CODE)}.")
    saxpy = device.kernel(CODE[device.info.backend], "saxpy")
    items = 1_000_003
    x, y = device.tensor(np.arange(items, dtype="float32")), device.zeros(items)
    print(f"{device}: {device.launch_config(items, kernel=saxpy)}")
    # Two streams and no events: the core sees that both launches write y, and orders them.
    for stream in (device.stream(), device.stream()):
        saxpy(1.5, x, y, items, items=items, reads=[x], stream=stream)
    result = y.numpy()
    print(f"y[-1] = {result[-1]:.0f}, sum = {result.sum(dtype='float64'):.0f}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except hal.HalError as error:
        sys.exit(f"custom_kernel: {error}")
