"""The example that adds an operation, from a copy outside the checkout."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import hal_core as hal
from hal_core.testing.conformance import Status, run_conformance

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "hal_moments"
X = np.random.default_rng(0).standard_normal((6, 4, 50)).astype("float32")
ENTRIES = {"cpu": "moments:rows", "sim": "sim:reference"}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / EXAMPLE.name)


@pytest.fixture
def moments(install, source, monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_SIM_DEVICES", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))
    install(source)
    return hal.operation("moments:moments")


@pytest.fixture(params=["cpu", "opencl", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, moments):
    if request.param == "opencl":
        request.getfixturevalue("needs_opencl")
    return hal.device(request.param)


def assert_right(results, x, correction=0):
    mean, variance = (result.numpy() for result in results)
    np.testing.assert_allclose(mean, x.mean(-1), atol=1e-6)
    np.testing.assert_allclose(variance, x.var(-1, ddof=correction), rtol=1e-5)


def test_it_runs_by_its_entry_or_else_by_its_decomposition(moments, device):
    x = device.tensor(X)
    plan = hal.plan(moments, x)
    assert plan.entry == ENTRIES.get(device.info.backend, "core:decomposition")
    assert "core:decomposition" in str(plan)
    assert_right(moments(x), X)
    with hal.options(entry="core:decomposition"):
        assert_right(moments(x.transpose(2, 1, 0)[::-1], correction=1), X.T[::-1], 1)


def test_it_is_captured_and_profiled(moments, device):
    x, stream = device.zeros(X.shape), device.stream(profiling=True)
    with stream.capture() as graph:
        results = moments(x)
    x.copy_from(X)
    graph.replay()
    assert_right(results, X)
    moments(x, stream=stream)
    record = stream.profile()[-1]
    assert (record.name, record.entry) == ("moments:moments", hal.plan(moments, x).entry)


def test_tuning_compares_the_entry_with_the_decomposition(moments, device):
    x = device.tensor(X)
    with hal.options(tune=True):
        plan = hal.plan(moments, x)
        assert_right(moments(x), X)
    timed = {candidate.name for candidate in plan.candidates if candidate.seconds}
    entry = ENTRIES.get(device.info.backend)
    assert timed == ({entry, "core:decomposition"} if entry else set())
    assert ("earlier tuning" in hal.plan(moments, x).reason) == bool(entry)


def test_the_suite_checks_it_in_every_type(moments, device):
    results = run_conformance(str(device), only=["operations.moments:*"]).results
    assert len(results) == 4
    assert [r for r in results if r.status not in (Status.NATIVE, Status.CORE)] == []


@pytest.mark.parametrize(
    ("file", "right", "wrong", "blamed"),
    [
        ("rows.ll", "%squares, %divisor", "%squares, %count", "moments:rows"),
        ("moments.py", "scalar=-1", "scalar=1", "core:decomposition"),
    ],
)
def test_a_planted_fault_is_caught(install, source, file, right, wrong, blamed):
    path = source / "hal_moments" / file
    path.write_text(path.read_text().replace(right, wrong))
    install(source)
    (result,) = run_conformance("cpu", only=["operations.moments:moments.float32"]).results
    assert result.status is Status.FAILED
    assert result.detail.startswith(f"{blamed} (wrong")
    assert "in variance" in result.detail


def test_out_takes_a_tensor_for_each_output(moments):
    both = np.zeros((2, 6, 4), "float32")
    moments(X, out=(both[1, ::-1], both[0]))
    np.testing.assert_allclose(both, [X.var(-1), X.mean(-1)[::-1]], atol=1e-6)
    for out, message in [
        (both[0], "out has 1 tensors, but it gives 2"),
        ((both[0], None), "out holds None"),
        ((both[0], both[0]), "out overlaps another output"),
        ((both[0], X.copy()[:, :, 0].T), "but the result is float32 of shape"),
    ]:
        with pytest.raises(hal.ArgumentError, match=message):
            moments(X, out=out)


def test_empty_outputs_and_bad_arguments(moments):
    assert [result.shape for result in moments(X[:0])] == [(0, 4)] * 2
    with pytest.raises(hal.ArgumentError, match=r"moments:moments: x has shape \(6, 4, 50\)"):
        moments(X, correction=50)
    with pytest.raises(TypeError, match="axis"):
        moments(X, axis=1)
    with pytest.raises(hal.ArgumentError, match="Did you mean 'moments:moments'"):
        hal.operation("moments:moment")


def test_it_installs_with_pip_beside_the_wheels(environment, source):
    environment.link("hal-cpu")
    cpu = environment.source / "plugins" / "hal_cpu"
    environment.pip("install", "--no-compile", environment.source, cpu, source)
    only = "operations.moments:moments.float32"
    assert "moments:rows" in environment.run(
        environment.bin / "hal", "conformance", "cpu", "--only", only
    )
