import subprocess
import sys

import pytest

HIDDEN = """
import sys
sys.modules[{name!r}] = None
import hal_core.integrations.{name}
"""


@pytest.mark.parametrize("name", ["onnx", "ray", "torch"])
def test_an_adapter_without_its_extra_says_what_to_install(name):
    command = [sys.executable, "-c", HIDDEN.format(name=name)]
    last_line = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: hal_core.integrations.{name} needs {name}")
    assert f"pip install '.[{name}]'" in last_line
