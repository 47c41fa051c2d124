"""The simulated backend's hooks. They import their work late, as most processes never ask."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hal_core.contract import (
    DeviceContext,
    DeviceInfo,
    DeviceUsage,
    Entry,
    LaunchLimits,
    NativeKernel,
    NativeStream,
    PluginInfo,
    PriorityRange,
    Problem,
    hookimpl,
)
from hal_core.testing.sim import devices


@hookimpl
def hal_plugin() -> PluginInfo | None:
    if os.environ.get(devices.COUNT_VARIABLE, "").strip() in ("", "0"):
        return None
    return PluginInfo(
        name=devices.BACKEND,
        contract_version=2,
        rank=1000,  # Whoever asks for a simulation must not be handed a real card.
        visibility_variables=(devices.VISIBILITY_VARIABLE,),
        aliases={"ray": "SIM"},
        simulated=True,
        notice="These devices are simulated on the host, for tests. Their speed means nothing.",
    )


@hookimpl
def hal_enumerate_devices() -> Sequence[DeviceInfo]:
    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: DeviceInfo) -> DeviceUsage:
    return devices.card(info.uuid).usage()


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    from hal_core.testing.sim.context import SimContext

    return SimContext(info, devices.card(info.uuid))


@hookimpl
def hal_create_stream(context: DeviceContext, priority: int) -> NativeStream:
    from hal_core.testing.sim.context import SimContext

    assert isinstance(context, SimContext)
    return context.create_stream(priority)


@hookimpl
def hal_priority_range() -> PriorityRange:
    return devices.PRIORITIES


@hookimpl
def hal_launch_limits() -> LaunchLimits:
    from hal_core.testing.sim import launch

    return launch.LIMITS


@hookimpl
def hal_load_kernel(code: object, name: str) -> NativeKernel:
    from hal_core.testing.sim import launch

    return launch.SimKernel(code, name)


@hookimpl
def hal_entries(context: DeviceContext, problem: Problem) -> list[Entry]:
    if context.info.backend != devices.BACKEND:
        return []
    from hal_core.testing.sim import entries

    return entries.entries(problem)
