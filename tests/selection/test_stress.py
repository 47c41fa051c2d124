import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# NVML starts a thread, and Python warns of each fork in a process that has one.
SETTINGS = {"HAL_SIM_DEVICES": "4", "HAL_DISABLE_PLUGINS": "cuda"}
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@pytest.mark.parametrize(
    "uids", [[], pytest.param(["61001", "61002"], marks=needs_root)], ids=["one user", "two users"]
)
def test_64_processes_share_4_devices_while_some_are_killed(uids):
    with tempfile.TemporaryDirectory(dir="/tmp") as public:
        os.chmod(public, 0o1777)
        result = subprocess.run(
            [sys.executable, Path(__file__).with_name("contenders.py"), *uids],
            env={**os.environ, **SETTINGS, "HAL_LOCK_DIR": f"{public}/locks"},
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stderr) == (0, "")
        assert [name for name in os.listdir(f"{public}/locks") if name[0].isdigit()] == []
    report = json.loads(result.stdout)
    assert report.pop("killed_holding") > 0
    assert report.pop("survivors") >= 48
    assert report == {"clashes": 0, "failed": [], "left": 0, "free": 4}
