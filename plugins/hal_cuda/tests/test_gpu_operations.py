"""Every entry of the primitives, the norms, linear and attention, at sizes that fill a GPU."""

import numpy as np
import pytest

import hal_core as hal
from hal_core.contract import reference

pytestmark = pytest.mark.gpu


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def whole(*shape, dtype, low=-3, high=4):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def check(gpu, expected, operation, *args, **options):
    """Try each of this plugin's entries, and return their names."""
    args = [gpu.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
    names = [c.name for c in hal.plan(operation, *args, **options).candidates]
    names = [name for name in names if name.startswith("cuda:") and "+" not in name]
    assert names
    for name in names:
        with hal.options(entry=name):
            result = operation(*args, **options).numpy()
        if result.dtype.kind in "iub":
            assert np.array_equal(result, expected), name
        else:
            error = reference.relative_error(result, expected)
            assert error <= reference.TOLERANCE[result.dtype.name], name
    return {name.removeprefix("cuda:") for name in names}


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8"])
def test_a_map_takes_any_length_alignment_and_stride_with_one_kernel(gpu, dtype, monkeypatch):
    from hal_cuda import compiler

    a, b = whole(1_000_003, dtype=dtype), whole(1_000_004, dtype=dtype)[1:]
    x, y = gpu.tensor(a), gpu.tensor(b)
    check(gpu, a - b, hal.subtract, x, y)
    monkeypatch.delattr(compiler, "compile_cached")
    for part in (slice(7), slice(4096), slice(1, 70001), slice(None, None, -3)):
        check(gpu, a[part] - b[part], hal.subtract, x[part], y[part])


@pytest.mark.parametrize("dtype", ["float16", hal.bfloat16])
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "sigmoid"])
def test_activations_of_every_half_precision_number_are_within_one_step(gpu, dtype, activation):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    result = hal.activate(gpu.tensor(x), activation).numpy().astype(float)
    with np.errstate(invalid="ignore"):
        expected = reference.activate(x, activation)
    step, least = (2**-10, 2**-24) if dtype == "float16" else (2**-7, 1e-24)
    np.testing.assert_allclose(result, expected, rtol=step, atol=least)


SHAPES = [
    ((3_000_001,), 0),
    ((5, 300_008), 1),
    ((30_011, 96), 1),
    ((30_011, 3), 1),
    ((700, 1001), 1),
    ((30_011, 264), 0),
    ((100_003, 3), 0),
    ((3, 100_003), 0),
    ((7, 301, 5, 24), 1),
    ((37, 197, 768), 1),
    ((3, 49, 2048), 1),
]


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int64"])
@pytest.mark.parametrize("name", ["sum", "max", "argmin", "cumulative_sum"])
def test_reductions_and_scans_are_right_however_the_threads_share_them(gpu, name, dtype):
    seen = set()
    for shape, axis in SHAPES:
        x = whole(*shape, dtype=dtype, low=-99, high=100)
        x = x / np.array(16, dtype) if "float" in dtype else x
        exact = x.astype(float if "float" in dtype else int)
        expected = getattr(np, name.replace("ulative_", ""))(exact, axis=axis)
        seen |= check(gpu, expected, getattr(hal, name), x, axis=axis)
    assert len(seen) == 2


def test_the_first_nan_wins_across_blocks(gpu):
    x = normal(2, 900_001)
    x[0, [400_003, 400_004, 800_000]], x[1] = np.nan, -np.inf
    for data, axis in ((x, 1), (x.T.copy(), 0)):
        check(gpu, np.array([400_003, 0]), hal.argmax, data, axis=axis)
        check(gpu, np.array([np.nan, -np.inf]), hal.max, data, axis=axis)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int16", "int32"])
def test_repeated_indices_all_count(gpu, dtype):
    x, updates = whole(11, 40, dtype=dtype), whole(500, 40, dtype=dtype)
    indices = whole(500, 40, dtype="int64", low=-11, high=11)
    check(gpu, x[indices[:, 0]], hal.take, x, indices[:, 0].copy(), axis=0)
    for reduce, function in {"add": np.add, "max": np.maximum, "min": np.minimum}.items():
        expected = x.copy()
        function.at(expected, (indices, np.arange(40)), updates)
        assert len(check(gpu, expected, hal.scatter, x, indices, updates, reduce=reduce)) == 2


def need_room_for(length):
    from cupy.cuda import Device

    if length > 4096 and int(Device().compute_capability) < 90:
        pytest.skip("needs clusters of blocks to hold such a row")


def standardised(x, axis, centred=True):
    x = x.astype(float)
    x = x - x.mean(axis, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("length", [3, 96, 770, 4096, 12_288, 40_000])
def test_norms_of_short_and_long_rows(gpu, length, dtype):
    need_room_for(length)
    x = normal(37, length, dtype=dtype) + 3
    w, b = normal(length, dtype=dtype), normal(length, dtype=dtype, seed=1)
    check(gpu, standardised(x, 1) * w + b, hal.layer_norm, x, w, b)
    check(gpu, standardised(x, 1, False) * w, hal.rms_norm, x, w, eps=1e-5)


@pytest.mark.parametrize("shape", [(3, 40, 64, 64), (2, 64, 7, 9), (5, 12, 1, 1)], ids=str)
def test_group_norm_in_both_layouts(gpu, shape):
    need_room_for(np.prod(shape[1:]) // 4)
    x, w, b = normal(*shape, dtype="float16"), normal(shape[1]), normal(shape[1], seed=1)
    expected = standardised(x.reshape(shape[0], 4, -1), 2).reshape(shape)
    expected = expected * w[:, None, None] + b[:, None, None]
    check(gpu, expected, hal.group_norm, x, 4, w, b)
    last, expected = np.moveaxis(x, 1, -1).copy(), np.moveaxis(expected, 1, -1)
    check(gpu, expected, hal.group_norm, last, 4, w, b, layout="channels_last")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
def test_linear_keeps_nan_through_every_epilogue(gpu, activation, dtype):
    x, w = normal(197, 256, dtype=dtype), normal(384, 256, dtype=dtype) / 16
    x[5, 7] = np.nan
    b, wider = normal(384, dtype=dtype), gpu.tensor(normal(197, 400, dtype=dtype))
    for bias, residual in ((b, None), (None, wider[:, :384]), (b, wider[:, 8:392])):
        total = x.astype(float) @ w.astype(float).T + (0 if bias is None else bias)
        expected = reference.activate(
            total + (0 if residual is None else residual.numpy()), activation
        )
        names = check(
            gpu, expected, hal.linear, x, w, bias, residual=residual, activation=activation
        )
        is_fused = activation is None or (activation, dtype) == ("gelu_tanh", "float16")
        assert ("cublaslt_0" in names) == is_fused


def test_a_large_instance_norm_with_channels_last_is_not_read_channel_by_channel(gpu):
    host = normal(2, 64, 64, 128, dtype="float16")
    x, wide = gpu.tensor(host), host.astype(float)
    assert hal.plan(hal.group_norm, x, 128, layout="channels_last").entry != "cuda:norm"
    expected = (wide - wide.mean((1, 2), keepdims=True)) / wide.std((1, 2), keepdims=True)
    result = hal.group_norm(x, 128, layout="channels_last").numpy()
    assert reference.relative_error(result, expected) <= reference.TOLERANCE["float16"]


def attended(q, k, v, allowed=True, added=0):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(float) @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + added
    weights = np.exp(scores - scores.max(3, keepdims=True)) * allowed
    return weights @ v / np.maximum(weights.sum(3, keepdims=True), 1e-300)


@pytest.mark.parametrize("dtype", ["float16", hal.bfloat16, "float32"])
@pytest.mark.parametrize(
    ("depth", "width"), [(64, 64), (128, 128), (40, 24), (192, 136), (256, 256), (36, 26)]
)
def test_attention_over_several_tiles(gpu, depth, width, dtype):
    for length, keys, causal in (
        (197, 197, False),
        (300, 300, True),
        (1, 333, False),
        (70, 333, "bottom_right"),
        (333, 70, "bottom_right"),
    ):
        q = gpu.tensor(normal(2, length, 4, depth, dtype=dtype)).transpose(0, 2, 1, 3)
        k, v = (
            normal(2, 2, keys, depth, dtype=dtype),
            normal(2, 2, keys, width, dtype=dtype, seed=1),
        )
        allowed = np.tri(length, keys, keys - length if causal else keys)
        check(gpu, attended(q.numpy(), k, v, allowed), hal.attention, q, k, v, causal=causal)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_attention_with_masks_that_hide_whole_rows(gpu, dtype):
    q, k, v = (normal(2, 3, 150, 64, dtype=dtype, seed=seed) for seed in range(3))
    allowed = normal(2, 1, 150, 150) > 0
    allowed[:, :, 7], allowed[:, :, 140, :128] = False, False
    check(gpu, attended(q, k, v, allowed), hal.attention, q, k, v, allowed)
    one, shared = q[:, :, :1].copy(), (k[:, :1].copy(), v[:, :1].copy())
    for hiding in (allowed[:, :, :1].copy(), normal(2, 3, 1, 150) > 0):
        check(gpu, attended(one, *shared, hiding), hal.attention, one, *shared, hiding)
    added = normal(2, 1, 1, 150, dtype="float32" if dtype == "float16" else dtype)
    added[0, ..., :70] = added[1] = np.finfo(added.dtype).min
    check(gpu, attended(q, k, v, added=added), hal.attention, q, k, v, added)


@pytest.mark.parametrize("depth", [64, 60, 128, 256])
def test_blocks_that_share_the_keys_agree_on_what_is_hidden(gpu, depth):
    q = normal(1, 2, 150, depth, dtype="float16") * 3
    k, v = (normal(1, 2, 1700, depth, dtype="float16", seed=seed) for seed in (1, 2))
    allowed = normal(1, 1, 150, 1700) > 0
    allowed[:, :, 7], allowed[:, :, 8, 64:], allowed[:, :, 9, :1690] = False, False, False
    names = check(gpu, attended(q, k, v, allowed), hal.attention, q, k, v, allowed)
    assert ("attention_tiled_64" in names) == (gpu.info.capability >= (8, 0))
    check(gpu, attended(q, k, v, np.tri(150, 1700)), hal.attention, q, k, v, causal=True)
    one = q[:, :, :1].copy()
    check(gpu, attended(one, k, v), hal.attention, one, k, v)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attention_at_ten_times_the_length_takes_ten_times_the_memory(python, dtype):
    result = python(
        f"""
        import hal_core as hal
        gpu = hal.device("cuda")
        for length in (2048, 20480):
            q, k, v = (gpu.ones((1, 8, length, 64), "{dtype}") for _ in range(3))
            assert hal.attention(q, k, v, causal=True)[0, -1, -1, -1].item() == 1
            print(gpu.memory_stats().peak_in_use)
            del q, k, v
        """
    )
    assert result.returncode == 0, result.stderr
    short, long = map(int, result.stdout.split())
    assert 9 <= long / short <= 11


def test_attention_takes_slices_of_one_buffer_and_writes_heads_side_by_side(gpu):
    host = normal(2, 197, 3, 4, 64, dtype="float16")
    q, k, v = gpu.tensor(host).transpose(2, 0, 3, 1, 4)
    out = gpu.empty((2, 197, 4, 64), "float16").transpose(0, 2, 1, 3)
    plan = hal.plan(hal.attention, q, k, v, out=out)
    assert plan.entry.startswith("cuda:attention_tiled") and plan.workspace_bytes == 0
    check(gpu, attended(*host.transpose(2, 0, 3, 1, 4)), hal.attention, q, k, v, out=out)


@pytest.mark.parametrize(
    ("channels", "taps", "groups", "kernel"),
    [(48, 3, 1, "tiled"), (48, 1, 1, "tiled"), (3, 3, 1, "few"), (40, 3, 40, "depthwise")],
)
@pytest.mark.parametrize("bias_type", ["float16", "float32"])
def test_convolutions_read_and_write_ranges_of_channels_in_place(
    gpu, channels, taps, groups, kernel, bias_type
):
    x, addend = (normal(3, 29, 31, width, dtype="float16") for width in (72, 64))
    w, bias = (
        normal(40, taps, taps, channels // groups, dtype="float16"),
        normal(40, dtype=bias_type),
    )
    geometry = {"stride": (1, 1), "padding": ((taps // 2,) * 2,) * 2, "dilation": (1, 1)}
    geometry |= {"groups": groups, "activation": "relu"}
    given = x[..., 8 : 8 + channels], w, addend[..., 16:56]
    xs, ws, addends = (np.moveaxis(each, -1, 1) for each in given)
    expected = np.moveaxis(reference.conv(xs, ws, bias, residual=addends, **geometry), 1, -1)
    whole = gpu.zeros((3, 29, 31, 96), "float16")
    args = gpu.tensor(x)[..., 8 : 8 + channels], gpu.tensor(w), gpu.tensor(bias)
    options = {"residual": gpu.tensor(addend)[..., 16:56], "out": whole[..., 32:72], **geometry}
    entry = hal.plan(hal.conv, *args, layout="channels_last", **options).entry
    assert kernel in entry and "+" not in entry
    check(gpu, expected, hal.conv, *args, layout="channels_last", **options)
    assert not np.delete(whole.numpy(), np.s_[32:72], -1).any()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
@pytest.mark.parametrize(
    ("multiplier", "taps", "dtype"),
    [(2, 7, "float16"), (3, 3, "float32"), (8, 3, "float16"), (1, 9, "float16"), (2, 3, "int8")],
)
def test_depthwise_takes_multipliers_and_wide_windows(gpu, multiplier, taps, dtype, order):
    x = whole(2, 12, 15, 17, dtype=dtype).transpose(order).copy().transpose(np.argsort(order))
    w = whole(12 * multiplier, 1, taps, taps, dtype=dtype)
    geometry = {"stride": (2, 1), "padding": ((2, 3), (4, 0)), "dilation": (1, 1), "groups": 12}
    expected = reference.conv(x.astype(float), w.astype(float), **geometry)
    x, w = gpu.tensor(x), gpu.tensor(w)
    entry = hal.plan(hal.conv, x, w, **geometry).entry
    assert entry.startswith("cuda:depthwise")
    with hal.options(entry=entry):
        np.testing.assert_array_equal(hal.conv(x, w, **geometry).numpy(), expected)


@pytest.mark.parametrize("dtype", ["float16", hal.bfloat16])
def test_products_that_overlap_keep_their_buffers(gpu, dtype):
    if gpu.info.capability != (9, 0):
        pytest.skip("needs products by groups of warps")
    x, w = whole(1500, 1000, dtype=dtype), whole(1016, 1000, dtype=dtype)
    seen = check(gpu, x.astype(float) @ w.astype(float).T, hal.linear, x, w)
    seen |= check(gpu, x[:800].astype(float) @ w.astype(float).T, hal.linear, x[:800], w)
    assert seen >= {"tiled_64x64x6", "tiled_128x128x5", "tiled_128x256x4"}


@pytest.mark.parametrize("dtype", ["float16", hal.bfloat16])
@pytest.mark.parametrize(
    ("rows", "depth", "filters"), [(5003, 1000, 1056), (70_001, 40, 160), (130, 520, 12_320)]
)
def test_streamed_products_take_ragged_sizes_and_ranges_of_columns(
    gpu, dtype, rows, depth, filters
):
    if gpu.info.capability != (9, 0):
        pytest.skip("needs the copy engine")
    x, addend = (whole(rows, width + 16, dtype=dtype) for width in (depth, filters))
    x[:, depth + 8 :] = np.nan  # The last slice of the depth must not take these.
    w, bias = whole(filters, depth, dtype=dtype), whole(filters, dtype="float32")
    expected = x[:, 8:-8].astype("f4") @ w.astype("f4").T + bias + addend[:, 8:-8].astype("f4")
    args, room = (gpu.tensor(x)[:, 8:-8], gpu.tensor(w), gpu.tensor(bias)), gpu.tensor(addend)
    options = {"residual": gpu.tensor(addend)[:, 8:-8], "activation": "relu", "out": room[:, 8:-8]}
    names = [each.name for each in hal.plan(hal.linear, *args, **options).candidates]
    names = [name for name in names if name.startswith("cuda:streamed") and "+" not in name]
    assert names
    addend[:, 8:-8] = expected.clip(0).astype(dtype)  # Sums of whole numbers are exact.
    for name in names:
        options["out"].copy_from(np.full(expected.shape, np.nan, dtype))
        with hal.options(entry=name):
            hal.linear(*args, **options)
        assert np.array_equal(room.numpy(), addend), name


@pytest.mark.parametrize(("taps", "stride", "width"), [(7, 1, 27), (5, 2, 16), (3, 2, 27)])
def test_depthwise_windows_of_each_size(gpu, taps, stride, width):
    x, w = normal(3, 27, width, 24, dtype="float16"), normal(24, taps, taps, 1, dtype="float16")
    options = {"stride": (stride,) * 2, "padding": ((taps // 2,) * 2,) * 2, "dilation": (1, 1)}
    options |= {"groups": 24, "activation": "silu"}
    expected = reference.conv(np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1), **options)
    check(gpu, np.moveaxis(expected, 1, -1), hal.conv, x, w, layout="channels_last", **options)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_small_products_of_any_size_need_no_library(gpu, dtype):
    for rows, inputs, outputs in ((1, 2048, 1000), (5, 6, 144), (64, 1152, 10), (3, 1, 1)):
        x, w = normal(rows, inputs, dtype=dtype), normal(outputs, inputs, dtype=dtype) / 8
        bias = normal(outputs, dtype=dtype)
        expected = reference.activate(x.astype(float) @ w.astype(float).T + bias, "silu")
        assert "dots" in check(gpu, expected, hal.linear, x, w, bias, activation="silu")


def test_linear_and_attention_are_right_without_nvidias_libraries(python):
    result = python(
        """
        import numpy as np, hal_core as hal
        from cuda import pathfinder

        def load(name, load=pathfinder.load_nvidia_dynamic_lib):
            if name in ("cudnn", "cublasLt"):
                raise pathfinder.DynamicLibNotFoundError(name)
            return load(name)

        pathfinder.load_nvidia_dynamic_lib = load
        gpu, random = hal.device("cuda"), np.random.default_rng(0)
        for tune in (False, True):
            for dtype, size in (("float16", 512), ("float32", 515)):
                x = random.integers(-1, 2, (1200, size)).astype(dtype)
                q, v = np.zeros((1, 2, 128, 64), dtype), x[:256, :64].reshape(1, 2, 128, 64)
                with hal.options(tune=tune):
                    y = hal.linear(gpu.tensor(x), gpu.tensor(x), activation="relu").numpy()
                    means = hal.attention(*map(gpu.tensor, (q, q, v))).numpy()
                assert (y == np.maximum(x.astype(float) @ x.astype(float).T, 0)).all()
                assert np.allclose(means, v.mean(2, keepdims=True), atol=1e-3)
        """
    )
    assert result.returncode == 0, result.stderr
    assert "cublasLt was not found" in result.stderr


def test_no_library_is_loaded_where_our_kernels_come_first(python, tmp_path):
    result = python(
        """
        import hal_core as hal
        from hal_cuda import libraries

        asked, load = set(), libraries.load
        libraries.load = lambda name: asked.add(name) or load(name)
        gpu = hal.device("cuda")
        x, w = gpu.ones((1, 1, 1, 96), "float16"), gpu.ones((4, 1, 1, 96), "float16")
        print(hal.conv(x, w, layout="channels_last").numpy().max(), asked - {"nvrtc"})
        plan = hal.plan(hal.conv, x, w, layout="channels_last")
        print(any("cudnn" in candidate.name for candidate in plan.candidates))
        """,
        HAL_CACHE_DIR=str(tmp_path),
    )
    assert result.stdout == "96.0 set()\nTrue\n", result.stderr


def test_tuning_may_choose_cudnn_for_attention_but_the_default_is_ours(gpu):
    q, k, v = (normal(2, 4, 320, 64, dtype="float16", seed=seed) for seed in range(3))
    tensors = [gpu.tensor(x) for x in (q, k, v)]
    assert hal.plan(hal.attention, *tensors).entry.startswith("cuda:attention_tiled")
    assert "cudnn" in check(gpu, attended(q, k, v), hal.attention, *tensors)
    with hal.options(tune=True):
        result = hal.attention(*tensors).numpy()
    assert reference.relative_error(result, attended(q, k, v)) <= reference.TOLERANCE["float16"]
