"""All that a plugin imports. It only grows, and importing it does not load NumPy."""

from hal_core.contract.caching import BoundedCache, cache_directory, write_cache_file
from hal_core.contract.code_cache import cached_code
from hal_core.contract.context import Buffer, DeviceContext
from hal_core.contract.devices import DeviceInfo, DeviceUsage, PriorityRange, ProcessInfo, Validity
from hal_core.contract.entries import LAST_RESORT, Entry, Packing, Run
from hal_core.contract.errors import (
    ArgumentError,
    BackendError,
    BackendUnavailableError,
    CaptureError,
    DeviceBusyError,
    DeviceLostError,
    DeviceNotFoundError,
    HalError,
    HalWarning,
    OutOfMemoryError,
    PluginError,
    UnsupportedError,
    WaitTimeoutError,
)
from hal_core.contract.hookspecs import hookimpl
from hal_core.contract.launch import (
    LaunchConfig,
    LaunchLimits,
    LaunchRequest,
    NativeKernel,
    ceil_div,
    pad_down,
    pad_up,
)
from hal_core.contract.options import Options
from hal_core.contract.plugin import CONTRACT_VERSION, LibraryInfo, PluginInfo
from hal_core.contract.problems import (
    Activation,
    ConvProblem,
    Direction,
    ElementwiseKind,
    ElementwiseProblem,
    MatmulProblem,
    PoolKind,
    PoolProblem,
    Problem,
    SoftmaxProblem,
)
from hal_core.contract.specs import MAX_ALIGNMENT, TensorSpec, channels_last_order, dense_strides
from hal_core.contract.streams import NativeEvent, NativeGraph, NativeStream

__all__ = [
    "CONTRACT_VERSION",
    "LAST_RESORT",
    "MAX_ALIGNMENT",
    "Activation",
    "ArgumentError",
    "BackendError",
    "BackendUnavailableError",
    "BoundedCache",
    "Buffer",
    "CaptureError",
    "ConvProblem",
    "DeviceBusyError",
    "DeviceContext",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceNotFoundError",
    "DeviceUsage",
    "Direction",
    "ElementwiseKind",
    "ElementwiseProblem",
    "Entry",
    "HalError",
    "HalWarning",
    "LaunchConfig",
    "LaunchLimits",
    "LaunchRequest",
    "LibraryInfo",
    "MatmulProblem",
    "NativeEvent",
    "NativeGraph",
    "NativeKernel",
    "NativeStream",
    "Options",
    "OutOfMemoryError",
    "Packing",
    "PluginError",
    "PluginInfo",
    "PoolKind",
    "PoolProblem",
    "PriorityRange",
    "Problem",
    "ProcessInfo",
    "Run",
    "SoftmaxProblem",
    "TensorSpec",
    "UnsupportedError",
    "Validity",
    "WaitTimeoutError",
    "cache_directory",
    "cached_code",
    "ceil_div",
    "channels_last_order",
    "dense_strides",
    "hookimpl",
    "pad_down",
    "pad_up",
    "write_cache_file",
]
