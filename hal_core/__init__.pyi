from .contract import (
    Activation as Activation,
    ArgumentError as ArgumentError,
    BackendError as BackendError,
    CaptureError as CaptureError,
    DeviceBusyError as DeviceBusyError,
    DeviceInfo as DeviceInfo,
    DeviceLostError as DeviceLostError,
    DeviceNotFoundError as DeviceNotFoundError,
    DeviceUsage as DeviceUsage,
    HalError as HalError,
    HalWarning as HalWarning,
    LaunchConfig as LaunchConfig,
    LaunchLimits as LaunchLimits,
    Options as Options,
    OutOfMemoryError as OutOfMemoryError,
    PluginError as PluginError,
    PriorityRange as PriorityRange,
    UnsupportedError as UnsupportedError,
    Validity as Validity,
    WaitTimeoutError as WaitTimeoutError,
    ceil_div as ceil_div,
    pad_down as pad_down,
    pad_up as pad_up,
)
from .contract._bfloat import bfloat16 as bfloat16
from .discovery.lookup import device_info as device_info
from .discovery.plugin import Backend as Backend
from .discovery.registry import backends as backends
from .ops.conv import (
    conv as conv,
    conv_backward_data as conv_backward_data,
    conv_backward_weights as conv_backward_weights,
    conv_output_shape as conv_output_shape,
)
from .ops.elementwise import activate as activate, add as add, copy as copy, multiply as multiply
from .ops.layer import Conv as Conv
from .ops.matmul import matmul as matmul
from .ops.named import operation as operation, plan as plan
from .ops.pooling import avg_pool as avg_pool, max_pool as max_pool
from .ops.softmax import (
    log_softmax as log_softmax,
    softmax as softmax,
    softmax_backward as softmax_backward,
)
from .planning.options import current_options as current_options, options as options
from .planning.plans import Candidate as Candidate, Plan as Plan
from .runtime.device import (
    Device as Device,
    MemoryStats as MemoryStats,
    device as device,
    devices as devices,
)
from .runtime.engine.profiling import ProfileRecord as ProfileRecord
from .runtime.kernel import Kernel as Kernel
from .runtime.stream import Event as Event, Graph as Graph, Stream as Stream
from .runtime.streams.settings import Priority as Priority, StreamKind as StreamKind
from .runtime.tensor_methods import from_dlpack as from_dlpack
from .runtime.tensors.tensor import Tensor as Tensor
from .runtime.trace import write_trace as write_trace
from .selection.config import device_from_config as device_from_config
from .selection.defaults import best_device as best_device, select_device as select_device
from .selection.leasing import Lease as Lease, lease as lease
from .selection.listing import LeaseInfo as LeaseInfo, leases as leases
