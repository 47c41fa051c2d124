"""The cache of machine code, and what can be checked of our kernels without a GPU."""

import random
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

from hal_core import contract
from hal_core.contract import BackendUnavailableError, TensorSpec, dense_strides
from hal_cuda import compiler, libraries
from hal_cuda.entries import (
    attention,
    conv_depthwise,
    conv_dots,
    conv_few_channels,
    conv_plain,
    conv_streamed,
    conv_tiled,
    softmax,
)
from hal_cuda.entries.elementwise import strided_kernel, transposing_kernel
from hal_cuda.entries.gather import gather_kernel
from hal_cuda.entries.kernel import compiler_options, divisor
from hal_cuda.entries.map import map_kernel
from hal_cuda.entries.matmul import plain_kernel
from hal_cuda.entries.norm import norm_kernel
from hal_cuda.entries.pool import pool_kernel
from hal_cuda.entries.products import as_conv
from hal_cuda.entries.reduce import reduce_kernels
from hal_cuda.entries.resize import resize_kernel
from hal_cuda.entries.scan import scan_kernels
from hal_cuda.entries.scatter import scatter_kernel
from hal_cuda.entries.vendor import FIRST_CHOICE


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache, in front of a compiler that notes its calls."""
    state = SimpleNamespace(compiled=[], version="13.0", folder=tmp_path / "cuda")

    def compile_source(source, name, options):
        state.compiled.append(source)
        return f"code of {source}".encode()

    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_source", compile_source)
    monkeypatch.setattr(libraries, "nvrtc_version", lambda: state.version)
    return state


def test_code_is_compiled_again_only_for_another_source_target_or_compiler(cache):
    for source, target in [("a", "sm_90"), ("a", "sm_90"), ("b", "sm_90"), ("a", "sm_80")]:
        assert compiler.compile_cached(source, "k.cu", [target]) == f"code of {source}".encode()
    cache.version = "13.1"
    compiler.compile_cached("a", "k.cu", ["sm_90"])
    assert cache.compiled == ["a", "b", "a", "a"]


def test_a_divisor_divides_every_number_below_2_to_the_31():
    rng = random.Random(0)
    for value in [1, 2, 3, 7, 2**16 + 1, 2**30 - 1, *(rng.randrange(1, 2**30) for _ in range(300))]:
        _, multiplier, shift = divisor(value)
        last = (2**31 - 1) // value * value
        for number in (0, value - 1, value, last - 1, last, 2**31 - 1, rng.randrange(2**31)):
            in_32_bits = ((number * (multiplier % 2**32) >> 32) + number) % 2**32
            assert in_32_bits >> shift == number // value


def spec(*shape, dtype="float16", order=None):
    order = order or (contract.channels_last_order(4) if len(shape) == 4 else None)
    strides = dense_strides(shape, order)
    return TensorSpec(shape=shape, strides=strides, dtype=np.dtype(dtype), alignment=64)


def conv(channels, groups=1, batch=1, dtype="float16"):
    return contract.ConvProblem(
        x=spec(batch, channels, 8, 8, dtype=dtype),
        w=spec(32, channels // groups, 3, 3, dtype=dtype),
        y=spec(batch, 32, 8, 8, dtype=dtype),
        bias=spec(32, dtype="float32"),
        stride=(1, 1),
        padding=((1, 1), (1, 1)),
        dilation=(1, 1),
        groups=groups,
        activation=contract.Activation.GELU,
    )


def test_offsets_are_64_bit_as_soon_as_one_operand_needs_it():
    small, large = (conv_plain.plain_kernel(conv(64, batch=batch)) for batch in (2**10, 2**19))
    assert "#define WIDE 0" in small.source()
    assert "#define WIDE 1" in large.source()


def kernels_for(capability):
    hopper = capability == (9, 0)
    gpu = SimpleNamespace(
        multiprocessors=100, has_clusters=capability >= (9, 0), max_shared_bytes=99 << 10
    )
    rows, columns, matrix = spec(2, 16000, 1), spec(2, 5, 64), spec(1, 8, 8)
    geometry = {"window": (2, 2), "stride": (2, 2), "padding": ((0, 0),) * 2, "dilation": (1, 1)}
    pooling = contract.PoolProblem(kind="max", x=spec(1, 8, 4, 4), y=spec(1, 8, 2, 2), **geometry)
    yield strided_kernel("copy", spec(9, dtype="int64"), None, None, spec(9))
    yield transposing_kernel(spec(40, 40, order=(1, 0)), spec(40, 40))
    yield softmax.rows_kernel(gpu, contract.SoftmaxProblem(x=rows, y=rows))
    yield softmax.columns_kernel(contract.SoftmaxProblem(x=columns, dy=columns, y=columns))
    yield softmax.streaming_kernel(
        contract.SoftmaxProblem(x=rows, y=rows), 1, summarise=True, finish=True
    )
    yield pool_kernel(gpu, pooling)
    halving = {"x": pooling.x, "y": pooling.y, "ratios": (2.0, 2.0), "offsets": (0.5, 0.5)}
    yield resize_kernel(contract.ResizeProblem(mode="cubic", **halving))
    yield plain_kernel(contract.MatmulProblem(a=matrix, b=matrix, y=matrix))
    yield conv_plain.plain_kernel(conv(8))
    vast = spec(1, 1, 64, 64)
    for direction in ("forward", "backward_data"):
        shapes = {"x": vast, "w": vast, "y": spec(1, 1, 1, 1), "stride": (1, 1), "dilation": (1, 1)}
        way = contract.Direction(direction)
        yield conv_plain.plain_kernel(
            contract.ConvProblem(direction=way, padding=((0, 0),) * 2, **shapes)
        )
    yield conv_depthwise.depthwise_kernel(gpu, conv(32, groups=32), 1, 2, 4)
    if capability >= (8, 0):
        yield conv_few_channels.few_channels_kernel(conv(3), 1)
        tiling = conv_tiled.Tiling(64, 32, 128, 3, 2 if gpu.has_clusters else 1, hopper)
        yield conv_tiled.tiled_kernel(gpu, conv(64), tiling)
        floats = conv(64, dtype="float32")
        yield conv_tiled.tiled_kernel(gpu, floats, tiling._replace(warp_groups=False))
    if hopper:
        yield conv_streamed.streamed_kernel(gpu, conv(64), conv_streamed.Shape(64, 128))


def integer_kernels(capability):
    gpu = SimpleNamespace(multiprocessors=100, max_shared_bytes=99 << 10)
    number, image = contract.NumberSpec(dtype=np.dtype("float32")), spec(1, 32, 8, 8, dtype="uint8")
    problem = contract.QuantizedConvProblem(
        **dict.fromkeys(("x", "residual", "y"), image),
        **dict.fromkeys(("x_scale", "w_scale", "y_scale", "residual_scale"), number),
        w=spec(32, 32, 1, 1, dtype="int8"),
        x_zero=spec(dtype="uint8"),
        w_zero=spec(32, dtype="int8"),
        stride=(1, 1),
        padding=((0, 0), (0, 0)),
        dilation=(1, 1),
    )
    yield conv_dots.dots_kernel(gpu, problem)
    if capability >= (8, 0):
        yield conv_tiled.tiled_kernel(gpu, problem, conv_tiled.Tiling(64, 32, 128, 3))


def operation_kernels(capability):
    gpu = SimpleNamespace(
        capability=capability,
        multiprocessors=100,
        has_clusters=capability >= (9, 0),
        max_shared_bytes=99 << 10,
    )
    x, places, fault = spec(2, 32768), spec(2, 32768, dtype="int64"), spec(dtype="int32")
    nodes = contract.Node("input", "float32"), contract.Node("gelu_tanh", "float32", (0,))
    mapped = {"expression": contract.Expression(nodes, (1,)), "inputs": (x,)}
    yield map_kernel(contract.MapProblem(**mapped, results=(x,)))
    finding = contract.ReduceProblem(**mapped, kind="argmax", results=(spec(2, dtype="int64"),))
    yield reduce_kernels(gpu, finding, True)[0][0]
    yield scan_kernels(gpu, contract.ScanProblem(**mapped, results=(x,)), True)[0][0]
    indexed = {"indices": places, "y": x, "fault": fault}
    yield gather_kernel(contract.GatherProblem(x=spec(3, 2, 32768), **indexed))
    yield scatter_kernel(
        contract.ScatterProblem(x=x, updates=x, combine="maximum", **indexed), True
    )
    yield norm_kernel(gpu, contract.NormProblem(x=x, y=x, eps=0.0, centred=True))
    q = spec(1, 1, 8, 8, order=range(4))
    attending = contract.AttentionProblem(q=q, k=q, v=q, y=q, scale=1.0)
    yield attention.plain_kernel(attending)
    if capability >= (8, 0):
        yield attention.tiled_kernel(gpu, attending, 64)


@pytest.mark.parametrize(("kilobytes", "blocks"), [(227, 3), (163, 2), (99, 1)])
def test_a_tiling_asks_for_no_more_blocks_than_the_cards_shared_memory_holds(kilobytes, blocks):
    gpu = SimpleNamespace(max_shared_bytes=kilobytes << 10)
    kernel = conv_tiled.tiled_kernel(gpu, conv(64), conv_tiled.Tiling(128, 64, 128, 3))
    assert (kernel.shared_bytes, kernel.settings["RESIDENT"]) == (72 << 10, blocks)


@pytest.mark.parametrize(
    ("rows", "depth", "filters", "first"),
    [
        (12608, 768, 2304, "streamed_128x192"),
        (4096, 4096, 4096, "streamed_128x128"),
        (3152, 768, 768, "streamed_64x192"),
        (1500, 1536, 384, "streamed_64x128"),
        (50176, 128, 512, None),
        (4096, 4096, 14336, None),
    ],
)
def test_the_streamed_shape_that_measured_fastest_comes_first(rows, depth, filters, first):
    gpu = SimpleNamespace(capability=(9, 0), multiprocessors=132)
    x, w, y = (
        spec(*shape, order=(0, 1)) for shape in [(rows, depth), (filters, depth), (rows, filters)]
    )
    entries = conv_streamed.entries(gpu, as_conv(contract.LinearProblem(x=x, w=w, y=y)))
    assert [entry.name for entry in entries if entry.rank > FIRST_CHOICE] == [first] * bool(first)


@pytest.fixture
def version():
    try:
        return libraries.nvrtc_version()
    except BackendUnavailableError:
        pytest.skip("needs NVRTC (the nvidia-cuda-nvrtc wheel)")


def test_a_users_kernel_can_include_mma_h(version):
    wheels = {wheel.name.replace("_", "-") for wheel in metadata.distributions()}
    if ("nvidia-cuda-nvcc-cu12" if version.startswith("12.") else "nvidia-cuda-crt") not in wheels:
        pytest.skip("needs CUDA's headers (the cu12 or cu13 extra)")
    source = """
        #include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void clear(float* y) {
          fragment<accumulator, 16, 16, 16, float> sums;
          fill_fragment(sums, 0.0f);
          store_matrix_sync(y, sums, 16, mem_row_major);
        }
    """
    cubin, symbol = compiler.compile_kernel(source, "clear", (8, 0))
    assert symbol.encode() in cubin


def test_a_missing_header_comes_with_the_wheels_for_this_compiler(version):
    advice = rf"pip install 'cuda-toolkit\[cccl,(crt|nvcc)\]=={version}\.\*'"
    with pytest.raises(contract.ArgumentError, match=advice):
        compiler.compile_kernel("#include <crt/absent.h>", "f", (8, 0))


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)], ids=str)
def test_every_kernel_compiles_for_each_generation(version, capability):
    if capability >= (10, 0) and version.startswith("12."):
        pytest.skip("needs NVRTC 13")
    kinds = kernels_for, integer_kernels, operation_kernels
    for kernel in (kernel for kind in kinds for kernel in kind(capability)):
        cubin = compiler.compile_source(kernel.source(), kernel.file, compiler_options(capability))
        assert cubin.startswith(b"\x7fELF")
        assert (kernel.function or kernel.file).encode() in cubin
