"""The hooks. Every program that uses hal imports this file, so it loads no vendor library."""

from hal_core.contract import DeviceContext, DeviceInfo, Entry, PluginInfo, SoftmaxProblem, hookimpl

from hal_frozen.context import Context
from hal_frozen.streams import Stream


@hookimpl
def hal_plugin() -> PluginInfo:
    # Below the CPU's rank, so that "auto" does not choose it yet.
    return PluginInfo(name="frozen", contract_version=1, rank=-10)


@hookimpl
def hal_enumerate_devices() -> list[DeviceInfo]:
    # Create no context here. Without the driver, raise BackendUnavailableError.
    device = DeviceInfo(
        backend="frozen",
        index=0,
        uuid="frozen-0",
        name="frozen on the host",
        is_accelerator=False,
    )
    return [device]


@hookimpl
def hal_open_device(info: DeviceInfo) -> Context:
    return Context(info)


@hookimpl
def hal_create_stream(context: Context, priority: int) -> Stream:
    return Stream()


@hookimpl
def hal_softmax_entries(context: DeviceContext, problem: SoftmaxProblem) -> list[Entry]:
    if not isinstance(context, Context):  # entry hooks are asked about every vendor's devices
        return []
    from hal_frozen import entries  # loads NumPy, so not at import

    return entries.softmax(problem)
