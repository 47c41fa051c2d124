"""Ways in which ONNX runtimes have failed their users."""

import gc
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

import hal_core as hal
from hal_core.integrations import onnx as backend

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def one_sample(parse, batch, ending):
    text = f"(float[{batch}, 1, 1] x) => (y) {{ c = Conv(x, w)  {ending}  y = Softmax(r) }}"
    return parse(text, w=np.float32([[[1]], [[-1]]]), shape=[batch, -1])


WHOLE = "r = Reshape(c, shape)"
TURNED = "t = Transpose<perm=[1, 0, 2]>(c)  r = Reshape(t, shape)"


@pytest.mark.parametrize(("declared", "ending"), [(1, WHOLE), (3, WHOLE), (1, TURNED)])
def test_each_sample_of_another_batch_gets_its_own_result(parse, device, declared, ending):
    prepared = backend.prepare(one_sample(parse, declared, ending), device)
    x = np.float32([[[0]], [[1]]])
    np.testing.assert_allclose(prepared.run(x).y, [[0.5, 0.5], [0.881, 0.119]], atol=1e-3)
    convolutions = sum("conv" in step.operations for step in prepared.explain(x))
    assert convolutions == (1 if ending == WHOLE else 2)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "y = ReduceSum(x, first)",
        "y = ReduceMax(x)",
        "y = CumSum(x, axis)",
        "y = Add(x, square)",
        "y = MatMul(x, x)",
        "y = Gemm<transA=1>(x, square)",
        "y = Concat<axis=-2>(x, x)",
        "y = Flatten<axis=0>(x)",
        "y = LayerNormalization<axis=0>(x, square)",
        "r = Reshape(x, flat)  y = Reshape(r, pairs)",
    ],
)
def test_another_batch_is_refused_where_samples_might_mix(parse, body):
    weights = {"first": [0], "axis": 0, "square": np.eye(2, dtype="float32")}
    model = parse(f"(float[2, 2] x) => (y) {{ {body} }}", **weights, flat=[-1], pairs=[2, -1])
    with pytest.raises(hal.ArgumentError, match="node 'y' might mix the samples"):
        backend.run_model(model, np.ones((4, 2), "float32"), "cpu")


def test_inputs_that_share_a_symbol_must_agree(parse):
    model = parse("(float[N] a, float[N] b) => (y) { y = Add(a, b) }")
    with pytest.raises(hal.ArgumentError, match="'N' is 1 in the input 'a', but 2 in 'b'"):
        backend.run_model(model, [np.float32([1]), np.float32([1, 2])], "cpu")


NORM = "y = BatchNormalization(c, one, zero, mean, variance)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Identity(x)  {NORM}", [-3.333, 0, 3.333]),
        (f"c = Conv(x, w)  {NORM}", [-3.333, 0, 3.333]),
        ("y = ReduceL2(x)", [1732]),
        ("y = ReduceLogSumExp(x)", [1001.4]),
        ("y = LpNormalization(x)", [0.5768, 0.5774, 0.5779]),
        ("s = ReduceSumSquare(x)  y = Sqrt(s)", [1732]),
        ("r = Flatten(x)  y = Gemm<transB=1, alpha=0.001>(r, r)", [3000]),
    ],
)
def test_half_precision_neither_rounds_nor_overflows_on_the_way(parse, device, body, expected):
    numbers = {"one": [1], "zero": [0], "mean": [1000], "variance": [0.09], "w": [[[1]]]}
    weights = {name: np.float16(values) for name, values in numbers.items()}
    model = parse(f"(float16[1, 1, 3] x) => (y) {{ {body} }}", **weights)
    y = backend.run_model(model, np.float16([[[999, 1000, 1001]]]), device).y
    np.testing.assert_allclose(y.ravel(), np.float16(expected), 1e-3, strict=True)


def test_shapes_and_the_graphs_name_may_be_missing(parse):
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    model.graph.name = ""
    prepared = backend.prepare(model, "cpu")
    assert prepared.inputs[0].shape is None
    assert [prepared.run(np.ones(s, "float32")).y.shape for s in [(), (2, 1)]] == [(), (2, 1)]


def save_with_external_table(parse, path, rows, location="table.bin", offset=0):
    model = parse("(int64[N] x) => (y) { y = Gather(table, x) }")
    table = model.graph.initializer.add(name="table", dims=[rows, 1024], data_type=1)
    table.data_location = table.EXTERNAL
    for key, value in {"location": location, "offset": offset}.items():
        table.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


@linux_only
def test_over_2_gb_of_external_weights_are_not_copied(parse, python, tmp_path):
    rows = 600_000
    with (tmp_path / "table.bin").open("wb") as file:  # Sparse, so it takes no room.
        file.seek((rows - 1) * 4096)
        file.write(np.full(1024, 7, "float32").tobytes())
    path = save_with_external_table(parse, tmp_path / "model.onnx", rows)
    python(f"""
        from hal_core.integrations import onnx as backend
        y = backend.prepare({str(path)!r}, "cpu").run(np.int64([0, -1])).y
        assert y.mean(1).tolist() == [0, 7]
        peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        assert int(peak.split()[1]) < 1 << 20, peak
    """)


def test_the_protobuf_is_not_kept(parse):
    model = parse("(float[2] x) => (y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    prepared = backend.prepare(model, "cpu")
    model.graph.initializer[0].raw_data = bytes(8)
    assert sys.getrefcount(model) == 2
    assert prepared.run(np.float32([1, 1])).y.tolist() == [2, 3]
    gc.disable()
    try:
        alive = weakref.ref(prepared)
        del prepared
        assert alive() is None
    finally:
        gc.enable()


def test_external_weights_may_be_links_but_not_absent_short_or_outside(parse, tmp_path):
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), folder.mkdir()
    (blobs / "b").write_bytes(b"?" + np.arange(2048, dtype="float32").tobytes())
    (folder / "model.onnx").symlink_to(save_with_external_table(parse, blobs / "a", 2, offset=1))
    with pytest.raises(hal.ArgumentError, match=r"'table'.*table\.bin', which is missing"):
        backend.prepare(folder / "model.onnx", "cpu")
    (folder / "table.bin").symlink_to(blobs / "b")
    assert backend.run_model(folder / "model.onnx", np.int64([1]), "cpu").y[0, 1] == 1025
    for rows, location, message in [
        (3, "table.bin", "needs 12288 bytes at 0 in .* cut short"),
        (2, "../blobs/b", "must be inside the model's folder"),
        (2, blobs / "b", "must be inside the model's folder"),
    ]:
        with pytest.raises(hal.ArgumentError, match=message):
            backend.prepare(
                save_with_external_table(parse, folder / "m.onnx", rows, location), "cpu"
            )


def test_a_weight_that_is_an_input_may_be_fed(parse):
    model = parse(
        "(float[2] x, float[2] k) => (y) { n = Abs(k)  y = Mul(x, n) }", k=np.float32([2, 2])
    )
    prepared, x = backend.prepare(model, "cpu"), np.float32([1, 3])
    assert [info.name for info in prepared.inputs] == ["x"]
    feeds = [{"x": x}, {"x": x, "k": np.float32([10, 10])}, [x]]
    assert [prepared.run(one).y.tolist() for one in feeds] == [[2, 6], [10, 30], [2, 6]]


def test_images_of_many_sizes_share_their_memory(parse):
    model = parse(
        """(float[N, 3, H, W] x) => (y) {
            a = Conv(x, w)  b = Softmax<axis=1>(a)  y = GlobalAveragePool(b)
        }""",
        w=np.ones((64, 3, 1, 1), "float32"),
    )
    prepared, held = backend.prepare(model, "cpu"), []
    gc.collect()
    before = prepared.device.memory_stats().in_use
    for height in range(100, 112):
        for _ in range(2):
            np.testing.assert_allclose(
                prepared.run(np.ones((1, 3, height, 64), "float32")).y, 1 / 64
            )
        held.append(prepared.device.memory_stats().in_use - before)
    assert max(held) <= 1.5 * held[0]


@linux_only
def test_a_child_forked_during_another_threads_run_can_run(parse, python, tmp_path):
    onnx.save(parse("(float[N] x) => (y) { y = Neg(x) }"), tmp_path / "model.onnx")
    python(f"""
        import os, signal, threading
        from hal_core.integrations import onnx as backend
        prepared = backend.prepare({str(tmp_path / "model.onnx")!r}, "cpu")
        inside, forked, label = threading.Event(), threading.Event(), hal.label
        hal.label = lambda name: (inside.set(), forked.wait(), label(name))[2]
        thread = threading.Thread(target=prepared.run, args=[np.float32([1])])
        thread.start()
        inside.wait()
        child = os.fork()
        forked.set()
        if not child:
            signal.alarm(100)
            os._exit(prepared.run(np.float32([2])).y.tolist() != [-2])
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_prepare_and_is_compatible_answer_for_the_device(parse, python, tmp_path):
    """The frozen plugin has softmax alone."""
    for kind, inputs in ("Softmax", "x"), ("ConvTranspose", "x, x"), ("Erf", "x"):
        model = parse(f"(float[1, 1, 2] x) => (y) {{ y = {kind}({inputs}) }}")
        onnx.save(model, tmp_path / f"{kind}.onnx")
        assert backend.is_compatible(model, "cpu")
        assert not backend.is_compatible(model, "cpu:99")
    frozen = Path(__file__).parents[1] / "conformance" / "frozen" / "hal_frozen"
    metadata = tmp_path / "hal_frozen-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: hal-frozen\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[hal_core]\nfrozen = hal_frozen.plugin\n")
    python(
        f"""
        import os, pytest
        from hal_core.integrations import onnx as backend
        os.chdir({str(tmp_path)!r})
        assert backend.is_compatible("Softmax.onnx", "frozen")
        for kind in "ConvTranspose", "Erf":
            assert not backend.is_compatible(kind + ".onnx", "frozen")
            with pytest.raises(hal.UnsupportedError, match=kind + " node 'y': .* on frozen:0"):
                backend.prepare(kind + ".onnx", "frozen")
            with hal.options(host_fallback=True):
                assert backend.is_compatible(kind + ".onnx", "frozen")
        """,
        PYTHONPATH=os.pathsep.join([str(tmp_path), str(frozen), *sys.path]),
    )


def test_a_backend_of_version_1_runs_a_convolutional_networks_operators(
    builder, peer, sim, monkeypatch
):
    monkeypatch.setattr(sim._plugin, "info", type(sim._plugin.info)(name="sim", contract_version=1))
    g = builder()
    y = g.PRelu(g.LeakyRelu(g.norm("x", 3)), g.normal(3, 1, 1))
    outputs = [g.HardSigmoid(y), g.Clip(y, -0.1, 0.2), g.Gelu(y, approximate="tanh")]
    outputs += [g.ReduceMean(y, [1, 3]), g.Gather(y, [[2, -3]], axis=1), g.Concat(y, y, axis=1)]
    model, x = g.model({"x": [2, 3, 4, 5]}, *outputs), g.normal(2, 3, 4, 5)
    for got, wanted in zip(backend.run_model(model, x, sim), peer(model)(x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


def test_an_unknown_option_warns_and_a_byte_swapped_input_is_converted(parse):
    with pytest.warns(hal.HalWarning, match="nonsense"):
        prepared = backend.prepare(parse("(float[2] x) => (y) { y = Neg(x) }"), "cpu", nonsense=1)
    swapped = np.array([1, 2], np.dtype("float32").newbyteorder())
    assert prepared.run(swapped).y.tolist() == [-1, -2]


def test_a_damaged_file_runs_or_raises_an_error_of_ours(parse, hal_sim, tmp_path):
    model = parse(
        """(float[N, 1, 4] x) => (float[N, 2] y) {
            c = Conv<pads=[1, 0], auto_pad="NOTSET">(x, w)
            shape = Constant<value=int64[2] {0, -1}>()
            r = Reshape(c, shape)
            k = own.F(shape)
            y = If(yes) <then_branch = a() => (p) { p = Gather<axis=1>(r, k) },
                         else_branch = b() => (q) { q = Cast<to=1>(r) }>
        }
        <domain: "own", opset_import: ["": 20]> F (a) => (b) { b = Abs(a) }""",
        w=np.ones((1, 1, 2), "float32"),
        yes=True,
    )
    whole, path, x = model.SerializeToString(), tmp_path / "model.onnx", np.ones((1, 1, 4), "f4")
    outcomes = set()
    for place, byte in enumerate(whole):
        for rest in b"", *(bytes([new]) + whole[place + 1 :] for new in (0, byte ^ 1, 127, 255)):
            path.write_bytes(whole[:place] + rest)
            try:
                backend.prepare(path, "sim").run(x)
                outcomes.add(None)
            except hal.HalError as error:
                outcomes.add(type(error))
    assert outcomes >= {None, hal.ArgumentError, hal.UnsupportedError}


def test_a_gather_is_one_step_that_replays_for_new_indices(parse, device, monkeypatch):
    table = np.arange(8000, dtype="float32").reshape(1000, 8)
    prepared = backend.prepare(parse("(int64[N] x) => (y) { y = Gather(t, x) }", t=table), device)
    assert len(prepared.explain(np.arange(512))) == 1
    monkeypatch.setattr(hal, "label", None)  # So a new trace would fail.
    assert (prepared.run(-np.arange(512)).y == table[-np.arange(512)]).all()
    with pytest.raises(hal.HalError, match="out of range"):
        prepared.run(np.arange(512) * 2)


def f32(*values):
    return np.float32(values)


GROUPS, LINE, RAMP = f32([[0], [2], [10], [14]]), f32([[0, 10, 20]]), f32([[0, 1, 2, 3]])
ZEROS, VALUES = np.zeros((1, 1, 2, 1), "float32"), f32([[[2], [6]]])
MASK = np.array([[True, True], [False, False]])
LOWEST = np.where(MASK, 0, np.finfo("float32").min)
CACHE = [None, ZEROS, f32([[[3], [6]]])]


@pytest.mark.parametrize(
    ("kind", "opset", "inputs", "attributes", "expected"),
    [
        (
            "GroupNormalization",
            21,
            [GROUPS, f32(1, 2, 3, 4), f32(0, 0, 0, 0)],
            {"num_groups": 2},
            [-1, 2, -3, 4],
        ),
        (
            "GroupNormalization",
            18,
            [GROUPS, f32(1, 3), f32(0, 0)],
            {"num_groups": 2},
            [-1, 1, -3, 3],
        ),
        (
            "LayerNormalization",
            17,
            [f32(0, 2, 4, 6) + 30000, f32(1)],
            {},
            [-1.34164, -0.44721, 0.44721, 1.34164],
        ),
        ("Attention", 23, [ZEROS, ZEROS, VALUES, MASK], {}, [4, 0]),
        ("Attention", 23, [ZEROS, ZEROS, VALUES, LOWEST], {}, [4, 4]),
        ("Attention", 23, [ZEROS, ZEROS, f32([[[9], [12]]]), *CACHE], {"is_causal": 1}, [6, 7.5]),
        ("ReduceMax", 13, [f32([], [])], {"axes": [1]}, [-np.inf, -np.inf]),
        ("ReduceMean", 13, [f32([], [])], {"axes": [1]}, [np.nan, np.nan]),
        (
            "Div",
            14,
            [np.int32([-9, 9, -9, -(2**31)]), np.int32([4, -4, -4, -1])],
            {},
            [-2, -2, 2, -(2**31)],
        ),
        (
            "ScatterElements",
            18,
            [f32(1, 1, 1), np.int64([2, 0, 2, 2]), f32(10, 20, 30, 40)],
            {"reduction": "add"},
            [21, 1, 81],
        ),
        ("Resize", 19, [LINE, None, f32(1, 1, 1.5)], {"mode": "linear"}, [0, 5, 11.6667, 18.3333]),
        (
            "Resize",
            19,
            [LINE, None, None, np.int64([1, 1, 4])],
            {"mode": "linear"},
            [0, 6.25, 13.75, 20],
        ),
        ("Resize", 19, [RAMP, None, None, np.int64([1, 1, 2])], {}, [0, 2]),
        ("Resize", 19, [RAMP, None, f32(1, 1, 0.5)], {"nearest_mode": "round_prefer_ceil"}, [1, 3]),
        ("Clip", 1, [f32(-1, 2)], {"min": 0.0}, [0, 2]),
        ("Concat", 1, [f32([1]), f32([2])], {}, [1, 2]),
        ("Gemm", 6, [f32([1, 2]), f32([3], [4]), f32(5)], {"broadcast": 1}, [16]),
    ],
)
def test_known_values(device, kind, opset, inputs, attributes, expected):
    names = [f"x{n}" * (x is not None) for n, x in enumerate(inputs)]
    node, given = (
        onnx.helper.make_node(kind, names, ["y"], **attributes),
        [x for x in inputs if x is not None],
    )
    y = backend.run_node(node, given, device, opset_version=opset).y
    np.testing.assert_allclose(y.ravel(), expected, rtol=0, atol=1e-4)
