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
from hal_mlu.visibility import VARIABLES

if TYPE_CHECKING:
    from hal_mlu.context import MluContext

_DLPACK_EXTENSION_DEVICE = 12


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(
        name="mlu",
        contract_version=1,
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
def hal_enumerate_devices() -> Sequence[DeviceInfo]:
    from hal_mlu import devices

    return devices.enumerate_devices()


@hookimpl
def hal_device_usage(info: DeviceInfo) -> DeviceUsage:
    from hal_mlu import usage

    return usage.measure(info)


@hookimpl
def hal_libraries() -> Sequence[LibraryInfo]:
    from hal_mlu import versions

    return versions.describe()


@hookimpl
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    from hal_mlu.context import MluContext

    return MluContext(info)


@hookimpl
def hal_create_stream(context: DeviceContext, priority: int) -> NativeStream:
    return cast("MluContext", context).create_stream(priority)


@hookimpl
def hal_priority_range(context: DeviceContext) -> PriorityRange:
    return cast("MluContext", context).priority_range()


@hookimpl
def hal_launch_limits(context: DeviceContext) -> LaunchLimits:
    from hal_mlu import launch

    return launch.limits(cast("MluContext", context))


@hookimpl
def hal_launch_config(context: DeviceContext, request: LaunchRequest) -> LaunchConfig:
    from hal_mlu import launch

    return launch.configure(cast("MluContext", context), request)


@hookimpl
def hal_load_kernel(context: DeviceContext, code: object, name: str) -> NativeKernel:
    from hal_mlu.user_kernels import MluKernel

    return MluKernel(cast("MluContext", context), code, name)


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
    if context.info.backend != "mlu":
        return []
    return list(importlib.import_module(f"hal_mlu.entries.{module}").entries(context, problem))
