"""The hooks. Each imports its work when it is called, so that discovery loads no library."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from hal_core.contract import (
    ConvProblem,
    DeviceContext,
    DeviceInfo,
    DeviceUsage,
    ElementwiseProblem,
    Entry,
    LaunchConfig,
    LaunchLimits,
    LaunchRequest,
    LibraryInfo,
    MatmulProblem,
    NativeKernel,
    NativeStream,
    PluginInfo,
    PoolProblem,
    PriorityRange,
    Problem,
    SoftmaxProblem,
    hookimpl,
)

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_DLPACK_CUDA = 2


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(
        name="cuda",
        contract_version=1,
        rank=100,
        visibility_variables=("CUDA_VISIBLE_DEVICES",),
        dlpack_device_type=_DLPACK_CUDA,
        aliases={"torch": "cuda", "ray": "GPU"},
    )


@hookimpl
def hal_enumerate_devices() -> Sequence[DeviceInfo]:
    from hal_cuda import devices

    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: DeviceInfo) -> DeviceUsage:
    from hal_cuda import usage

    return usage.measure(info)


@hookimpl
def hal_libraries() -> Sequence[LibraryInfo]:
    from hal_cuda import libraries

    return libraries.describe()


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    from hal_cuda import libraries

    libraries.import_cupy()
    from hal_cuda.context import CudaContext

    return CudaContext(info)


@hookimpl
def hal_create_stream(context: DeviceContext, priority: int) -> NativeStream:
    return cast("CudaContext", context).create_stream(priority)


@hookimpl
def hal_priority_range(context: DeviceContext) -> PriorityRange:
    return cast("CudaContext", context).priority_range()


@hookimpl
def hal_launch_limits(context: DeviceContext) -> LaunchLimits:
    from hal_cuda import launch

    return launch.limits(cast("CudaContext", context))


@hookimpl
def hal_launch_config(context: DeviceContext, request: LaunchRequest) -> LaunchConfig:
    from hal_cuda import launch

    return launch.configure(cast("CudaContext", context), request)


@hookimpl
def hal_load_kernel(context: DeviceContext, code: object, name: str) -> NativeKernel:
    from hal_cuda import user_kernels

    return user_kernels.load(cast("CudaContext", context), code, name)


@hookimpl
def hal_conv_entries(context: DeviceContext, problem: ConvProblem) -> Sequence[Entry]:
    return _entries("conv", context, problem)


@hookimpl
def hal_softmax_entries(context: DeviceContext, problem: SoftmaxProblem) -> Sequence[Entry]:
    return _entries("softmax", context, problem)


@hookimpl
def hal_pool_entries(context: DeviceContext, problem: PoolProblem) -> Sequence[Entry]:
    return _entries("pool", context, problem)


@hookimpl
def hal_matmul_entries(context: DeviceContext, problem: MatmulProblem) -> Sequence[Entry]:
    return _entries("matmul", context, problem)


@hookimpl
def hal_elementwise_entries(context: DeviceContext, problem: ElementwiseProblem) -> Sequence[Entry]:
    return _entries("elementwise", context, problem)


def _entries(module: str, context: DeviceContext, problem: Problem) -> Sequence[Entry]:
    # By name, since importing CudaContext would load CuPy for other vendors' devices too.
    if context.info.backend != "cuda":
        return []
    return list(importlib.import_module(f"hal_cuda.entries.{module}").entries(context, problem))
