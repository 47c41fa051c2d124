from ._rounding import ceil_div as ceil_div, pad_down as pad_down, pad_up as pad_up
from .caching import (
    BoundedCache as BoundedCache,
    cache_directory as cache_directory,
    write_cache_file as write_cache_file,
)
from .calls import Call as Call, Operation as Operation
from .code_cache import cached_code as cached_code
from .context import Buffer as Buffer, DeviceContext as DeviceContext
from .devices import (
    DeviceInfo as DeviceInfo,
    DeviceUsage as DeviceUsage,
    PriorityRange as PriorityRange,
    ProcessInfo as ProcessInfo,
    Validity as Validity,
)
from .entries import (
    DECOMPOSED as DECOMPOSED,
    LAST_RESORT as LAST_RESORT,
    DeferredEntries as DeferredEntries,
    Entry as Entry,
    Packing as Packing,
    Run as Run,
)
from .errors import (
    ArgumentError as ArgumentError,
    BackendError as BackendError,
    BackendUnavailableError as BackendUnavailableError,
    CaptureError as CaptureError,
    DeviceBusyError as DeviceBusyError,
    DeviceLostError as DeviceLostError,
    DeviceNotFoundError as DeviceNotFoundError,
    HalError as HalError,
    HalWarning as HalWarning,
    OutOfMemoryError as OutOfMemoryError,
    PluginError as PluginError,
    UnsupportedError as UnsupportedError,
    WaitTimeoutError as WaitTimeoutError,
)
from .expression import Expression as Expression, Node as Node, Value as Value
from .forms import Form as Form, Place as Place, Rewrite as Rewrite, Steps as Steps
from .hookspecs import hookimpl as hookimpl
from .launch import (
    LaunchConfig as LaunchConfig,
    LaunchLimits as LaunchLimits,
    LaunchRequest as LaunchRequest,
    NativeKernel as NativeKernel,
)
from .operations._epilogue import Activation as Activation
from .operations.attention import AttentionProblem as AttentionProblem
from .operations.concat import ConcatProblem as ConcatProblem
from .operations.conv import ConvProblem as ConvProblem, Direction as Direction
from .operations.elementwise import (
    ElementwiseKind as ElementwiseKind,
    ElementwiseProblem as ElementwiseProblem,
)
from .operations.gather import GatherProblem as GatherProblem
from .operations.group_norm import GroupNormProblem as GroupNormProblem
from .operations.linear import LinearProblem as LinearProblem
from .operations.map import MapProblem as MapProblem
from .operations.matmul import MatmulProblem as MatmulProblem
from .operations.norm import NormProblem as NormProblem
from .operations.pad import PadProblem as PadProblem
from .operations.pool import PoolKind as PoolKind, PoolProblem as PoolProblem
from .operations.quantized_conv import QuantizedConvProblem as QuantizedConvProblem
from .operations.quantized_linear import QuantizedLinearProblem as QuantizedLinearProblem
from .operations.quantized_matmul import QuantizedMatmulProblem as QuantizedMatmulProblem
from .operations.reduce import ReduceProblem as ReduceProblem, Reduction as Reduction
from .operations.resize import ResizeProblem as ResizeProblem
from .operations.scan import ScanProblem as ScanProblem
from .operations.scatter import ScatterProblem as ScatterProblem
from .operations.softmax import SoftmaxProblem as SoftmaxProblem
from .operations.variance import VarianceProblem as VarianceProblem
from .options import Options as Options
from .plugin import (
    CONTRACT_VERSION as CONTRACT_VERSION,
    LibraryInfo as LibraryInfo,
    PluginInfo as PluginInfo,
)
from .problem import Problem as Problem, Role as Role
from .specs import (
    MAX_ALIGNMENT as MAX_ALIGNMENT,
    NumberSpec as NumberSpec,
    TensorSpec as TensorSpec,
    channels_last_order as channels_last_order,
    dense_strides as dense_strides,
)
from .streams import (
    NativeEvent as NativeEvent,
    NativeGraph as NativeGraph,
    NativeStream as NativeStream,
)
