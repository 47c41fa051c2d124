import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

HAL = [sys.executable, "-m", "hal_core"]
MIB = 1 << 20
TRAIN = """
import sys, torch
total = torch.ones(8, device="cuda").sum().item()
print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid, total, flush=True)
sys.stdin.readline()
"""
LIST_AND_ASK_THE_DRIVER = """
import ctypes, sys
from hal_core.cli.main import main
status = main(["devices"])
count = ctypes.c_int()
print(status, ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)))
"""
CUDA_ERROR_NOT_INITIALIZED = 3


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def cards():
    found = json.loads(output(*HAL, "devices", "--backend", "cuda", "--json"))
    assert found
    return found


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="nvidia-smi is not installed")
def test_hal_devices_agrees_with_nvidia_smi():
    query = "--query-gpu=uuid,name,memory.total,compute_cap"
    lines = output("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()
    expected = {uuid: facts for uuid, *facts in (line.split(", ") for line in lines)}
    found = cards()
    if any(card["uuid"].startswith("MIG-") for card in found):
        pytest.skip("this query of nvidia-smi lists cards, not MIG slices")
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        assert len(found) == len(expected)
    for card in found:
        name, mebibytes, capability = expected[card["uuid"]]
        assert (card["name"], "{}.{}".format(*card["capability"])) == (name, capability)
        assert abs(card["total_memory"] - int(mebibytes) * MIB) < MIB
        assert 0 < card["free_memory"] <= card["total_memory"]


def test_hal_devices_does_not_even_initialise_cuda():
    last_line = output(sys.executable, "-c", LIST_AND_ASK_THE_DRIVER).splitlines()[-1]
    assert last_line == f"0 {CUDA_ERROR_NOT_INITIALIZED}"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_hal_run_gives_a_pytorch_script_its_card_while_a_second_run_waits(tmp_path):
    ours, *others = (card["uuid"] for card in cards())
    run = [
        *HAL,
        "run",
        "--backend",
        "cuda",
        "--exclude",
        ",".join(others),
        "--timeout",
        "240",
        "--",
    ]
    options = {
        "env": {**os.environ, "HAL_LOCK_DIR": str(tmp_path)},
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*run, sys.executable, "-c", TRAIN], **options) as first:
        assert first.stdout.readline().split() == ["1", ours[4:], "8.0"]
        show = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
        with subprocess.Popen([*run, *show], stderr=subprocess.PIPE, **options) as second:
            try:
                assert f"pid {first.pid}" in second.stderr.readline()
                assert second.poll() is None
            finally:
                first.communicate("\n")
            assert second.communicate()[0] == f"{ours}\n"
    assert (first.returncode, second.returncode) == (0, 0)
