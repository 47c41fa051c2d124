"""What is exported is kept for good, so each change here is deliberate."""

import pytest

import hal_core
import hal_core.contract

PUBLIC = """
    Activation ArgumentError Backend BackendError Candidate CaptureError Conv Device DeviceBusyError
    DeviceInfo DeviceLostError DeviceNotFoundError DeviceUsage Event Graph HalError HalWarning
    Kernel LaunchConfig LaunchLimits Lease LeaseInfo MemoryStats Options OutOfMemoryError Plan
    PluginError Priority PriorityRange ProfileRecord Stream StreamKind Tensor UnsupportedError
    Validity WaitTimeoutError activate add avg_pool backends best_device bfloat16 ceil_div conv
    conv_backward_data conv_backward_weights conv_output_shape copy current_options device
    device_from_config device_info devices from_dlpack lease leases log_softmax matmul max_pool
    multiply operation options pad_down pad_up plan select_device softmax softmax_backward
    write_trace
    Linear acos acosh argmax argmin asin asinh astype atan atan2 atanh attention bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_to ceil
    clip concat copysign cos cosh cumulative_sum divide equal erf exp expm1 floor floor_divide
    greater greater_equal group_norm hypot isfinite isinf isnan layer_norm less less_equal linear
    log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum mean
    minimum negative not_equal pad positive prod reciprocal remainder resize rms_norm rsqrt scatter
    sign signbit sin sinh sqrt square stack subtract take take_along_axis tan tanh trunc var where
    ExplainedStep Explanation JitFunction jit label
    Quantization dequantize quantize
"""
CONTRACT = """
    Activation ArgumentError BackendError BackendUnavailableError BoundedCache Buffer
    CONTRACT_VERSION CaptureError ConvProblem DeviceBusyError DeviceContext DeviceInfo
    DeviceLostError DeviceNotFoundError DeviceUsage Direction ElementwiseKind ElementwiseProblem
    Entry HalError HalWarning LAST_RESORT LaunchConfig LaunchLimits LaunchRequest LibraryInfo
    MAX_ALIGNMENT MatmulProblem NativeEvent NativeGraph NativeKernel NativeStream Options
    OutOfMemoryError Packing PluginError PluginInfo PoolKind PoolProblem PriorityRange Problem
    ProcessInfo Run SoftmaxProblem TensorSpec UnsupportedError Validity WaitTimeoutError
    cache_directory cached_code ceil_div channels_last_order dense_strides hookimpl pad_down pad_up
    write_cache_file
    Call DECOMPOSED DeferredEntries Form Operation Place Rewrite Role Steps
    AttentionProblem ConcatProblem Expression GatherProblem GroupNormProblem LinearProblem
    MapProblem Node NormProblem NumberSpec PadProblem ReduceProblem Reduction ResizeProblem
    ScanProblem ScatterProblem Value VarianceProblem
    QuantizedConvProblem QuantizedLinearProblem QuantizedMatmulProblem
"""


@pytest.mark.parametrize(("module", "names"), [(hal_core, PUBLIC), (hal_core.contract, CONTRACT)])
def test_the_exported_names_are_pinned(module, names):
    assert sorted(module.__all__) == sorted(names.split())
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("ArgumentError", ValueError),
        ("OutOfMemoryError", MemoryError),
        ("WaitTimeoutError", TimeoutError),
    ],
)
def test_errors_can_be_caught_as_the_built_in_ones(name, builtin):
    assert issubclass(getattr(hal_core, name), builtin)
    assert issubclass(getattr(hal_core, name), hal_core.HalError)


def test_rounding_helpers():
    assert [hal_core.ceil_div(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert (hal_core.pad_up(129, 128), hal_core.pad_down(255, 128)) == (256, 128)
    with pytest.raises(hal_core.ArgumentError, match="at least 1"):
        hal_core.pad_up(1, 0)


def test_names_of_builtins_are_there_but_not_imported_with_a_star():
    assert set(dir(hal_core)) - set(hal_core.__all__) == {
        *["abs", "all", "any", "max", "min", "pow", "round", "sum"]
    }
