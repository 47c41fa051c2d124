import os
import subprocess
import sys

import pytest

import hal_core as hal

_COUNT_DEVICES = "import pyopencl as cl; assert any(p.get_devices() for p in cl.get_platforms())"


@pytest.fixture(scope="session")
def opencl():
    """The first OpenCL device."""
    # Not asked of hal: a broken plugin must fail its tests, not skip them.
    asked = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if asked.returncode:
        last_line = asked.stderr.strip().rpartition("\n")[2]
        _lack(f"there is no OpenCL platform with a device; try pocl-opencl-icd ({last_line})")
    return hal.device("opencl")


def _lack(reason):
    if os.environ.get("HAL_REQUIRE_EXTRAS") == "1":
        pytest.fail(f"HAL_REQUIRE_EXTRAS is set, but {reason}", pytrace=False)
    pytest.skip(reason)
