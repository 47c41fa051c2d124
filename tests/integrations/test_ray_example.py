"""The example's refusals, which come before it starts Ray."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx good.npy out.npy", "absent.onnx cannot be read as ONNX"),
        ("model.onnx absent.npy out.npy", "No such file"),
        ("model.onnx wide.npy out.npy", "is float64, but the model takes float32"),
        ("model.onnx good.npy out.npy --batch-size 0", "a batch size of 1 or more"),
    ],
)
def test_bad_input_gets_one_line(needs, builder, tmp_path, monkeypatch, capsys, arguments, message):
    needs("onnx")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    example, g = importlib.import_module("batch_inference"), builder()
    monkeypatch.setattr(example, "connect", lambda address: pytest.fail("It went on to Ray."))
    Path("model.onnx").write_bytes(g.model({"x": ["batch", 3]}, g.Relu("x")).SerializeToString())
    np.save("good.npy", np.ones((2, 3), np.float32))
    np.save("wide.npy", np.ones((2, 3)))
    assert example.main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
