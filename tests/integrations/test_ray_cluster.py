"""A real Ray cluster of two nodes with two simulated devices each, in a network of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal

DRIVER = Path(__file__).with_name("ray_cluster.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
SIMULATED = [f"SIM-00000000-0000-4000-8000-{slot:012x}" for slot in range(4)]


def isolated_python():
    """Return the command for a Python that has loopback alone."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        command = ["unshare", flags, sys.executable]
        if subprocess.run([*command, DRIVER, "--probe"], capture_output=True).returncode == 0:
            return command
    pytest.skip("needs a network namespace with loopback alone, and `unshare -n` cannot make one")


def run_cluster(python, folder):
    # Not under the test's folder: the path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 0, "GPU": 0, "object_store_memory": 100000000}',
            "RAY_memory_monitor_refresh_ms": "0",
            "HAL_LOCK_DIR": f"{home}/locks",
            "PYTHONPATH": os.pathsep.join([str(EXAMPLES), *sys.path]),
        }
        with open(folder / "log", "w") as log:
            driver = subprocess.Popen(
                [*python, DRIVER, folder], env=environment, stdout=log, stderr=log, process_group=0
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(timeout=540)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
    assert driver.wait() == 0, (folder / "log").read_text()[-5000:]
    return json.loads((folder / "seen.json").read_text())


# One test, so that parallel workers do not each start a cluster.
@pytest.mark.timeout(600)
def test_a_cluster_gives_one_processs_results_on_unshared_devices_despite_a_death(
    needs, builder, tmp_path
):
    needs("onnx")
    from hal_core.integrations import onnx as backend

    python, g = isolated_python(), builder()
    features = g.Flatten(g.GlobalAveragePool(g.Relu(g.conv("x", 3, 8, 3))))
    model = g.model({"x": ["batch", 3, 8, 8]}, g.Softmax(features))
    inputs = g.normal(42, 3, 8, 8)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "inputs.npy", inputs)

    seen = run_cluster(python, tmp_path)

    (expected,) = backend.run_model(model, [inputs], "cpu")
    assert seen["addresses"] == ["127.0.0.1"] * 2
    assert "42 inputs on 4 x SIM" in seen["printed"]
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, rtol=1e-5)

    for actors in (seen["actors"], seen["actors_afterwards"]):
        assert sorted(actor["model"] for actor in actors) == SIMULATED
        assert len({actor["node"] for actor in actors}) == 2
        assert [actor["leases"] for actor in actors] == [0] * 4

    assert len(set((tmp_path / "attempts").read_text().split())) == 2
    np.testing.assert_allclose(np.load(tmp_path / "with_a_death.npy"), expected, rtol=1e-5)

    nodes = [SIMULATED[:2], SIMULATED[2:]]
    assert seen["no_device"]["devices"] == [hal.device("cpu").info.uuid]
    assert seen["two_devices"]["devices"] in nodes
    assert sorted(uuid for task in seen["bundles"] for uuid in task["devices"]) in nodes
    assert "is for a Ray task or actor" in seen["in_the_driver"]
