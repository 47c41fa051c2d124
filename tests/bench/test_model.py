"""`hal bench MODEL.onnx`."""

import io
import json
import sys
import zipfile

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from hal_core.cli.benchmarking import model_run  # noqa: E402

ESCAPE = "\x1b[2J"
X, IDS = np.float32([[1, -2, 3], [-4, 5, 6]]), np.int64([[2, 0, 1], [1, 1, 0]])


def save(path, text, *names):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    onnx.save(model, path, format="protobuf")
    return path


@pytest.fixture
def model(tmp_path):
    text = """g (float[batch, n] x, int64[batch, n] ids) => (float[batch, n] y) {
        picked = GatherElements <axis = 1> (x, ids)
        y = Softmax(picked)
    }"""
    return save(tmp_path / "Model.ONNX", text, f"pick{ESCAPE}", "/head/Softmax")


@pytest.fixture
def fed(monkeypatch):
    """The feeds that the reference was given."""
    seen, reference = {}, model_run.reference_outputs

    def spy(file, feeds):
        seen.update(feeds)
        return reference(file, feeds)

    monkeypatch.setattr(model_run, "reference_outputs", spy)
    return seen


def packed(save=np.savez, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def test_the_table_and_the_trace_use_the_models_names_as_inert_text(bench, model, tmp_path):
    trace = tmp_path / "trace.json"
    done = bench(
        "--device=cpu", model, "--shape", "x=2x3", "--check", "--profile", "--trace", trace
    )
    assert (done.status, done.err) == (0, "")
    assert "It matches" in done.out
    assert "pick\\x1b[2J" in done.out and "/head/Softmax" in done.out and ESCAPE not in done.out
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if "dur" in event]
    assert {f"pick{ESCAPE}", "/head/Softmax"} <= {event["name"] for event in events}


@pytest.mark.parametrize("shape", ["x=2x3", "ids=2,3", "x=(2, 3)"])
def test_inputs_that_share_a_size_follow_the_given_shape(bench, model, shape):
    report = json.loads(bench(model, "--device=cpu", "--json", "--shape", shape).out)
    assert report["inputs"] == [
        {"name": "x", "shape": [2, 3], "dtype": "float32"},
        {"name": "ids", "shape": [2, 3], "dtype": "int64"},
    ]
    unchecked = {"error": None, "status": "unchecked"}
    assert report["outputs"] == [{"name": "y", "shape": [2, 3], "dtype": "float32", **unchecked}]
    assert report["seconds"] > 0 and report["steps"][-1]["device"] == report["device"] == "cpu:0"


@pytest.mark.parametrize(
    "content",
    [
        packed(ids=IDS, x=X),
        packed(np.savez_compressed, X, IDS),
        packed(x=np.asfortranarray(X, ">f8"), ids=IDS.astype("uint8")),
    ],
    ids=["named", "in order", "other types"],
)
def test_saved_inputs_reach_the_model(bench, model, write, fed, content):
    done = bench(model, "--device=cpu", "--check", "--inputs", write("inputs.npz", content))
    assert done.status == 0, done
    np.testing.assert_array_equal(fed["x"], X, strict=True)
    np.testing.assert_array_equal(fed["ids"], IDS, strict=True)


def test_without_onnx_runtime_the_check_is_against_onnxs_reference(
    bench, tmp_path, write, fed, monkeypatch
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    path = save(tmp_path / "one.onnx", "g (float[2, 3] x) => (float[2, 3] y) { y = Softmax(x) }")
    inputs = write("x.npy", packed(np.save, X))
    words = "--device=cpu", "--check", "--json", "--dt=f16", "--inputs", inputs
    report = json.loads(bench(path, *words).out)
    assert (report["reference"], report["status"]) == ("onnx's reference", "ok")
    assert 1e-6 < report["outputs"][0]["error"] < 2e-3
    np.testing.assert_array_equal(fed["x"], X)


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_output_gives_status_1(bench, model, monkeypatch, factor):
    expected = [np.full((2, 3), factor / 3, np.float32)]  # The ids are all 1, so the scores tie.
    monkeypatch.setattr(model_run, "reference_outputs", lambda *_: ("a peer", expected))
    words = model, "--device=cpu", "--shape=x=2x3", "--check"
    done = bench(*words)
    assert done.status == 1 and "WRONG" in done.out and "differs from a peer" in done.out
    assert json.loads(bench(*words, "--json").out, parse_constant=pytest.fail)["status"] == "wrong"


def archive_of_text():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x", "1, 2, 3")
    return file.getvalue()


BAD_INPUTS = {
    "empty": (b"", "is damaged, or is no .npz"),
    "text": (b"1,2,3\n4,5,6\n", "is damaged, or is no .npz"),
    "cut short": (packed(x=X, ids=IDS)[:-40], "is damaged"),
    "changed": (packed(x=X, ids=IDS).replace(X.tobytes(), bytes(24)), "is damaged"),
    "objects": (packed(x=np.array([{}]), ids=IDS), "file of numbers"),
    "another archive": (archive_of_text(), "other things than arrays"),
    "one missing": (packed(x=X), "holds ['x'], but the model takes ['x', 'ids']"),
    "one more": (packed(x=X, ids=IDS, y=X), "holds ['x', 'ids', 'y']"),
    "strings": (packed(x=X.astype(str), ids=IDS), "do not fit the model's float32"),
    "fractions": (packed(x=X, ids=IDS + 0.5), "'ids' holds float64 values that do not fit"),
    "too large": (packed(x=np.full((2, 3), 1e300), ids=IDS), "do not fit the model's float32"),
    "another rank": (packed(x=X[0], ids=IDS), "(3,)"),
}


@pytest.mark.parametrize("fault", BAD_INPUTS)
def test_a_bad_file_of_inputs_is_refused_with_its_cause(refusal, model, write, fault):
    content, cause = BAD_INPUTS[fault]
    assert cause in refusal(model, "--device=cpu", "--inputs", write("inputs.npz", content))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "as in --shape x=1x128"),
        ("--shape 2x3", "one of the model's inputs, ['x', 'ids']"),
        ("--shape z=2x3", "one of the model's inputs, ['x', 'ids']"),
        ("--shape x=2x-1", "'2x-1' is no shape"),
        ("--shape x=", "'' is no shape"),
        ("--shape x=2x3 --shape x=4x3", "twice for 'x'"),
        ("--shape x=2x3x4", "(2, 3, 4)"),
        ("--shape x=999999999x999999999", "Use a smaller --shape"),
        ("--shape x=2x3 --inputs a.npz", "not allowed with"),
        ("--inputs absent.npz", "cannot read absent.npz"),
        ("--dt f64", "'f64' is not one of f32, f16, bf16"),
        ("--mb 8", "unrecognized arguments: --mb 8"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(refusal, model, words, cause):
    assert cause in refusal(model, "--device=cpu", *words.split())


def test_a_model_that_cannot_run_is_refused_in_one_inert_line(refusal, write, tmp_path):
    assert "absent.onnx" in refusal("absent.onnx", "--device=cpu")
    assert "text.onnx" in refusal(write("text.onnx", "version https://git-lfs"), "--device=cpu")
    model = onnx.load(save(tmp_path / "odd.onnx", "g (float[1] x) => (float[1] y) { y = Abs(x) }"))
    model.graph.node[0].op_type = f"Odd{ESCAPE}"
    said = refusal(write("odd.onnx", model.SerializeToString()), "--device=cpu")
    assert "Odd" in said and ESCAPE not in said


def test_without_the_extra_it_says_what_to_install(refusal, monkeypatch):
    monkeypatch.delitem(sys.modules, "hal_core.integrations.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in refusal("model.onnx")


def test_other_words_that_end_in_onnx_are_no_model(listed, write):
    descriptor = "ic3oc8ih5kh3nfrom.onnx"
    words = "--match", "from.onnx", descriptor, "--batch", write("shapes.onnx", descriptor)
    assert [case["name"] for case in listed(*words)] == ["from.onnx"] * 2
