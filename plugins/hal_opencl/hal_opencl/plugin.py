"""The hooks. PyOpenCL and NumPy are imported by those that need them."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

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
from hal_opencl import devices

if TYPE_CHECKING:
    from hal_opencl.context import OpenCLContext


@hookimpl
def hal_plugin() -> PluginInfo:
    # Ranked low, so that a vendor's own backend comes first for the same device.
    return PluginInfo(
        name=devices.BACKEND,
        contract_version=1,
        rank=5,
        visibility_variables=(devices.VISIBILITY_VARIABLE,),
    )


@hookimpl
def hal_libraries() -> list[LibraryInfo]:
    return devices.libraries()


@hookimpl
def hal_enumerate_devices() -> list[DeviceInfo]:
    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: DeviceInfo) -> DeviceUsage | None:
    return devices.usage(info)


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    from hal_opencl.context import OpenCLContext

    return OpenCLContext(info)


@hookimpl
def hal_priority_range(context: OpenCLContext) -> PriorityRange | None:
    from hal_opencl import streams

    return streams.priority_range(context)


@hookimpl
def hal_create_stream(context: OpenCLContext, priority: int) -> NativeStream:
    from hal_opencl import streams

    return streams.OpenCLStream(context, priority)


@hookimpl
def hal_launch_limits(context: OpenCLContext) -> LaunchLimits:
    from hal_opencl import launch

    return launch.limits(context)


@hookimpl
def hal_launch_config(context: OpenCLContext, request: LaunchRequest) -> LaunchConfig:
    from hal_opencl import launch

    return launch.size(context, request)


@hookimpl
def hal_load_kernel(context: OpenCLContext, code: object, name: str) -> NativeKernel:
    from hal_opencl import user_kernels

    return user_kernels.UserKernel(context, code, name)


@hookimpl
def hal_conv_entries(context: DeviceContext, problem: ConvProblem) -> list[Entry]:
    if not _computes(context, problem):
        return []
    from hal_opencl.entries import products

    return products.conv_entries(context, problem)


@hookimpl
def hal_matmul_entries(context: DeviceContext, problem: MatmulProblem) -> list[Entry]:
    if not _computes(context, problem):
        return []
    from hal_opencl.entries import products

    return products.matmul_entries(context, problem)


@hookimpl
def hal_softmax_entries(context: DeviceContext, problem: SoftmaxProblem) -> list[Entry]:
    if not _computes(context, problem):
        return []
    from hal_opencl.entries import softmax

    return softmax.entries(context, problem)


@hookimpl
def hal_pool_entries(context: DeviceContext, problem: PoolProblem) -> list[Entry]:
    if not _computes(context, problem):
        return []
    from hal_opencl.entries import pool

    return pool.entries(context, problem)


@hookimpl
def hal_elementwise_entries(context: DeviceContext, problem: ElementwiseProblem) -> list[Entry]:
    if not _owns(context):
        return []
    from hal_opencl.entries import elementwise

    return elementwise.entries(context, problem)


def _owns(context: DeviceContext) -> TypeGuard[OpenCLContext]:
    # Not isinstance, which would load PyOpenCL for every other backend's plans.
    return context.info.backend == devices.BACKEND


def _computes(context: DeviceContext, problem: Problem) -> TypeGuard[OpenCLContext]:
    return _owns(context) and context.computes(problem)
