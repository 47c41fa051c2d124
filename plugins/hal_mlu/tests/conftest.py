"""Builds the stand-in, and keeps it out of pytest's own process.

A test marked `standin` runs in a fresh process: `@pytest.mark.standin("new", CARDS="590")` picks
a build from BUILDS, and sets STANDIN_CARDS. A parameter called `settings` holds more of the same.
"""

import fcntl
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILDS = {
    "old": [],
    "new": ["RELEASE=new", "ENUMS=shuffled", "CFLAGS=-O0"],
    "shuffled": ["ENUMS=shuffled", "CFLAGS=-O0"],
}
"""`old` has the enums that the plugin guesses. `BUILD-without-FILE` lacks one file."""
_OWN_PREFIXES = ("STANDIN_", "CN_VISIBLE", "MLU_VISIBLE")


def pytest_configure(config):
    config.addinivalue_line("markers", "standin(build, **settings): runs on the Neuware stand-in")


def _make(home, *arguments):
    command = ["make", "-s", "-C", HERE / "standin", f"PREFIX={home}", *arguments]
    subprocess.run(command, check=True, env={**os.environ, "MAKEFLAGS": ""})


def _build(root, name):
    home, done = root / name, root / f"{name}.done"
    if done.exists():
        return home
    base, _, missing = name.partition("-without-")
    if missing:
        shutil.copytree(_build(root, base), home, ignore=shutil.ignore_patterns(missing))
    elif name == "ancient":
        shutil.copytree(_build(root, "old"), home)
        _make(home, "RELEASE=ancient", "CFLAGS=-O0", home / "lib64" / "libcnrt.so")
    else:
        _make(home, *BUILDS[name])
    done.touch()
    return home


@pytest.fixture(scope="session")
def standin_environment(request, tmp_path_factory):
    """Return a function that gives the environment for a build. No other plugin is enabled."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if hasattr(request.config, "workerinput") else base) / "neuware"
    root.mkdir(exist_ok=True)

    def environment(build="old", **settings):
        with open(root / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            home = _build(root, build)
        return {
            **{name: v for name, v in os.environ.items() if not name.startswith(_OWN_PREFIXES)},
            "NEUWARE_HOME": str(home),
            "HAL_DISABLE_PLUGINS": "cpu,cuda,opencl",
            "HAL_LOCK_DIR": str(tmp_path_factory.mktemp("locks")),
            "OPENBLAS_NUM_THREADS": "1",
            **{
                name if "_VISIBLE_DEVICES" in name else f"STANDIN_{name}": str(value)
                for name, value in settings.items()
            },
        }

    return environment


@pytest.fixture(scope="session")
def hal_command(standin_environment):
    """Return a function that runs `hal` on the stand-in."""

    def run(*arguments, build="old", **settings):
        command = [sys.executable, "-m", "hal_core", *map(str, arguments)]
        environment = standin_environment(build, **settings)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="session")
def fresh_process():
    """Return a function that has `fork_server.py` run a test, and gives its output if it fails."""

    @functools.cache
    def server():
        return subprocess.Popen(
            [sys.executable, "-P", HERE / "fork_server.py"],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def stop():
        if server.cache_info().currsize:
            os.killpg(server().pid, signal.SIGKILL)
            server().communicate()
            server.cache_clear()

    def run(job):
        try:
            print(json.dumps(job), file=server().stdin, flush=True)
            return json.loads(server().stdout.readline())
        except BaseException:
            stop()
            raise

    yield run
    stop()


@pytest.fixture(autouse=True)
def _standin_job(request, standin_environment, fresh_process):
    marks = list(request.node.iter_markers("standin"))[::-1]
    if marks:
        parameters = getattr(request.node, "callspec", None)
        parameters = dict(parameters.params) if parameters else {}
        settings = {"build": next((m.args[0] for m in marks[::-1] if m.args), "old")}
        for more in (*(mark.kwargs for mark in marks), parameters.get("settings", {})):
            settings |= more
        job = {
            "path": str(request.path),
            "function": request.node.originalname,
            "parameters": parameters,
            "environment": standin_environment(**settings),
        }
        request.node.run_elsewhere = functools.partial(fresh_process, job)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not hasattr(pyfuncitem, "run_elsewhere"):
        return None
    failure = pyfuncitem.run_elsewhere()
    if failure is not None:
        pytest.fail(failure, pytrace=False)
    return True
