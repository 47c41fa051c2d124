"""Files whose weights are moved to a temporary file as they are read."""

import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hal_core as hal
from hal_core.integrations.onnx import prepare

WIDTH = 1024


def write_layers(path, count, **how):
    """Save a chain of linear layers, and return it as a function."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    for n in range(count):
        weights[f"w{n}"] = random.standard_normal((WIDTH, WIDTH), "f4") / 32
        weights[f"b{n}"] = random.standard_normal(WIDTH, "f4")
        nodes.append(helper.make_node("Gemm", [f"x{n}", f"w{n}", f"b{n}"], [f"x{n + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{n}", 1, ["rows", WIDTH]) for n in (0, count))
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], [y], tensors)), path, **how)

    def function(x):
        for n in range(count):
            x = x @ weights[f"w{n}"] + weights[f"b{n}"]
        return x

    return function


@pytest.mark.parametrize("has_room", [True, False])
def test_the_file_may_be_overwritten_after_prepare(device, tmp_path, monkeypatch, has_room):
    function = write_layers(path := tmp_path / "model.onnx", 5)
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "missing"))
        prepared = prepare(path, device)
    path.write_bytes(b"gone")
    assert list(tmp_path.glob("tmp*")) == []
    for rows in (1, 40):
        x = np.random.default_rng(rows).standard_normal((rows, WIDTH), "f4")
        np.testing.assert_allclose(prepared.run([x])[0], function(x), atol=1e-3)


@pytest.mark.parametrize("kept", [slice(-1), slice(-(1 << 20)), slice(3, None)])
def test_a_damaged_file_is_refused(tmp_path, kept):
    write_layers(path := tmp_path / "model.onnx", 5)
    path.write_bytes(path.read_bytes()[kept])
    with pytest.raises(hal.ArgumentError, match="ONNX"):
        prepare(path, "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_external", [False, True])
def test_only_the_packed_weights_stay_in_memory(tmp_path, is_external):
    write_layers(tmp_path / "small.onnx", 2)
    write_layers(tmp_path / "large.onnx", 40, save_as_external_data=is_external)
    program = f"""
import numpy as np
from hal_core.integrations.onnx import prepare
for name in ("small.onnx", "large.onnx"):
    prepare(name, "cpu").run([np.ones((32, {WIDTH}), "f4")])
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    before, after = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split()
    assert (int(after) - int(before)) * 1024 < 1.4 * 40 * 4 * WIDTH**2
