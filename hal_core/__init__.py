"""One Python API over every accelerator.

Names are imported at their first use, so that a plugin or a quick command pays for no more than
it needs. Importing this package runs no discovery.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hal_core.contract import (
        Activation,
        ArgumentError,
        BackendError,
        CaptureError,
        DeviceBusyError,
        DeviceInfo,
        DeviceLostError,
        DeviceNotFoundError,
        DeviceUsage,
        HalError,
        HalWarning,
        LaunchConfig,
        LaunchLimits,
        Options,
        OutOfMemoryError,
        PluginError,
        PriorityRange,
        UnsupportedError,
        Validity,
        WaitTimeoutError,
        ceil_div,
        pad_down,
        pad_up,
    )
    from hal_core.discovery.lookup import device_info
    from hal_core.discovery.plugin import Backend
    from hal_core.discovery.registry import backends
    from hal_core.ops.conv import conv, conv_backward_data, conv_backward_weights, conv_output_shape
    from hal_core.ops.dispatch import plan
    from hal_core.ops.elementwise import activate, add, copy, multiply
    from hal_core.ops.layer import Conv
    from hal_core.ops.matmul import matmul
    from hal_core.ops.options import current_options, options
    from hal_core.ops.plans import Candidate, Plan
    from hal_core.ops.pooling import avg_pool, max_pool
    from hal_core.ops.softmax import log_softmax, softmax, softmax_backward
    from hal_core.runtime.bfloat import bfloat16
    from hal_core.runtime.device import Device, MemoryStats, device, devices
    from hal_core.runtime.event import Event
    from hal_core.runtime.graph import Graph
    from hal_core.runtime.interchange import from_dlpack
    from hal_core.runtime.kernels import Kernel
    from hal_core.runtime.profiling import ProfileRecord, write_trace
    from hal_core.runtime.stream import Stream
    from hal_core.runtime.stream_settings import Priority, StreamKind
    from hal_core.runtime.tensor import Tensor
    from hal_core.selection.config import device_from_config
    from hal_core.selection.defaults import best_device, select_device
    from hal_core.selection.leasing import Lease, lease
    from hal_core.selection.listing import LeaseInfo, leases

__all__ = [
    "Activation",
    "ArgumentError",
    "Backend",
    "BackendError",
    "Candidate",
    "CaptureError",
    "Conv",
    "Device",
    "DeviceBusyError",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "DeviceUsage",
    "Event",
    "Graph",
    "HalError",
    "HalWarning",
    "Kernel",
    "LaunchConfig",
    "LaunchLimits",
    "Lease",
    "LeaseInfo",
    "MemoryStats",
    "Options",
    "OutOfMemoryError",
    "Plan",
    "PluginError",
    "Priority",
    "PriorityRange",
    "ProfileRecord",
    "Stream",
    "StreamKind",
    "Tensor",
    "UnsupportedError",
    "Validity",
    "WaitTimeoutError",
    "activate",
    "add",
    "avg_pool",
    "backends",
    "best_device",
    "bfloat16",
    "ceil_div",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_output_shape",
    "copy",
    "current_options",
    "device",
    "device_from_config",
    "device_info",
    "devices",
    "from_dlpack",
    "lease",
    "leases",
    "log_softmax",
    "matmul",
    "max_pool",
    "multiply",
    "options",
    "pad_down",
    "pad_up",
    "plan",
    "select_device",
    "softmax",
    "softmax_backward",
    "write_trace",
]

_NAMES = {
    "discovery.lookup": "device_info",
    "discovery.plugin": "Backend",
    "discovery.registry": "backends",
    "ops.conv": "conv conv_backward_data conv_backward_weights conv_output_shape",
    "ops.dispatch": "plan",
    "ops.elementwise": "activate add copy multiply",
    "ops.layer": "Conv",
    "ops.matmul": "matmul",
    "ops.options": "current_options options",
    "ops.plans": "Candidate Plan",
    "ops.pooling": "avg_pool max_pool",
    "ops.softmax": "log_softmax softmax softmax_backward",
    "runtime.device": "Device MemoryStats device devices",
    "runtime.bfloat": "bfloat16",
    "runtime.event": "Event",
    "runtime.graph": "Graph",
    "runtime.interchange": "from_dlpack",
    "runtime.kernels": "Kernel",
    "runtime.profiling": "ProfileRecord write_trace",
    "runtime.stream": "Stream",
    "runtime.stream_settings": "Priority StreamKind",
    "runtime.tensor": "Tensor",
    "selection.config": "device_from_config",
    "selection.defaults": "best_device select_device",
    "selection.leasing": "Lease lease",
    "selection.listing": "LeaseInfo leases",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for valid.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'hal_core' has no attribute {name!r}")
        module = importlib.import_module(f"hal_core.{_HOMES.get(name, 'contract')}")
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
