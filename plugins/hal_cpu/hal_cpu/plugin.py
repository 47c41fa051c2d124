"""The hooks. Each imports what it needs, so that loading the plugin costs nothing."""

from __future__ import annotations

from hal_core.contract import (
    DeviceContext,
    DeviceInfo,
    DeviceUsage,
    LibraryInfo,
    NativeStream,
    PluginInfo,
    PriorityRange,
    hookimpl,
)


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(
        name="cpu", contract_version=1, rank=10, dlpack_device_type=1, aliases={"torch": "cpu"}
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
    from hal_cpu.context import CpuContext

    return CpuContext(info)


@hookimpl
def hal_priority_range() -> PriorityRange:
    return PriorityRange(least=1, default=0, greatest=-1)


@hookimpl
def hal_create_stream(context: DeviceContext, priority: int) -> NativeStream:
    from hal_cpu.streams import CallerStream

    return CallerStream()
