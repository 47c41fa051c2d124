"""A newcomer's first three commands, from the wheel, outside the checkout, with no downloads."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]


def link_with_dependencies(name, site):
    """Put an installed distribution in another environment."""
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(distribution.locate_file(top))
    link_dependencies(name, site)


def link_dependencies(name, site):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            link_with_dependencies(requirement.name, site)


@pytest.mark.skipif(os.name != "posix", reason="it links packages into an environment")
def test_a_generated_plugin_installs_and_passes_unedited(tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    link_dependencies("hal-core", site)
    link_with_dependencies("setuptools", site)
    # A copy, since a build leaves files beside its source.
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "hal_core", source / "hal_core")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    settings = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "HAL_SIM"))}

    def run(*command):
        ended = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    pip = (sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install")
    run(*pip, "--no-index", "--no-build-isolation", "--no-compile", source)
    shutil.rmtree(source)
    run(home / "bin" / "hal", "new-plugin", "acme")
    run(*pip, "--no-index", "--no-build-isolation", "./hal_acme")
    report = run(home / "bin" / "hal", "conformance", "acme")
    assert "acme:0 (acme on the host) passed" in report
    assert "acme:softmax" in report
