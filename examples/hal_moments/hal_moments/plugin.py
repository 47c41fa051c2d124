"""The hooks of a plugin that adds an operation, and one entry for it."""

from collections.abc import Sequence
from functools import cache
from importlib import resources

from hal_core.contract import (
    Buffer,
    DeviceContext,
    Entry,
    NativeKernel,
    NativeStream,
    Operation,
    PluginInfo,
    Problem,
    Run,
    hookimpl,
)
from hal_moments.moments import MOMENTS, MomentsProblem


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(name="moments", contract_version=2)


@hookimpl
def hal_operations() -> list[Operation]:
    return [MOMENTS]


@hookimpl
def hal_entries(context: DeviceContext, problem: Problem) -> list[Entry]:
    if context.info.backend != "cpu" or not isinstance(problem, MomentsProblem):
        return []
    if problem.x.dtype.name != "float32":
        return []
    rows, length = problem.x.shape
    divisor = float(length - problem.correction)

    def build() -> Run:
        kernel = _load(context)
        config = context.launch_config(rows, kernel=kernel)

        def run(stream: NativeStream, buffers: Sequence[Buffer], workspace: None) -> None:
            kernel.launch(stream, config, (*buffers, length, divisor))

        return run

    return [Entry(name="rows", build=build)]


@cache
def _load(context: DeviceContext) -> NativeKernel:
    return context.load_kernel((resources.files("hal_moments") / "rows.ll").read_text(), "rows")
