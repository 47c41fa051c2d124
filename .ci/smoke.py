"""A first use of each dependency, for `.ci/lowest`."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import ray
from PIL import Image
from safetensors.numpy import save_file

import hal_core as hal
from hal_core.contract import reference
from hal_core.integrations import onnx as onnx_backend
from hal_core.integrations.ray import node_resources, worker_device

ROOT = Path(__file__).parents[1]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_plugin_loads_and_the_commands_print():
    plugins = {each["name"]: each for each in json.loads(run("hal", "doctor", "--json"))["plugins"]}
    assert plugins["cpu"]["available"] and plugins["opencl"]["available"], plugins
    assert plugins["cuda"]["libraries"] and plugins["mlu"]["libraries"]
    assert "opencl:0" in run("hal", "devices")
    assert "mb1ic8oc8ih8" in run("hal", "bench", "--device", "cpu", "--check", "mb1ic8oc8ih8kh3")


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_a_backend_computes(backend):
    dtype = "bfloat16"  # The type that asks most of NumPy and ml_dtypes.
    device, random = hal.device(backend), np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(dtype) for shape in [(1, 4, 6, 6), (8, 4, 3, 3)])
    geometry = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
    with device.stream():
        y = hal.conv(device.tensor(x), device.tensor(w), **geometry).numpy()
    error = reference.relative_error(y, reference.conv(x, w, **geometry))
    assert error <= reference.TOLERANCE[dtype]


def test_the_mlu_plugin_computes_on_its_stand_in(tmp_path, monkeypatch):
    run("make", "-C", ROOT / "plugins/hal_mlu/tests/standin", f"PREFIX={tmp_path}", "CFLAGS=-O0")
    monkeypatch.setenv("NEUWARE_HOME", str(tmp_path))
    assert "native" in run("hal", "conformance", "mlu", "--only", "softmax")


@pytest.mark.parametrize("dtype", [np.float32, hal.bfloat16])
def test_onnx_runs_a_model_with_weights(dtype):
    name = "float" if dtype is np.float32 else "bfloat16"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 22]>
        edges ({name}[1, 1, 4] x) => ({name}[1, 1, 3] y) {{ y = Conv(x, w) }}
    """)
    weights = np.array([[[-1, 1]]], dtype)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    y = onnx_backend.prepare(model, device="cpu").run([np.array([[[1, 3, 2, 6]]], dtype)])["y"]
    assert (y.dtype, y.ravel().tolist()) == (dtype, [2, -1, 4])


def test_a_ray_worker_gets_a_device():
    ray.init(num_cpus=1, resources=node_resources(), include_dashboard=False)
    try:
        assert ray.get(ray.remote(lambda: str(worker_device())).remote()) == "cpu:0"
    finally:
        ray.shutdown()


def test_the_example_reads_a_photo_and_weights_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--resnet"
    for folder in ("refs", "snapshots/0"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0")
    save_file({"w": np.ones(2, hal.bfloat16)}, repository / "snapshots/0/model.safetensors")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.syspath_prepend(ROOT / "examples")
    classify = runpy.run_path(str(ROOT / "examples/classify.py"))
    assert classify["read_weights"]("some/resnet")["w"].tolist() == [1, 1]
    Image.new("RGB", (300, 260), "red").save(tmp_path / "red.png")
    assert classify["read_photo"](tmp_path / "red.png").shape == (224, 224, 3)
