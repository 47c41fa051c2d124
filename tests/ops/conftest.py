from dataclasses import replace
from types import SimpleNamespace

import pytest

from hal_core.contract import Entry, reference
from hal_core.runtime.copies import blocking
from hal_core.testing.sim import worker


@pytest.fixture(autouse=True)
def own_store(request, monkeypatch, tmp_path):
    """Tuning on simulated devices starts from an empty store."""
    if "hal_sim" in request.fixturenames and "dev" not in request.fixturenames:
        monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def entry(monkeypatch):
    """Make an entry for a simulated device that is right, unless `error` is added.

    Its `seconds` pass on the device's clock alone, so a busy machine cannot change who is fastest.
    """
    clock = SimpleNamespace(now=0, perf_counter_ns=lambda: clock.now)
    monkeypatch.setattr(worker, "time", clock)

    def make(problem, name, *, seconds=0.0, error=0.0, runs=None, **traits):
        def run(stream, buffers, workspace):
            if runs is not None:
                runs.append(name)
            if traits.get("workspace_bytes"):
                stream.fill(workspace, 0xFF, traits["workspace_bytes"])
            specs = problem.operands
            inputs = [
                s and blocking.fetch(stream, b, s)
                for s, b in zip(specs[:-1], buffers, strict=False)
            ]
            clock.now += int(seconds * 1e9) + 100_000
            blocking.store(stream, buffers[-1], specs[-1], reference.solve(problem, inputs) + error)

        return replace(Entry(name=name, build=lambda: run), **traits)

    return make


@pytest.fixture
def only_plugin_convolves(sim, monkeypatch):
    """Take the simulated backend's own convolution away."""
    entries = sim._plugin.entries
    monkeypatch.setattr(
        sim._plugin,
        "entries",
        lambda context, problem: [] if hasattr(problem, "groups") else entries(context, problem),
    )
