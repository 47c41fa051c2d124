"""What is CUDA's alone in the operations. The conformance suite checks each entry's results."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

pytestmark = pytest.mark.gpu

EVERY_KERNEL = [sys.executable, str(Path(__file__).with_name("every_kernel.py"))]
FAMILIES = "depthwise elementwise plain pool softmax_rows softmax_columns softmax_split transpose"
FAMILIES += " map reduce_split scan_split gather scatter_atomic norm attention_plain dots resize"
PADDED = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing_in_our_kernels(tool):
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    command += ["--report-api-errors", "no", *EVERY_KERNEL]
    result = subprocess.run(command, capture_output=True, text=True)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
    assert [family for family in FAMILIES.split() if family not in result.stdout] == []


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)], ids=str)
def test_the_code_for_older_generations_is_right(gpu, capability):
    if gpu.info.capability < capability:
        pytest.skip("this GPU is older")
    command = [*EVERY_KERNEL, "{}.{}".format(*capability)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("tiled_" in result.stdout) == (capability >= (8, 0))


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_tf32_is_used_only_when_it_is_allowed(gpu, layout):
    if gpu.info.capability < (8, 0):
        pytest.skip("this GPU has no TF32")
    value = np.float32(1 + 2**-12)
    x = gpu.tensor(np.full((8, 64, 64, 64), value))
    w = np.eye(64, dtype=np.float32)
    w = gpu.tensor(w.reshape((64, 64, 1, 1) if layout == "channels_first" else (64, 1, 1, 64)))
    matrix = x.reshape(-1, 64)
    for operation, args, options in (
        (hal.conv, (x, w), {"layout": layout}),
        (hal.matmul, (matrix, w.reshape(64, 64)), {}),
    ):
        assert (operation(*args, **options).numpy() == value).all()
        with hal.options(allow_tf32=True):
            candidates = hal.plan(operation, *args, **options).candidates
        rounding = next(one.name for one in candidates if one.reduced_precision)
        with hal.options(allow_tf32=True, entry=rounding):
            assert (operation(*args, **options).numpy() == 1).all()


@pytest.mark.parametrize("shape", [(2, 3, 1), (2, 3, 8), (1, 50_000, 1), (1, 300, 8)])
def test_log_softmax_keeps_the_top_classs_tiny_log_probability(gpu, shape):
    x = np.full(shape, -30, np.float32)
    x[:, shape[1] // 2] = 0
    on_gpu = gpu.tensor(x)
    for candidate in hal.plan(hal.log_softmax, on_gpu, axis=1).candidates:
        with hal.options(entry=candidate.name):
            top = hal.log_softmax(on_gpu, axis=1).numpy()[:, shape[1] // 2]
        np.testing.assert_allclose(top, -(shape[1] - 1) * np.exp(-30), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, hal.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize(("activation", "cap"), [("relu", np.inf), ("relu6", 6)])
def test_rectifying_while_rounding_keeps_special_values(gpu, dtype, activation, cap):
    values = np.array([np.nan, -np.inf, np.inf, -1, 0.5, 6, 6.5, 1000], np.float32)
    x, w = gpu.zeros((1, 4, 4, 8), dtype), gpu.zeros((8, 1, 1, 8), dtype)
    y = hal.conv(x, w, gpu.tensor(values), layout="channels_last", activation=activation)
    np.testing.assert_array_equal(y.numpy()[0, 3, 3].astype(np.float32), values.clip(0, cap))


@pytest.mark.parametrize(
    "dtype", [np.float16, hal.bfloat16, np.float32], ids=["f16", "bf16", "f32"]
)
@pytest.mark.parametrize(("groups", "filters"), [(32, 32), (4, 32), (1, 16)])
def test_every_engine_keeps_a_long_weight_gradient_in_float32(gpu, dtype, groups, filters):
    x, dy = normal(2, 150, 150, 32, dtype=dtype), normal(2, 150, 150, filters, dtype=dtype)[::-1]
    shape = (filters, 32 // groups, 3, 3)
    x, dy = np.moveaxis(x, -1, 1), np.moveaxis(dy.copy(), -1, 1)
    expected = reference.conv_backward_weights(x, dy, shape, groups=groups, **PADDED)
    args, geometry = (gpu.tensor(x), gpu.tensor(dy), shape), {"groups": groups, **PADDED}
    errors = {}
    for candidate in hal.plan(hal.conv_backward_weights, *args, **geometry).candidates:
        try:
            with hal.options(entry=candidate.name):
                result = hal.conv_backward_weights(*args, **geometry).numpy()
        except hal.UnsupportedError as refusal:
            assert "it rounds more than it declares" in str(refusal)
        else:
            errors[candidate.name] = reference.relative_error(result, expected)
    # One rounding of the result, and no more.
    allowed = max(float(ml_dtypes.finfo(dtype).eps) * 0.6, 1e-4)
    assert len(errors) > 1
    assert {name: error for name, error in errors.items() if error > allowed} == {}


@pytest.mark.parametrize(
    ("batch", "channels", "side", "taps"), [(1, 512, 7, 3), (2, 4, 13, 3), (40, 36, 31, 1)]
)
def test_each_float32_tiling_keeps_every_bit_of_its_operands(gpu, batch, channels, side, taps):
    if gpu.info.capability < (8, 0):
        pytest.skip("this GPU has no asynchronous copies")
    x, w = normal(batch, side, side, channels), normal(88, taps, taps, channels)
    geometry = {**PADDED, "padding": ((taps // 2, 0), (0, taps // 2))}
    expected = reference.conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), **geometry)
    args = [gpu.tensor(operand).transpose(0, 3, 1, 2) for operand in (x, w)]
    names = [each.name for each in hal.plan(hal.conv, *args, **geometry).candidates]
    errors = {}
    for name in (name for name in names if name.startswith("cuda:tiled_")):
        with hal.options(entry=name):
            errors[name] = reference.relative_error(hal.conv(*args, **geometry).numpy(), expected)
    assert len(errors) > 2
    assert max(errors.values()) < 1e-5, errors  # TF32 gives thirty times this.


@pytest.mark.parametrize(
    ("side", "channels", "filters", "taps", "groups"),
    [
        *((60, 116, 116, 1, 1), (40, 58, 58, 1, 1), (9, 250, 255, 3, 1), (50, 64, 1, 3, 1)),
        *((33, 6, 40, 5, 1), (20, 96, 96, 3, 4), (7, 144, 150, 7, 3), (14, 24, 27, 1, 3)),
    ],
)
def test_any_even_channels_run_on_tensor_cores(gpu, side, channels, filters, taps, groups):
    if gpu.info.capability < (8, 0):
        pytest.skip("this GPU has no asynchronous copies")
    image = 2, side, side
    shapes = (*image, channels), (filters, taps, taps, channels // groups), (*image, filters)
    x, w, residual = (np.moveaxis(normal(*shape, dtype=np.float16), -1, 1) for shape in shapes)
    bias = normal(filters, dtype=np.float16) * 8
    settings = {**PADDED, "padding": ((taps // 2,) * 2,) * 2, "activation": "relu"}
    settings["groups"] = groups
    expected = reference.conv(x, w, bias, residual=residual * 8, **settings)
    wider = gpu.full((2, side, side, filters + 8), 7, np.float16)
    args = [gpu.tensor(operand) for operand in (x, w, bias)]
    settings["residual"] = gpu.tensor(residual * 8)
    settings["out"] = wider[..., :filters].transpose(0, 3, 1, 2)
    names = [each.name for each in hal.plan(hal.conv, *args, **settings).candidates]
    tilings = [name for name in names if name.startswith("cuda:tiled_")]
    assert tilings
    for name in tilings:
        settings["out"][...] = np.nan
        with hal.options(entry=name):
            result = hal.conv(*args, **settings).numpy()
        assert reference.relative_error(result, expected) < 1e-3, name
        assert (wider.numpy()[..., filters:] == 7).all(), name


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "settings"),
    [
        ((2, 5, 7, 24), "channels_last", "float16", {"scale": 2, "mode": "linear"}),
        ((2, 5, 7, 16), "channels_last", "bool", {"scale": (1.7, 0.6)}),
        ((2, 3, 9, 11), "channels_first", "int64", {"size": (9, 31)}),
        ((1, 4, 3, 5, 6), "channels_last", "float64", {"scale": 1.5, "mode": "cubic"}),
        ((2, 3, 4, 5, 6), "channels_first", "float32", {"size": (7, 5, 2), "mode": "linear"}),
    ],
)
def test_resizing_in_one_pass_equals_resizing_axis_by_axis(gpu, shape, layout, dtype, settings):
    x = gpu.tensor((normal(*shape) * 9).clip(0).astype(dtype))
    assert hal.plan(hal.resize, x, layout=layout, **settings).entry == "cuda:resize"
    with hal.options(entry="core:decomposition"):
        expected = hal.resize(x, layout=layout, **settings).numpy()
    error = reference.relative_error(hal.resize(x, layout=layout, **settings).numpy(), expected)
    assert error <= reference.TOLERANCE.get(dtype, 0)


def test_any_convolution_runs_without_workspace(gpu):
    x, w = normal(2, 6, 9, 22)[..., ::2], normal(4, 3, 3, 2)
    geometry = {"stride": (2, 1), "padding": ((0, 3), (2, 1)), "dilation": (1, 2), "groups": 2}
    on_gpu = gpu.tensor(normal(2, 6, 9, 22))[..., ::2], gpu.tensor(w)
    with hal.options(workspace_limit=0):
        assert hal.plan(hal.conv, *on_gpu, flip=True, **geometry).workspace_bytes == 0
        result = hal.conv(*on_gpu, flip=True, **geometry).numpy()
    assert reference.relative_error(result, reference.conv(x, w, flip=True, **geometry)) < 1e-5


def test_threads_share_one_cudnn_layer_on_their_own_streams(gpu):
    w, bias = normal(32, 16, 3, 3), normal(32)
    layer = hal.Conv(gpu.tensor(w), gpu.tensor(bias), padding=1, activation="relu")

    def errors(number):
        x = normal(2, 16, 12 + number % 2, 12) + number
        expected = reference.conv(x, w, bias, activation="relu", **PADDED)
        with gpu.stream():
            on_gpu = gpu.tensor(x)
            assert "cudnn" in layer.plan(on_gpu).entry
            results = [layer(on_gpu) for _ in range(100)]
            return max(reference.relative_error(result.numpy(), expected) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(errors, range(4))) < 1e-4


def test_a_new_process_captures_the_libraries_work_without_warming_up(python):
    result = python(
        """
        import numpy as np, hal_core as hal
        gpu = hal.device("cuda")
        x, w = gpu.zeros((2, 8, 6, 6), np.float32), gpu.tensor(np.ones((4, 8, 3, 3), np.float32))
        matrix = gpu.tensor(np.ones((64, 5), np.float32))
        with gpu.stream().capture() as graph:
            y = hal.matmul(hal.conv(x, w).reshape(2, 64), matrix)
        x.copy_from(np.ones(x.shape, np.float32))
        graph.replay()
        print(np.unique(y.numpy().round()), hal.plan(hal.conv, x, w).entry)
        """
    )
    assert result.stdout.startswith(f"[{8 * 9 * 64}.] cuda:cudnn"), result.stderr


def test_engines_have_the_same_names_in_every_process(gpu, python):
    x, w = gpu.empty((8, 64, 14, 14), np.float16), gpu.empty((64, 64, 3, 3), np.float16)
    names = [candidate.name for candidate in hal.plan(hal.conv, x, w).candidates]
    result = python(
        """
        import hal_core as hal
        gpu = hal.device("cuda")
        x, w = gpu.empty((8, 64, 14, 14), "float16"), gpu.empty((64, 64, 3, 3), "float16")
        print(*(candidate.name for candidate in hal.plan(hal.conv, x, w).candidates))
        """
    )
    assert result.stdout.split() == names
    assert sum("cudnn" in name for name in names) > 1


def test_without_cudnn_a_convolution_warns_and_is_still_right(python):
    result = python(
        """
        import numpy as np, hal_core as hal
        from cuda import pathfinder

        def load(name, load=pathfinder.load_nvidia_dynamic_lib):
            if name == "cudnn":
                raise pathfinder.DynamicLibNotFoundError(name)
            return load(name)

        pathfinder.load_nvidia_dynamic_lib = load
        ones = hal.device("cuda").tensor(np.ones((1, 2, 3, 3), np.float32))
        print(hal.conv(ones, ones).numpy().item())
        """
    )
    assert result.stdout == "18.0\n", result.stderr
    assert result.stderr.count("cudnn was not found") == 1


def test_a_chain_of_kernels_that_start_early_keeps_its_order(gpu):
    """Each reads what the one before wrote, and overwrites what that one read."""
    first, second = (gpu.zeros((4, 28, 28, 64), np.float16) for _ in range(2))
    identity = np.zeros((64, 3, 3, 64), np.float16)
    identity[:, 1, 1, :] = np.eye(64)[::-1]
    ones = gpu.tensor(np.ones(64, np.float16))
    layer = hal.Conv(gpu.tensor(identity), ones, padding=1, layout="channels_last")
    with gpu.stream().capture() as graph:
        for _ in range(50):
            layer(first, out=second)
            hal.add(second, 1, out=first)
    for _ in range(10):
        graph.replay()
    assert (first.numpy() == 1000).all()


def test_a_chain_on_an_urgent_stream_keeps_its_order(gpu):
    """There even the kernels that otherwise admit the next one late do so at once."""
    values = normal(1, 14, 14, 64, dtype=np.float16)
    identity = np.zeros((64, 3, 3, 64), np.float16)
    identity[:, 1, 1, :] = np.eye(64)[::-1]
    last = {"padding": 1, "layout": "channels_last"}
    dense = hal.Conv(gpu.tensor(identity), **last)
    depthwise = hal.Conv(gpu.tensor(identity.sum(3, keepdims=True)), groups=64, **last)
    large, results = gpu.zeros(1 << 28, np.float16), []
    for priority in ("default", "max"):
        with gpu.stream(priority=priority):
            x = gpu.tensor(values)
            for _ in range(20):
                for _ in range(4):  # so that the chain queues up
                    hal.add(large, 1, out=large)
                x = hal.layer_norm(dense(depthwise(dense(x))))
                x = hal.attention(x, x, x) - hal.mean(x, 3, keepdims=True) + x
            results.append(x.numpy())
    assert results[0].std() > 0.5
    np.testing.assert_array_equal(*results)
