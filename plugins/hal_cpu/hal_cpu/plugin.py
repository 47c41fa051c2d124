"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""

from __future__ import annotations

from hal_core.contract import (
    DeviceContext,
    DeviceInfo,
    DeviceUsage,
    Entry,
    LaunchConfig,
    LaunchLimits,
    LaunchRequest,
    LibraryInfo,
    NativeKernel,
    NativeStream,
    PluginInfo,
    PriorityRange,
    Problem,
    hookimpl,
)
from hal_cpu.context import CpuContext


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(
        name="cpu", contract_version=2, rank=10, dlpack_device_type=1, aliases={"torch": "cpu"}
    )


@hookimpl
def hal_enumerate_devices() -> list[DeviceInfo]:
    from hal_cpu import devices

    return [devices.describe()]


@hookimpl
def hal_device_usage() -> DeviceUsage:
    from hal_cpu import devices

    return devices.usage()


@hookimpl
def hal_libraries() -> list[LibraryInfo]:
    from hal_cpu import devices

    return devices.libraries()


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    return CpuContext(info)


@hookimpl
def hal_priority_range() -> PriorityRange:
    return PriorityRange(least=1, default=0, greatest=-1)


@hookimpl
def hal_create_stream(context: CpuContext, priority: int) -> NativeStream:
    from hal_cpu.streams import QueueStream

    return QueueStream(context.threads, priority)


@hookimpl
def hal_launch_limits(context: CpuContext) -> LaunchLimits:
    from hal_cpu import launch

    return launch.limits(context)


@hookimpl
def hal_launch_config(context: CpuContext, request: LaunchRequest) -> LaunchConfig:
    from hal_cpu import launch

    return launch.configure(context, request)


@hookimpl
def hal_load_kernel(context: CpuContext, code: object, name: str) -> NativeKernel:
    from hal_cpu import launch

    return launch.load(context, code, name)


@hookimpl
def hal_entries(context: DeviceContext, problem: Problem) -> list[Entry]:
    if not isinstance(context, CpuContext):
        return []
    from hal_cpu import entries

    return entries.offer(context.machine, problem)
