"""Fixtures for what is the CPU's alone."""

import os
import subprocess
import sys
import textwrap

import pytest

import hal_core as hal
from hal_core.discovery.registry import replace_registry
from hal_cpu import host
from hal_cpu.jit import forms


@pytest.fixture
def open_cpu(monkeypatch):
    """Open the CPU afresh, as if it had that many threads, that cache and that vector unit."""
    original = replace_registry(None)

    def open_cpu(threads=2, l2_bytes=512 << 10, form=None):
        replace_registry(None)
        monkeypatch.setenv("HAL_NUM_THREADS", str(threads))
        monkeypatch.setattr(host, "l2_bytes", lambda: l2_bytes)
        if form:
            monkeypatch.setattr(forms, "chosen_form", lambda: form)
        return hal.device("cpu")

    yield open_cpu
    replace_registry(original)


@pytest.fixture
def python():
    """Run a program in a new process, which must end well and say nothing on standard error."""

    def run(program, *, first="", **settings):
        imports = "import ctypes, os, sys, time, numpy as np, hal_core as hal"
        ended = subprocess.run(
            [sys.executable, "-c", "\n".join((first, imports, textwrap.dedent(program)))],
            env={**os.environ, **{name: str(value) for name, value in settings.items()}},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout.strip()

    return run
