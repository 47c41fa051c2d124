"""The hooks. Each imports its work when it is called, so that discovery loads no library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from hal_core import contract
from hal_core.contract import hookimpl
from hal_mlu.visibility import VARIABLES

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_DLPACK_EXTENSION_DEVICE = 12


@hookimpl
def hal_plugin() -> contract.PluginInfo:
    return contract.PluginInfo(
        name="mlu",
        contract_version=2,
        rank=90,
        visibility_variables=VARIABLES,
        dlpack_device_type=_DLPACK_EXTENSION_DEVICE,
        aliases={"torch": "mlu", "ray": "MLU"},
        notice=(
            "This plugin has been tested against a stand-in for Neuware, and never on a card. "
            "If you have one, check it with `hal conformance mlu`."
        ),
    )


@hookimpl
def hal_enumerate_devices() -> Sequence[contract.DeviceInfo]:
    from hal_mlu import devices

    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: contract.DeviceInfo) -> contract.DeviceUsage:
    from hal_mlu import usage

    return usage.measure(info)


@hookimpl
def hal_libraries() -> Sequence[contract.LibraryInfo]:
    from hal_mlu import versions

    return versions.describe()


@hookimpl
def hal_open_device(info: contract.DeviceInfo) -> contract.DeviceContext:
    from hal_mlu.context import MluContext

    return MluContext(info)


@hookimpl
def hal_create_stream(context: contract.DeviceContext, priority: int) -> contract.NativeStream:
    return cast("MluContext", context).create_stream(priority)


@hookimpl
def hal_priority_range(context: contract.DeviceContext) -> contract.PriorityRange:
    return cast("MluContext", context).priority_range()


@hookimpl
def hal_launch_limits(context: contract.DeviceContext) -> contract.LaunchLimits:
    from hal_mlu import launch

    return launch.limits(cast("MluContext", context))


@hookimpl
def hal_launch_config(
    context: contract.DeviceContext, request: contract.LaunchRequest
) -> contract.LaunchConfig:
    from hal_mlu import launch

    return launch.configure(cast("MluContext", context), request)


@hookimpl
def hal_load_kernel(
    context: contract.DeviceContext, code: object, name: str
) -> contract.NativeKernel:
    from hal_mlu.user_kernels import MluKernel

    return MluKernel(cast("MluContext", context), code, name)


@hookimpl
def hal_entries(
    context: contract.DeviceContext, problem: contract.Problem
) -> Sequence[contract.Entry]:
    if context.info.backend != "mlu":
        return []
    from hal_core.contract.toolkit import entries_by_module

    return entries_by_module("hal_mlu.entries", context, problem)
