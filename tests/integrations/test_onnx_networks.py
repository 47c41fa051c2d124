"""Whole graphs, against ONNX Runtime."""

import concurrent.futures
from collections import Counter

import numpy as np
import onnx
import pytest

import hal_core as hal
from hal_core.integrations import onnx as backend


def assert_close(outputs, expected, tolerance=1e-4):
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.shape == wanted.shape
        assert got.flags.c_contiguous
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def steps(prepared, x):
    """Count the steps by the operation that each is built around."""
    kinds = ["conv", "matmul", "max_pool", "avg_pool"]
    return Counter(
        next((kind for kind in kinds if kind in step.operations), step.operations[0])
        for step in prepared.explain(x)
    )


def classifier(g, features, channels):
    pooled = g.Flatten(g.GlobalAveragePool(features))
    logits = g.Gemm(pooled, g.normal(1000, channels, scale=0.03), g.normal(1000), transB=1)
    return g.model({"x": ["batch", 3, 224, 224]}, logits)


def resnet50(g):
    def unit(x, channels, filters, size, stride=1, gain=1.0):
        return g.norm(g.conv(x, channels, filters, size, stride), filters, gain)

    x, channels = g.Relu(unit("x", 3, 64, 7, 2)), 64
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = g.Relu(unit(g.Relu(unit(x, channels, width, 1)), width, width, 3, stride))
            y = unit(y, width, 4 * width, 1, gain=0.3)
            x = g.Relu(g.Add(y, x if block else unit(x, channels, 4 * width, 1, stride)))
            channels = 4 * width
    return classifier(g, x, channels)


def mobilenet_v2(g):
    def unit(x, channels, filters, size, stride=1, groups=1):
        y = g.norm(g.conv(x, channels, filters, size, stride, groups), filters)
        return g.Clip(y, g.Constant(value_float=0.0), g.Constant(value_float=6.0))

    x, channels = unit("x", 3, 32, 3, 2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for filters, blocks, first_stride in stages:
        for block in range(blocks):
            wide = channels if filters == 16 else 6 * channels
            y = x if wide == channels else unit(x, channels, wide, 1)
            y = unit(y, wide, wide, 3, 1 if block else first_stride, groups=wide)
            y = g.norm(g.conv(y, wide, filters, 1), filters, gain=0.6)
            x, channels = g.Add(x, y) if block else y, filters
    return classifier(g, unit(x, channels, 1280, 1), 1280)


@pytest.mark.parametrize(
    ("build", "fused"),
    [
        (resnet50, {"copy": 1, "conv": 53, "max_pool": 1, "avg_pool": 1, "matmul": 1}),
        (mobilenet_v2, {"copy": 1, "conv": 52, "avg_pool": 1, "matmul": 1}),
    ],
    ids=["resnet50", "mobilenet_v2"],
)
def test_a_network_is_fused_and_right_at_each_batch_size(builder, peer, device, build, fused):
    g = builder()
    model = build(g)
    prepared, reference = backend.prepare(model, device), peer(model)
    for batch in (1, 2, 1):
        x = g.normal(batch, 3, 224, 224)
        assert_close(prepared.run(x), reference(x))
        assert steps(prepared, x) == fused


def broadcast_residuals(g):
    y = g.conv("x", 4, 4, 3)
    small = g.conv(g.GlobalAveragePool(y), 4, 4, 1)
    return g.Relu(g.Add(small, y)), g.Tanh(g.Add(g.conv("x", 4, 4, 1), g.normal(6)))


def shared_results(g):
    y = g.conv("x", 4, 4, 3)
    return y, g.Add(g.Relu(y), g.norm(y, 4)), g.Identity("x")


def steps_after_the_epilogue(g):
    y = g.norm(g.Relu(g.conv("x", 4, 4, 3)), 4)
    y = g.norm(g.Add(g.conv(y, 4, 4, 1), "x"), 4)
    return (g.Add(g.Sigmoid(g.Relu(g.conv(y, 4, 4, 1))), "x"),)


def squeeze_and_excite(g):
    y = g.HardSwish(g.conv("x", 4, 8, 3))
    gate = g.conv(g.ReduceMean(y, [2, 3]), 8, 8, 1)
    return (g.Mul(y, g.HardSigmoid(gate, alpha=1 / 6)),)


def computed_shape(g):
    y = g.Concat(g.conv("x", 4, 4, 3), g.LeakyRelu("x"), axis=1)
    batch = g.Unsqueeze(g.Gather(g.Shape(y), 0), [0])
    rows = g.Dropout(g.Reshape(y, g.Concat(batch, [-1], axis=0)))
    return (g.Softmax(g.Add(g.MatMul(rows, g.normal(240, 7, scale=0.1)), g.normal(7))),)


def shuffled_channels(g):
    y = g.Reshape(g.conv("x", 4, 8, 1), [0, 2, 4, 5, 6])
    y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3, 4]), [0, -1, 5, 6])
    return (g.conv(g.Slice(y, [7, 1], [-99, 9], [1, 3], [-2, 1]), 4, 4, 3),)


def upsampling(g):
    w, bias = g.normal(4, 3, 3, 2), g.normal(6)
    return (
        g.ConvTranspose("x", w, bias, group=2, strides=[2, 3], pads=[1, 0, 2, 1]),
        g.ConvTranspose("x", w, strides=[2, 2], auto_pad="SAME_LOWER"),
        g.ConvTranspose("x", w, strides=[2, 2], output_padding=[1, 1], dilations=[2, 1]),
    )


def wide_bounds(g):
    return g.Clip("x", -3e38, 0.5), g.Clip("x", 1e-9), g.Clip("x", "", 6.0)


@pytest.mark.parametrize(
    "build",
    [
        broadcast_residuals,
        shared_results,
        steps_after_the_epilogue,
        squeeze_and_excite,
        computed_shape,
        shuffled_channels,
        upsampling,
        wide_bounds,
    ],
)
def test_graphs_that_could_mislead_the_fuser_are_right(builder, peer, device, build):
    g = builder()
    model = g.model({"x": ["batch", 4, 5, 6]}, *build(g))
    prepared, reference = backend.prepare(model, device), peer(model)
    for batch in (2, 2, 2, 3):
        x = g.normal(batch, 4, 5, 6)
        assert_close(prepared.run([x]), reference(x))


def test_scales_shifts_and_silu_join_the_convolution(builder, peer):
    g = builder()
    y = g.Add(g.normal(4, 1, 1), g.Mul(g.conv("x", 4, 4, 3), g.normal(1, 4, 1, 1)))
    y = g.Sum(y, "x")
    model, x = g.model({"x": [2, 4, 5, 6]}, g.Mul(g.Sigmoid(y), y)), g.normal(2, 4, 5, 6)
    prepared = backend.prepare(model, "cpu")
    assert_close(prepared.run(x), peer(model)(x))
    assert steps(prepared, x) == {"conv": 1, "copy": 2}


def test_an_old_opset_keeps_its_meanings(builder, peer):
    g = builder(opset=9)
    y = g.Squeeze(g.Unsqueeze(g.Clip("x", min=-0.5), axes=[1]), axes=[1])
    y = g.Softmax(g.Slice(y, starts=[1], ends=[3], axes=[1]))
    model, x = g.model({"x": [2, 4, 5]}, y, g.ReduceMean("x", axes=[0, 2])), g.normal(2, 4, 5)
    assert_close(backend.run_model(model, [x], "CPU"), peer(model)(x))


def test_a_half_precision_model_stays_half_precision(builder, peer, device):
    def build(g):
        y = g.Relu(g.norm(g.conv("x", 8, 8, 3), 8))
        return g.model({"x": [2, 8, 5, 6]}, g.norm(y, 8))

    x = builder("float16").normal(2, 8, 5, 6)
    outputs = backend.prepare(build(builder("float16")), device).run([x])
    assert outputs[0].dtype == np.float16
    assert_close(outputs, peer(build(builder()))(x.astype(np.float32)), 5e-3)


@pytest.fixture
def doubler(builder):
    g = builder()
    return g.model({"x": [1, 3]}, g.Mul("x", 2.0))


def test_inputs_and_outputs_go_by_place_or_by_name(doubler, device, tmp_path):
    onnx.save(doubler, tmp_path / "model.onnx")
    prepared = backend.prepare(tmp_path / "model.onnx", device.upper())
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    given = [x, [x], {"x": x}, [prepared.device.tensor(x)], [np.asfortranarray(x)]]
    assert [prepared.run(inputs)["mul0"].tolist() for inputs in given] == [(2 * x).tolist()] * 5


def test_threads_share_a_model_and_keep_their_own_results(doubler, device):
    prepared = backend.prepare(doubler, device)
    inputs = [np.full((1 + number % 12 // 2 * 2, 3), number, np.float32) for number in range(60)]
    inputs += [np.ones((batch, 3), np.float32) for batch in range(20)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(prepared.run, inputs))
    assert [y.tolist() for (y,) in results] == [(2 * x).tolist() for x in inputs]


def test_a_simulated_accelerator_is_the_automatic_choice(hal_sim, doubler):
    prepared = backend.prepare(doubler)
    assert str(prepared.device) == "sim:0"
    for value in range(3):
        assert prepared.run(np.full((1, 3), value, np.float32))[0].tolist() == [[2 * value] * 3]


def test_a_single_node_runs():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [np.float32([-1, 3]), np.float32(2)], "cpu").y.tolist() == [-1, 2]


def test_only_present_devices_are_supported():
    assert [backend.supports_device(name) for name in ("CPU", "CUDA:99", "?")] == [1, 0, 0]


def test_other_operators_are_refused_by_name(builder):
    g = builder()
    model = g.model({"x": [2]}, g.Relu(g.SequenceLength(g.Relu("x", domain="com.example"))))
    assert not backend.is_compatible(model)
    with pytest.raises(
        hal.UnsupportedError, match=r"supported: SequenceLength, com\.example\.Relu\."
    ):
        backend.prepare(model)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], r"0 inputs were given for \['x'\]"),
        ({"y": 1}, r"the inputs are \['y'\], but must be \['x'\]"),
        (np.ma.masked_less(np.float32([[1, 2, 3]]), 2), "'x' is or holds a masked array"),
        (np.ones((1, 3)), "'x' is float64, but the model takes float32"),
        (np.ones((1, 4), np.float32), r"has shape \(1, 4\), but the model takes \(1, 3\)"),
    ],
)
def test_wrong_inputs_are_named(doubler, inputs, message):
    with pytest.raises(hal.ArgumentError, match=message):
        backend.prepare(doubler, "cpu").run(inputs)


def test_a_node_that_cannot_take_its_input_is_named(builder):
    g = builder()
    prepared = backend.prepare(g.model({"x": [1, 3]}, g.Reshape("x", [3])), "cpu")
    with pytest.raises(hal.ArgumentError, match="Reshape node 'reshape0'"):
        prepared.run(np.ones((2, 3), np.float32))


def test_what_is_no_model_is_refused(builder, tmp_path):
    g = builder()
    (tmp_path / "text.onnx").write_text("not a model")
    broken = g.model({"x": [1]}, g.Relu("nowhere"))
    for model in (broken, tmp_path / "text.onnx", tmp_path / "absent.onnx", 7):
        with pytest.raises(hal.ArgumentError):
            backend.prepare(model, "cpu")


def test_results_may_stay_on_the_device_and_are_the_callers_own(parse, device):
    model = parse("(float[N, 2] x) => (x, float[N, 2] y, s) { y = Neg(x)  s = Shape(x) }")
    prepared = backend.prepare(model, device)
    assert prepared.inputs == (backend.ValueInfo("x", ("N", 2), np.dtype("float32")),)
    assert prepared.outputs[2] == backend.ValueInfo("s", None, np.dtype("int64"))
    x = prepared.device.ones((1, 2))
    first = prepared.run(x, numpy=False)
    x += 1
    prepared.run(x).s[0] = 7
    assert {y.device for y in first} == {prepared.device}
    assert [y.numpy().tolist() for y in first] == [[[1, 1]], [[-1, -1]], [1, 2]]
    assert prepared.run(x).s.tolist() == [1, 2]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_a_float32_model_runs_in_half_precision(parse, peer, device, dtype, tolerance):
    """Half precision holds neither the mask's number, nor the epsilon, nor the positions."""
    model = parse(
        """(int64[B, L] ids, int64[B, L] mask) => (y) {
            words = Gather(table, ids)
            size = Shape<start=1>(ids)
            length = Squeeze(size)
            end = Add(length, first)
            places = Range(first, end, one)
            angles = Cast<to=1>(places)
            waves = Sin(angles)
            scores = MatMul(words, w)
            placed = Add(scores, waves)
            kept = Cast<to=1>(mask)
            dropped = Sub(unit, kept)
            bias = Mul(dropped, lowest)
            masked = Add(placed, bias)
            weights = Softmax(masked)
            nothing = Sub(weights, weights)
            floor = Add(nothing, epsilon)
            zero = Div(nothing, floor)
            y = Add(weights, zero)
        }""",
        table=np.random.default_rng(0).standard_normal((9, 16), "float32"),
        w=np.random.default_rng(1).standard_normal((16, 4), "float32") / 4,
        first=5001,
        one=1,
        unit=np.float32(1),
        lowest=np.finfo("float32").min,
        epsilon=np.float32(1e-12),
    )
    feeds = {"ids": np.int64([[3, 1, 8, 0]]), "mask": np.int64([[1, 1, 1, 0]])}
    half, full = (backend.prepare(model, device, dtype=t) for t in (dtype, None))
    assert half.run(feeds).y.dtype == np.float32
    assert_close(half.run(feeds), peer(model)(feeds), tolerance)
    assert 2 * half.explain(feeds)[0].nbytes < 1.2 * full.explain(feeds)[0].nbytes
    with pytest.raises(hal.ArgumentError, match="dtype is int8, but must be float16"):
        backend.prepare(model, device, dtype="int8")
