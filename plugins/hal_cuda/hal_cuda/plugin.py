"""The hooks. Each imports its work when it is called, so that discovery loads no library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from hal_core import contract
from hal_core.contract import hookimpl

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_DLPACK_CUDA = 2


@hookimpl
def hal_plugin() -> contract.PluginInfo:
    return contract.PluginInfo(
        name="cuda",
        contract_version=2,
        rank=100,
        visibility_variables=("CUDA_VISIBLE_DEVICES",),
        dlpack_device_type=_DLPACK_CUDA,
        aliases={"torch": "cuda", "ray": "GPU"},
    )


@hookimpl
def hal_enumerate_devices() -> Sequence[contract.DeviceInfo]:
    from hal_cuda import devices

    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: contract.DeviceInfo) -> contract.DeviceUsage:
    from hal_cuda import usage

    return usage.measure(info)


@hookimpl
def hal_libraries() -> Sequence[contract.LibraryInfo]:
    from hal_cuda import libraries

    return libraries.describe()


@hookimpl
def hal_open_device(info: contract.DeviceInfo) -> contract.DeviceContext:
    from hal_cuda import libraries

    libraries.import_cupy()
    from hal_cuda.context import CudaContext

    return CudaContext(info)


@hookimpl
def hal_create_stream(context: contract.DeviceContext, priority: int) -> contract.NativeStream:
    return cast("CudaContext", context).create_stream(priority)


@hookimpl
def hal_priority_range(context: contract.DeviceContext) -> contract.PriorityRange:
    return cast("CudaContext", context).priority_range()


@hookimpl
def hal_launch_limits(context: contract.DeviceContext) -> contract.LaunchLimits:
    from hal_cuda import launch

    return launch.limits(cast("CudaContext", context))


@hookimpl
def hal_launch_config(
    context: contract.DeviceContext, request: contract.LaunchRequest
) -> contract.LaunchConfig:
    from hal_cuda import launch

    return launch.configure(cast("CudaContext", context), request)


@hookimpl
def hal_load_kernel(
    context: contract.DeviceContext, code: object, name: str
) -> contract.NativeKernel:
    from hal_cuda import user_kernels

    return user_kernels.load(cast("CudaContext", context), code, name)


@hookimpl
def hal_entries(
    context: contract.DeviceContext, problem: contract.Problem
) -> Sequence[contract.Entry]:
    # By name, since importing CudaContext would load CuPy for other vendors' devices too.
    if context.info.backend != "cuda":
        return []
    from hal_core.contract.toolkit import entries_by_module

    return entries_by_module("hal_cuda.entries", context, problem)
