"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""

from __future__ import annotations

from hal_core import contract
from hal_core.contract import hookimpl
from hal_cpu.context import CpuContext


@hookimpl
def hal_plugin() -> contract.PluginInfo:
    return contract.PluginInfo(
        name="cpu", contract_version=2, rank=10, dlpack_device_type=1, aliases={"torch": "cpu"}
    )


@hookimpl
def hal_enumerate_devices() -> list[contract.DeviceInfo]:
    from hal_cpu import devices

    return [devices.describe()]


@hookimpl
def hal_device_usage() -> contract.DeviceUsage:
    from hal_cpu import devices

    return devices.usage()


@hookimpl
def hal_libraries() -> list[contract.LibraryInfo]:
    from hal_cpu import devices

    return devices.libraries()


@hookimpl
def hal_open_device(info: contract.DeviceInfo) -> contract.DeviceContext:
    return CpuContext(info)


@hookimpl
def hal_priority_range() -> contract.PriorityRange:
    return contract.PriorityRange(least=1, default=0, greatest=-1)


@hookimpl
def hal_create_stream(context: CpuContext, priority: int) -> contract.NativeStream:
    from hal_cpu.streams import QueueStream

    return QueueStream(context.threads, priority)


@hookimpl
def hal_launch_limits(context: CpuContext) -> contract.LaunchLimits:
    from hal_cpu import launch

    return launch.limits(context)


@hookimpl
def hal_launch_config(
    context: CpuContext, request: contract.LaunchRequest
) -> contract.LaunchConfig:
    from hal_cpu import launch

    return launch.configure(context, request)


@hookimpl
def hal_load_kernel(context: CpuContext, code: object, name: str) -> contract.NativeKernel:
    from hal_cpu import launch

    return launch.load(context, code, name)


@hookimpl
def hal_entries(context: contract.DeviceContext, problem: contract.Problem) -> list[contract.Entry]:
    if not isinstance(context, CpuContext):
        return []
    from hal_core.contract.toolkit import entries_by_module

    return entries_by_module("hal_cpu.entries", context.machine, problem)
