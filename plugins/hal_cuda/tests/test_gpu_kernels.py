"""Users' own kernels."""

import dataclasses

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import LaunchConfig
from hal_cuda import compiler

pytestmark = pytest.mark.gpu

SCALE = """
extern "C" __global__ void scale(float* x, float factor, double offset, int count, long long big) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    x[i] = x[i] * factor + offset + (big >> 40);
}
"""


@pytest.fixture
def cubin(gpu):
    return compiler.compile_source(
        SCALE, "scale.cu", ["-arch=sm_{}{}".format(*gpu.info.capability)]
    )


@pytest.mark.parametrize("form", ["source", "cubin"])
def test_python_numbers_take_the_sizes_of_their_parameters(gpu, cubin, form):
    x = gpu.tensor(np.arange(1000, dtype=np.float32))
    kernel = gpu.kernel(SCALE if form == "source" else cubin, "scale")
    kernel(x, 0.5, 0.25, 1000, -3 << 40, items=1000)
    assert np.array_equal(x.numpy(), np.arange(1000) / 2 - 2.75)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0.5, 0.25, 8), "takes 5 arguments, not 4"),
        ((np.float64(0.5), 0.25, 8, 0), "Argument 1 .* 4 bytes"),
        ((0.5, 0.25, 2**32, 0), "Argument 3 .* 4294967296"),
        ((1e300, 0.25, 8, 0), "Argument 1"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(gpu, args, message):
    with pytest.raises(hal.ArgumentError, match=message):
        gpu.kernel(SCALE, "scale")(gpu.zeros(8, np.float32), *args, items=8)


def test_bad_code_is_refused_with_the_cause(gpu, cubin):
    other = "-arch=sm_80" if gpu.info.capability[0] != 8 else "-arch=sm_75"
    for code, name, message in [
        ("__global__ void f() { missing(); }", "f", '"missing" is undefined'),
        (SCALE, "scal", '"scal" is undefined'),
        (cubin, "scal", "no kernel called 'scal'"),
        (cubin[: len(cubin) // 2], "scale", "a whole cubin"),
        (b"not code", "scale", "a whole cubin"),
        (42, "scale", "CUDA C"),
        (compiler.compile_source(SCALE, "scale.cu", [other]), "scale", "nvcc -cubin -arch"),
    ]:
        with pytest.raises(hal.ArgumentError, match=message):
            gpu.kernel(code, name)


def test_templates_and_nvidias_headers_can_be_used(gpu):
    code = """
        #include <cuda_fp16.h>
        template <class T, int N> __global__ void fill(T* x) { x[threadIdx.x] = T(N); }
    """
    x = gpu.zeros(32, np.float16)
    gpu.kernel(code, "fill<half, 3>")(x, items=32)
    assert (x.numpy() == 3).all()


def test_a_kernel_can_use_the_tensor_cores_through_mma_h(gpu):
    code = """
        #include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void square(const half* x, float* y) {
          fragment<matrix_a, 16, 16, 16, half, row_major> a;
          fragment<matrix_b, 16, 16, 16, half, row_major> b;
          fragment<accumulator, 16, 16, 16, float> sums;
          fill_fragment(sums, 0.0f);
          load_matrix_sync(a, x, 16);
          load_matrix_sync(b, x, 16);
          mma_sync(sums, a, b, sums);
          store_matrix_sync(y, sums, 16, mem_row_major);
        }
    """
    x, y = np.arange(256).reshape(16, 16) % 7, gpu.zeros((16, 16), np.float32)
    gpu.kernel(code, "square")(gpu.tensor(x.astype(np.float16)), y, items=32)
    assert np.array_equal(y.numpy(), x @ x)


def test_a_launch_respects_the_kernels_own_bound(gpu):
    code = "__global__ void __launch_bounds__(96) small(int* x) { atomicMax(x, blockDim.x); }"
    kernel, x = gpu.kernel(code, "small"), gpu.zeros(1, np.int32)
    kernel(x, items=100_000)
    assert 32 <= x.numpy().item() <= 96
    with pytest.raises(hal.ArgumentError, match="at most 96 threads"):
        kernel(x, config=LaunchConfig(grid=(1, 1, 1), block=(128, 1, 1)))


def test_dynamic_shared_memory_can_be_asked_for(gpu):
    code = """
        __global__ void size(unsigned* x) { asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(*x)); }
    """
    kernel, x = gpu.kernel(code, "size"), gpu.zeros(1, np.uint32)
    most = gpu.launch_limits.extra["max_shared_memory"]
    kernel(x, config=LaunchConfig(grid=(1, 1, 1), extra={"shared_memory": most}))
    assert x.numpy().item() == most
    with pytest.raises(hal.ArgumentError, match="shared_memory"):
        kernel(x, config=LaunchConfig(grid=(1, 1, 1), extra={"shared_memory": most + 1}))


def test_all_workers_of_a_cooperative_launch_can_meet(gpu):
    code = """
        __global__ void meet(unsigned* arrived) {
          __syncthreads();
          if (threadIdx.x == 0) {
            atomicAdd(arrived, blockDim.x);
            for (long long began = clock64(); clock64() - began < 4000000000ll;)
              if (atomicAdd(arrived, 0) == gridDim.x * blockDim.x) {
                atomicAdd(arrived + 1, 1);
                break;
              }
          }
          __syncthreads();
        }
    """
    kernel, counts = gpu.kernel(code, "meet"), gpu.zeros(2, np.uint32)
    config = gpu.launch_config(10**9, kernel=kernel, cooperative=True)
    kernel(counts, config=config)
    assert counts.numpy().tolist() == [config.workers, config.grid[0]]
    assert config.grid[0] >= gpu.info.compute_units
    with pytest.raises(hal.ArgumentError, match="cooperat"):
        kernel(counts, config=dataclasses.replace(config, grid=(config.grid[0] * 2, 1, 1)))
