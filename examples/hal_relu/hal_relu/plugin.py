"""The two hooks of a plugin that adds an entry to somebody else's device."""

from collections.abc import Sequence
from functools import cache
from importlib import resources

from hal_core.contract import (
    Activation,
    Buffer,
    DeviceContext,
    ElementwiseProblem,
    Entry,
    NativeKernel,
    NativeStream,
    PluginInfo,
    Run,
    hookimpl,
)


@hookimpl
def hal_plugin() -> PluginInfo:
    return PluginInfo(name="relu", contract_version=1)


@hookimpl
def hal_elementwise_entries(context: DeviceContext, problem: ElementwiseProblem) -> list[Entry]:
    a, y = problem.a, problem.y
    if context.info.backend != "cpu" or problem.activation is not Activation.RELU:
        return []
    if a.dtype.name != "float32" or not (a.is_contiguous and y.is_contiguous):
        return []

    def build() -> Run:
        kernel = _load(context)
        config = context.launch_config(y.size, kernel=kernel)

        def run(stream: NativeStream, buffers: Sequence[Buffer], workspace: None) -> None:
            source, _, target = buffers
            kernel.launch(stream, config, (source, target))

        return run

    return [Entry(name="dense", build=build, rank=100)]


@cache
def _load(context: DeviceContext) -> NativeKernel:
    """The code is in the form that the device's own plugin takes: LLVM IR, for the CPU."""
    return context.load_kernel((resources.files("hal_relu") / "relu.ll").read_text(), "relu")
