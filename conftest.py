"""Settings for every test of the core and the plugins."""

import functools
import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_USER_SETTINGS = ("HAL_DEVICE", "HAL_LEASE", "HAL_SIM_DEVICES", "HAL_SIM_VISIBLE_DEVICES")

# Set before NumPy loads: BLAS threads that spin would take the other workers' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime sends usage data.


def pytest_configure(config):
    for name in _USER_SETTINGS:
        os.environ.pop(name, None)
    # Workers inherit these, so that they share compiled kernels.
    if not hasattr(config, "workerinput"):
        scratch = tempfile.mkdtemp(prefix="hal-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, scratch, ignore_errors=True))
        os.environ["HAL_CACHE_DIR"] = os.environ.get("HAL_TEST_CACHE_DIR") or f"{scratch}/cache"
        os.environ["HAL_LOCK_DIR"] = f"{scratch}/locks"


def pytest_collection_finish():
    gc.freeze()  # Many tests collect, and would walk all that PyTorch's import has made.


@functools.cache
def _has_nvidia_gpu():
    # Not asked of hal: a broken plugin must fail its tests, not skip them.
    if shutil.which("nvidia-smi") is None:
        return False
    return "GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU, and nvidia-smi lists none")


@pytest.fixture(scope="session")
def needs_opencl():
    # Not asked of hal either.
    count = "import pyopencl as cl; assert any(p.get_devices() for p in cl.get_platforms())"
    asked = subprocess.run([sys.executable, "-c", count], capture_output=True, text=True)
    if asked.returncode:
        last_line = asked.stderr.strip().rpartition("\n")[2]
        give_up = pytest.fail if os.environ.get("HAL_REQUIRE_EXTRAS") == "1" else pytest.skip
        give_up(f"there is no OpenCL platform with a device; try pocl-opencl-icd ({last_line})")


@pytest.fixture(scope="session")
def mlu_settings(tmp_path_factory):
    """The variables under which a new process finds the stand-in for an MLU."""
    prefix = tmp_path_factory.mktemp("neuware")
    folder = Path(__file__).parent / "plugins/hal_mlu/tests/standin"
    command = ["make", "-C", folder, f"PREFIX={prefix}", "CFLAGS=-O1"]
    subprocess.run(command, check=True, capture_output=True)
    return {"NEUWARE_HOME": str(prefix)}


@pytest.fixture(scope="session")
def acme_settings(tmp_path_factory):
    """The same for the backend that `hal new-plugin acme --kernels c` writes."""
    folder = tmp_path_factory.mktemp("acme")
    command = [sys.executable, "-m", "hal_core", "new-plugin", "acme", "--kernels", "c"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    metadata = folder / "hal_acme" / "hal_acme-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: hal-acme\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[hal_core]\nacme = hal_acme.plugin\n")
    return {"PYTHONPATH": os.pathsep.join([str(metadata.parent), *sys.path])}


@pytest.fixture(scope="session")
def opencl_settings(needs_opencl):
    return {}
