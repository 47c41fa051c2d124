"""ONNX's own node tests, from ONNX's loader and under its comparison."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import hal_core as hal
from hal_core.integrations import onnx as backend

MANUAL = Path(__file__).parents[2] / "docs" / "frameworks.md"
FLOATS = {getattr(onnx.TensorProto, name) for name in ("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")}
# From onnx 1.24 on, its expected values count what `ceil_mode` adds as padding. Runtimes do not.
DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
PARTS = 4  # Loading takes seconds in each worker, so the cases are not a test each.


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class Case:
    """Older versions of ONNX keep their cases in files, and newer ones in memory."""

    def __init__(self, loaded):
        self.name, self._loaded = loaded.name.removeprefix("test_"), loaded
        self.model = loaded.model or onnx.load(Path(loaded.model_dir, "model.onnx"))
        self.operators = {node.op_type for node in self.model.graph.node}

    def must_pass(self):
        """It has one output, its data is floating-point, and it takes no flag for training."""
        graph, integers = self.model.graph, {onnx.TensorProto.INT32, onnx.TensorProto.INT64}
        types = [value.type.tensor_type.elem_type for value in graph.input]
        floating = set(types[:1]) <= FLOATS and set(types) <= FLOATS | integers
        return len(graph.output) == 1 and floating

    def data_sets(self):
        if self._loaded.data_sets is not None:
            return self._loaded.data_sets
        return [
            [
                [onnx.load_tensor(file) for file in sorted(folder.glob(f"{kind}_*.pb"))]
                for kind in ("input", "output")
            ]
            for folder in Path(self._loaded.model_dir).glob("test_data_set*")
        ]

    def check(self, device):
        prepared = backend.prepare(self.model, device)
        for inputs, outputs in self.data_sets():
            for _ in ("step by step", "as a graph"):
                Runner.assert_similar_outputs(
                    list(map(as_array, outputs)),
                    prepared.run(list(map(as_array, inputs))),
                    rtol=self._loaded.rtol,
                    atol=self._loaded.atol,
                )


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        np.random.seed(0)
        loaded = sorted(map(Case, load_model_tests(kind="node")), key=lambda case: case.name)
    return [case for case in loaded if case.operators <= backend.OPERATORS]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_floating_point_case_with_one_output_passes(cases, device, part):
    chosen = [case for case in cases if case.must_pass() and case.name != DISPUTED]
    failures = []
    for case in chosen[part::PARTS]:
        try:
            case.check(device)
        except (AssertionError, hal.HalError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)
    assert len(chosen) > 200


def test_the_disputed_case_matches_onnx_runtime(cases, device, needs):
    needs("onnxruntime")
    import onnxruntime

    (case,) = (case for case in cases if case.name == DISPUTED)
    feeds = {"x": as_array(case.data_sets()[0][0][0])}
    session = onnxruntime.InferenceSession(
        case.model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    got = backend.run_model(case.model, feeds, device)
    Runner.assert_similar_outputs(session.run(None, feeds), got, rtol=1e-3, atol=1e-7)


def test_every_other_case_passes_or_is_refused_at_prepare(cases):
    rest = [case for case in cases if not case.must_pass()]
    assert rest
    for case in rest:
        if backend.is_compatible(case.model):
            case.check("cpu")
        else:
            with pytest.raises(hal.UnsupportedError):
                backend.prepare(case.model, "cpu")


def test_the_manual_has_the_operators_the_count_and_the_rest(cases):
    text = MANUAL.read_text()
    operators = text.partition("### Operators")[2].partition("###")[0]
    rows = [line.split("|")[2] for line in operators.splitlines() if line.startswith("|")]
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == backend.OPERATORS

    section = text.partition("### Node tests")[2].partition("\n## ")[0]
    version, passing, total = re.search(r"onnx (\d+\.\d+), (\d+) of the (\d+)", section).groups()
    listed = set(re.findall(r"`test_(\w+)`", section))
    refused = {case.name for case in cases if not backend.is_compatible(case.model)}
    assert int(total) - int(passing) == len(listed)
    assert listed & {case.name for case in cases} <= refused | {DISPUTED}
    if onnx.__version__.startswith(f"{version}."):  # Other versions have other cases.
        assert (len(cases), refused | {DISPUTED}) == (int(total), listed)
        with pytest.raises(AssertionError):
            next(case for case in cases if case.name == DISPUTED).check("cpu")
