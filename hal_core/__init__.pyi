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
from .graph.explaining import ExplainedStep as ExplainedStep, Explanation as Explanation
from .graph.function import JitFunction as JitFunction, jit as jit
from .graph.labels import label as label
from .ops.attention import attention as attention
from .ops.conv import (
    conv as conv,
    conv_backward_data as conv_backward_data,
    conv_backward_weights as conv_backward_weights,
    conv_output_shape as conv_output_shape,
)
from .ops.elementwise import activate as activate, add as add, copy as copy, multiply as multiply
from .ops.functions import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    astype as astype,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    erf as erf,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    negative as negative,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    rsqrt as rsqrt,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from .ops.indexing import scatter as scatter, take as take, take_along_axis as take_along_axis
from .ops.layer import Conv as Conv
from .ops.linear import Linear as Linear, linear as linear
from .ops.matmul import matmul as matmul
from .ops.named import operation as operation, plan as plan
from .ops.norms import group_norm as group_norm, layer_norm as layer_norm, rms_norm as rms_norm
from .ops.pooling import avg_pool as avg_pool, max_pool as max_pool
from .ops.quantization import (
    Quantization as Quantization,
    dequantize as dequantize,
    quantize as quantize,
)
from .ops.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    cumulative_sum as cumulative_sum,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    sum as sum,
    var as var,
)
from .ops.resize import resize as resize
from .ops.shapes import broadcast_to as broadcast_to, concat as concat, pad as pad, stack as stack
from .ops.softmax import (
    log_softmax as log_softmax,
    softmax as softmax,
    softmax_backward as softmax_backward,
)
from .ops.tensor_methods import from_dlpack as from_dlpack
from .planning.options import current_options as current_options, options as options
from .planning.plans import Candidate as Candidate, Plan as Plan
from .runtime.device import (
    Device as Device,
    device as device,
    devices as devices,
)
from .runtime.engine.memory_stats import MemoryStats as MemoryStats
from .runtime.engine.profiling import ProfileRecord as ProfileRecord
from .runtime.kernel import Kernel as Kernel
from .runtime.stream import Event as Event, Graph as Graph, Stream as Stream
from .runtime.streams.settings import Priority as Priority, StreamKind as StreamKind
from .runtime.tensors.tensor import Tensor as Tensor
from .runtime.trace import write_trace as write_trace
from .selection.config import device_from_config as device_from_config
from .selection.defaults import best_device as best_device, select_device as select_device
from .selection.leasing import Lease as Lease, lease as lease
from .selection.listing import LeaseInfo as LeaseInfo, leases as leases
