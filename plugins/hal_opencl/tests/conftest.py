import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import hal_core as hal


@pytest.fixture(scope="session")
def opencl(needs_opencl):
    """The first OpenCL device."""
    return hal.device("opencl")


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    """The path of stand_in_driver.c, compiled."""
    if sys.platform != "linux":
        pytest.skip("only Linux lists its OpenCL drivers in files")
    if shutil.which("cc") is None:
        _lack("there is no C compiler for the stand-in driver")
    library = tmp_path_factory.mktemp("driver") / "libstandin.so"
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def python():
    """Runs code in a new process, which must end well and quietly, and returns what it printed."""

    def run(code, **environment):
        done = subprocess.run(
            [sys.executable, "-c", f"import hal_core as hal\n{textwrap.dedent(code)}"],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


def _lack(reason):
    if os.environ.get("HAL_REQUIRE_EXTRAS") == "1":
        pytest.fail(f"HAL_REQUIRE_EXTRAS is set, but {reason}", pytrace=False)
    pytest.skip(reason)
