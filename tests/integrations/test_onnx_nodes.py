"""ONNX's own node tests, from ONNX's loader and under its comparison."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import hal_core as hal
from hal_core.integrations import onnx as backend

MANUAL = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
RANDOM = {"Bernoulli", "RandomUniformLike"}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


class Case:
    """Older versions of ONNX keep their cases in files, and newer ones in memory."""

    def __init__(self, loaded):
        self.name, self._loaded = loaded.name.removeprefix("test_"), loaded
        self.model = loaded.model or onnx.load(Path(loaded.model_dir, "model.onnx"))
        self.operators = {node.op_type for node in self.model.graph.node}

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

    def has_plain_tensors(self):
        values = [*self.model.graph.input, *self.model.graph.output]
        return all(value.type.HasField("tensor_type") for value in values)

    def outcome(self, device, peer):
        try:
            prepared = backend.prepare(self.model, device)
        except hal.UnsupportedError:
            return "refused"
        outcome = "passed"
        for data_set in self.data_sets():
            inputs, expected = (list(map(as_array, values)) for values in data_set)
            outputs = prepared.run(inputs)
            assert [y.dtype for y in outputs] == [info.dtype for info in prepared.outputs]
            if self.operators & RANDOM:
                assert [(y.shape, y.dtype) for y in outputs] == [
                    (y.shape, y.dtype) for y in expected
                ]
                return "random"
            try:
                self._compare(expected, outputs)
            except AssertionError:
                feeds = {x.name: value for x, value in zip(prepared.inputs, inputs, strict=True)}
                self._compare(peer(self.model)(feeds), outputs)
                outcome = "as in ONNX Runtime"
        return outcome

    def _compare(self, expected, outputs):
        Runner.assert_similar_outputs(expected, outputs, self._loaded.rtol, self._loaded.atol)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_most_cases_pass_and_none_is_wrong(device, peer):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        np.random.seed(0)
        cases = list(map(Case, load_model_tests(kind="node")))
    counts, failures = Counter(), []
    for case in cases:
        try:
            outcome = case.outcome(device, peer)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.400}")
        else:
            counts[outcome] += case.has_plain_tensors()
    assert not failures, "\n".join(failures)
    assert counts["passed"] >= 1500
    if device == "cpu" and is_the_manuals_version():  # Other versions have other cases.
        stated = re.search(r"([\d,]+) of the ([\d,]+) node tests", MANUAL).groups()
        assert stated == (f"{counts['passed']:,}", f"{counts.total():,}"), counts


def is_the_manuals_version():
    return onnx.__version__.startswith(re.search(r"With onnx (\d+\.\d+)", MANUAL)[1] + ".")


def test_the_manual_names_the_missing_operators():
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    row = re.search(r"^\| Missing \|(.*)", MANUAL, re.MULTILINE)[1]
    missing = set(re.findall(r"`(\w+)`", row))
    assert not missing & backend.OPERATORS
    if is_the_manuals_version():
        assert defined - backend.OPERATORS == missing
