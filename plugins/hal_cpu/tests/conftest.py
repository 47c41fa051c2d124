"""Fixtures for what is the CPU's alone."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

import hal_core as hal
from hal_core.discovery.registry import replace_registry
from hal_cpu import host
from hal_cpu.jit import cache, compiler, forms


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
def open_form(open_cpu, monkeypatch):
    """Open the CPU in any form.

    One that the host cannot run is run with its own widths and register tiles on the host's
    instructions, and every kernel that this needed is also compiled for the real thing.
    """
    runnable, real, needed, load = forms.host_forms(), {}, set(), cache.load
    monkeypatch.setattr(cache, "load", lambda key, make: needed.add(key) or load(key, make))

    def open_form(form):
        if form in runnable:
            return open_cpu(threads=3, form=form)
        names = ("triple", "cpu", "converts_half", "extension")
        host = {name: getattr(runnable[0], name) for name in names}
        stand_in = form._replace(dot=form.dot._replace(intrinsic=""), pair_dot="", **host)
        real[stand_in] = form
        return open_cpu(threads=3, form=stand_in)

    yield open_form
    kernels = [(real[key[0]], *key[1:]) for key in needed if key[0] in real]
    assert kernels or not real
    for form, module, name, arguments in kernels:
        generator = getattr(__import__(module, fromlist=[name]), name)
        assembly = compiler.compile_assembly(cache.generate(form, generator, *arguments), form)
        # A compiler's helper routine may be missing from the process, and LLVM would then abort.
        assert not re.findall(r"\b__(?:trunc|extend|fix|float|gnu|aarch64|atomic)\w+", assembly)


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
