"""Fixtures for the core's tests."""

import ctypes
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import hal_core as hal
from hal_core.contract import PluginInfo, hookimpl
from hal_core.discovery.loading import check_plugin
from hal_core.discovery.registry import registry

CHECKOUT = Path(__file__).parents[1]

_CUDA_PAUSE = r"""
extern "C" __global__ void pause(const void* unused, double seconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < seconds * 1e9);
}
"""


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_double)
def _cpu_pause(begin, end, unused, seconds):
    time.sleep(seconds)


_PAUSES = {
    "cpu": _cpu_pause,
    "cuda": _CUDA_PAUSE,
    "sim": lambda config, unused, seconds: time.sleep(seconds),
}


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def dev(request):
    """Each device with the whole runtime."""
    if request.param == "sim":
        return request.getfixturevalue("hal_sim").devices[0]
    return hal.device(request.param)


@pytest.fixture
def sim(hal_sim):
    return hal_sim.devices[0]


@pytest.fixture
def pause(dev):
    """`pause(tensor, seconds, stream)` queues a slow kernel that counts as writing the tensor."""
    kernel = dev.kernel(_PAUSES[dev.info.backend], "pause")
    return lambda tensor, seconds, stream: kernel(tensor, float(seconds), items=1, stream=stream)


@pytest.fixture
def python():
    """Run a program in a new process, and return how it ended."""

    def run(program, *, check=True, **settings):
        ended = subprocess.run(
            [
                sys.executable,
                "-c",
                "import numpy as np, hal_core as hal\n" + textwrap.dedent(program),
            ],
            env={**os.environ, **{name: str(value) for name, value in settings.items()}},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert not check or ended.returncode == 0, ended.stdout + ended.stderr
        return ended

    return run


@pytest.fixture
def add_plugin(hal_sim):
    """Add a plugin of entries, made of hook functions, beside the simulated backend."""

    def add(name, version="1", contract_version=1, **hooks):
        hooks["hal_plugin"] = lambda: PluginInfo(name=name, contract_version=contract_version)
        target = type(name, (SimpleNamespace,), {"__hash__": object.__hash__})(
            **{hook: hookimpl(function) for hook, function in hooks.items()}
        )
        plugin = check_plugin(target, name, version)
        registry().plugins.append(plugin)
        return plugin

    return add


class Environment:
    """A virtual environment outside the checkout, with a copy of the sources beside it.

    Dependencies are linked from this one, so nothing is downloaded.
    """

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "environment" / "bin"
        venv.create(self.bin.parent, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": self.bin.parent}))
        self.source = folder / "source"  # A build leaves files beside its source.
        junk = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
        for name in ("hal_core", "plugins"):
            shutil.copytree(CHECKOUT / name, self.source / name, ignore=junk)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(CHECKOUT / name, self.source)
        for name in ("setuptools", "hal-core"):
            self.link(name)

    def link(self, name):
        """Link what a distribution needs, and itself unless it is one of this project's."""
        distribution = importlib.metadata.distribution(name)
        tops = set() if name.startswith("hal-") else {file.parts[0] for file in distribution.files}
        for top in tops - {"..", "__pycache__"}:
            if not (self.site / top).exists():
                (self.site / top).symlink_to(distribution.locate_file(top))
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                self.link(requirement.name)

    def pip(self, command, *arguments):
        pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        return self.run(*pip, command, "--no-index", "--no-build-isolation", *arguments)

    def run(self, *command, status=0):
        settings = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "HAL_SIM"))}
        ended = subprocess.run(
            command, cwd=self.folder, env=settings, capture_output=True, text=True
        )
        assert ended.returncode == status, ended.stdout + ended.stderr
        return ended.stdout + ended.stderr


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)
