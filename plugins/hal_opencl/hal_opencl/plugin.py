"""The hooks. PyOpenCL and NumPy are imported by those that need them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal_core import contract
from hal_core.contract import hookimpl
from hal_opencl import devices, drivers

if TYPE_CHECKING:
    from hal_opencl.context import OpenCLContext


@hookimpl
def hal_plugin() -> contract.PluginInfo:
    # Ranked low, so that a vendor's own backend comes first for the same device.
    return contract.PluginInfo(
        name=devices.BACKEND,
        contract_version=2,
        rank=5,
        visibility_variables=(devices.VISIBILITY_VARIABLE,),
    )


@hookimpl
def hal_libraries() -> list[contract.LibraryInfo]:
    return devices.libraries()


@hookimpl
def hal_enumerate_devices() -> list[contract.DeviceInfo]:
    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: contract.DeviceInfo) -> contract.DeviceUsage | None:
    return devices.usage(info)


@hookimpl
def hal_open_device(info: contract.DeviceInfo) -> contract.DeviceContext:
    drivers.turn_off_homeless_cache()
    from hal_opencl.context import OpenCLContext

    return OpenCLContext(info)


@hookimpl
def hal_priority_range(context: OpenCLContext) -> contract.PriorityRange | None:
    from hal_opencl import streams

    return streams.priority_range(context)


@hookimpl
def hal_create_stream(context: OpenCLContext, priority: int) -> contract.NativeStream:
    from hal_opencl import streams

    return streams.OpenCLStream(context, priority)


@hookimpl
def hal_launch_limits(context: OpenCLContext) -> contract.LaunchLimits:
    from hal_opencl import launch

    return launch.limits(context)


@hookimpl
def hal_launch_config(
    context: OpenCLContext, request: contract.LaunchRequest
) -> contract.LaunchConfig:
    from hal_opencl import launch

    return launch.size(context, request)


@hookimpl
def hal_load_kernel(context: OpenCLContext, code: object, name: str) -> contract.NativeKernel:
    from hal_opencl import user_kernels

    return user_kernels.UserKernel(context, code, name)


@hookimpl
def hal_entries(context: contract.DeviceContext, problem: contract.Problem) -> list[contract.Entry]:
    # Not isinstance, which would load PyOpenCL for every other backend's plans.
    if context.info.backend != devices.BACKEND:
        return []
    from hal_opencl import entries

    return entries.offer(context, problem)
