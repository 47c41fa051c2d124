"""Every hook that a plugin may implement.

Device hooks are called on the plugin that owns the device; entry hooks on every plugin. All run
when something is set up, never for each operation. An implementation may leave arguments out,
but may not give them defaults.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pluggy

from hal_core.contract.plugin import ENTRY_POINT_GROUP, LibraryInfo, PluginInfo

if TYPE_CHECKING:  # Listing devices needs none of these.
    from hal_core.contract.calls import Operation
    from hal_core.contract.context import DeviceContext
    from hal_core.contract.devices import DeviceInfo, DeviceUsage, PriorityRange
    from hal_core.contract.entries import Entry
    from hal_core.contract.launch import LaunchConfig, LaunchLimits, LaunchRequest, NativeKernel
    from hal_core.contract.problems import (
        ConvProblem,
        ElementwiseProblem,
        MatmulProblem,
        PoolProblem,
        Problem,
        SoftmaxProblem,
    )
    from hal_core.contract.streams import NativeStream

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


@hookspec(firstresult=True)
def hal_plugin() -> PluginInfo | None:
    """Say who this plugin is. Every plugin must implement it.

    Called once, at discovery, and must load no vendor library. Return None to stay out of this
    process altogether.
    """


@hookspec(firstresult=True)
def hal_enumerate_devices() -> Sequence[DeviceInfo]:
    """List the visible devices without creating a context, so that the process may still fork.

    Called in any thread when devices are first asked for, and again if a visibility variable
    changes before one is opened. Raise BackendUnavailableError if the driver is missing. A plugin
    with this hook is a backend, and must have `hal_open_device` and `hal_create_stream` too.
    """


@hookspec(firstresult=True)
def hal_open_device(info: DeviceInfo) -> DeviceContext:
    """Open one of the enumerated devices, and no other. Called once, at its first use."""


@hookspec(firstresult=True)
def hal_create_stream(context: DeviceContext, priority: int) -> NativeStream:
    """Create an in-order stream that waits for no other. `priority` is within the range.

    Any stream may later be asked for a timed event.
    """


@hookspec(firstresult=True)
def hal_device_usage(info: DeviceInfo) -> DeviceUsage | None:
    """Measure the device's load now, without creating a context. None if it is unknown."""


@hookspec(firstresult=True)
def hal_libraries() -> Sequence[LibraryInfo] | None:
    """List the vendor libraries that the plugin uses, the missing ones too.

    Called for `hal doctor` (also on an unavailable backend), `Device.libraries` and tuning keys.
    It may load them, but creates no context. None means that there are none.
    """


@hookspec(firstresult=True)
def hal_priority_range(context: DeviceContext) -> PriorityRange | None:
    """Return the stream priorities of this device; a smaller number is more urgent.

    Called once for each device. Return None if it has no priorities.
    """


@hookspec(firstresult=True)
def hal_launch_limits(context: DeviceContext) -> LaunchLimits | None:
    """Return what a launch may ask for now. Never cached. None if it launches no kernels."""


@hookspec(firstresult=True)
def hal_launch_config(context: DeviceContext, request: LaunchRequest) -> LaunchConfig | None:
    """Size a launch that is legal and covers every item.

    With None the core sizes it from the limits alone.
    """


@hookspec(firstresult=True)
def hal_load_kernel(context: DeviceContext, code: object, name: str) -> NativeKernel | None:
    """Load the kernel `name` from `code`, which is in the vendor's own form.

    Raise ArgumentError for code that is not of that form, does not compile or lacks the name.
    None means that the backend has no user kernels.
    """


@hookspec(firstresult=True)
def hal_operations() -> Sequence[Operation] | None:
    """List the operations that this plugin defines. Since contract version 2.

    Called once, when one is first asked for. Users get one by `hal.operation("plugin:name")`.
    """


@hookspec(firstresult=True)
def hal_entries(context: DeviceContext, problem: Problem) -> Sequence[Entry] | None:
    """Offer entries that solve this problem exactly as it is stated. Since contract version 2.

    Called when a plan is made, with any plugin's context and a problem of any type: return nothing
    for those that you do not know. Where nobody offers one, the core asks again about easier forms
    of the problem, and then about parts of it. A strided `copy` is worth the most: the core changes
    layouts, pads and flips with it. To tell the user why you offer nothing, raise UnsupportedError.
    """


@hookspec(firstresult=True)
def hal_conv_entries(context: DeviceContext, problem: ConvProblem) -> Sequence[Entry] | None:
    """As `hal_entries`, for convolution alone."""


@hookspec(firstresult=True)
def hal_softmax_entries(context: DeviceContext, problem: SoftmaxProblem) -> Sequence[Entry] | None:
    """As `hal_entries`, for softmax, log-softmax and their backward pass alone."""


@hookspec(firstresult=True)
def hal_pool_entries(context: DeviceContext, problem: PoolProblem) -> Sequence[Entry] | None:
    """As `hal_entries`, for pooling alone."""


@hookspec(firstresult=True)
def hal_matmul_entries(context: DeviceContext, problem: MatmulProblem) -> Sequence[Entry] | None:
    """As `hal_entries`, for batched matrix products alone."""


@hookspec(firstresult=True)
def hal_elementwise_entries(
    context: DeviceContext, problem: ElementwiseProblem
) -> Sequence[Entry] | None:
    """As `hal_entries`, for elementwise work alone."""
