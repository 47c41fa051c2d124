import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
import types

import pytest

from hal_core.contract import DeviceInfo, DeviceUsage, PluginInfo, hookimpl
from hal_core.discovery.registry import Registry, replace_registry
from hal_core.selection.leasing import release_all

PRELUDE = """
import os, sys, time
import hal_core as hal
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def names(lease):
    return ",".join(map(str, lease.infos))
def pause():
    sys.stdin.readline()
"""


class Program(subprocess.Popen):
    """A Python process that can `say` a line, and `pause` until it is told to go on."""

    def line(self):
        return self.stdout.readline().strip()

    def resume(self):
        self.stdin.write("\n")
        self.stdin.flush()

    def die(self):
        self.kill()
        self.wait()


@pytest.fixture
def program():
    started = []

    def start(code, *, env=None, **settings):
        started.append(
            Program(
                [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
                env={**(env or os.environ), **settings},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.01)

    return wait


class Vendors:
    """Made-up backends that can list devices and report load, and nothing else."""

    def __init__(self):
        self.points = []
        self.load = {}

    def add(self, name, cards=(), *, failure=None, **identity):
        """Each card is a UUID, or the fields of a DeviceInfo."""
        cards = [{"uuid": card} if isinstance(card, str) else card for card in cards]

        @hookimpl
        def hal_plugin():
            return PluginInfo(name=name, contract_version=1, **identity)

        @hookimpl
        def hal_enumerate_devices():
            if failure:
                raise failure
            return [
                DeviceInfo(backend=name, index=index, name="card", **card)
                for index, card in enumerate(cards)
            ]

        @hookimpl
        def hal_device_usage(info):
            return self.load.get(info.uuid, DeviceUsage())

        @hookimpl
        def hal_open_device():
            raise AssertionError("choosing a device must not open it")

        @hookimpl
        def hal_create_stream():
            raise AssertionError("choosing a device must not open it")

        hooks = (hal_plugin, hal_enumerate_devices, hal_device_usage, hal_open_device)
        module = types.SimpleNamespace(**{f.__name__: f for f in (*hooks, hal_create_stream)})
        self.add_entry_point(name, lambda: module)

    def add_entry_point(self, name, load):
        self.points.append(types.SimpleNamespace(name=name, value=name, dist=None, load=load))
        replace_registry(Registry(self.points))


@pytest.fixture
def vendors(monkeypatch, tmp_path):
    """A machine with a CPU alone, to which the test adds backends."""
    monkeypatch.setenv("HAL_LOCK_DIR", str(tmp_path / "locks"))
    for name in ("HAL_DEVICE", "HAL_LEASE", "HAL_DISABLE_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    before = replace_registry(None)
    machine = Vendors()
    host = {"uuid": "CPU-0", "is_accelerator": False, "total_memory": 16 << 30}
    machine.add("cpu", [host], rank=0, dlpack_device_type=1)
    yield machine
    release_all()
    replace_registry(before)
