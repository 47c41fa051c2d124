"""The portable kernels, on the backend that `hal new-plugin --kernels c` writes."""

import importlib
import os
import re
import shutil

import numpy as np
import pytest

import hal_core as hal
from hal_core.cli.main import main
from hal_core.contract import Entry, MatmulProblem
from hal_core.contract.toolkit.portable import PortableKernels
from hal_core.testing.conformance import Status, run_conformance

pytestmark = pytest.mark.skipif(
    not shutil.which("cc") and os.environ.get("HAL_REQUIRE_EXTRAS") != "1",
    reason="there is no C compiler",
)


@pytest.fixture
def folder(tmp_path, monkeypatch, install):
    monkeypatch.chdir(tmp_path)
    assert main(["new-plugin", "acme", "--kernels", "c"]) == 0
    install(tmp_path / "hal_acme")
    return tmp_path / "hal_acme"


@pytest.fixture
def device_with(folder, monkeypatch):
    """Makes the device with other settings, and a list of the sources that it compiles."""
    kernels, entries = (importlib.import_module(f"hal_acme.{n}") for n in ("kernels", "entries"))

    def make(**settings):
        def compile_kernel(source, name):
            sources.append(source)
            return kernels.compile_kernel(source, name)

        sources = []
        portable = PortableKernels(kernels.DIALECT, compile_kernel, **settings)
        monkeypatch.setattr(entries, "PORTABLE", portable)
        return hal.device("acme"), sources

    return make


@pytest.mark.long
def test_the_generated_backend_is_short_and_has_every_primitive(folder):
    text = "".join(path.read_text() for path in folder.rglob("*") if path.is_file())
    assert text.count("\n") <= 250
    assert not re.search(r"\w+Problem\b|import numpy", text)
    checks = ["primitives.*.*", "primitives.indices", "primitives.long", "primitives.numbers"]
    checks += ["elementwise.copy", "elementwise.convert", "softmax.special_values"]
    checks += [f"{name}.float16" for name in ("elementwise.*", "softmax.*", "pool.*", "matmul")]
    checks += [f"operations.{name}.float32" for name in ("conv*", "take", "scatter")]
    results = run_conformance("acme", only=checks).results
    assert [result for result in results if result.status is not Status.NATIVE] == []


@pytest.mark.long
def test_the_generated_backend_has_the_8_bit_operations(folder):
    results = run_conformance("acme", only=["operations.*quantize*", "operations.max_pool.*int8"])
    assert {result.status for result in results.results} == {Status.NATIVE, Status.CORE}


def test_float16_is_converted_in_software_as_numpy_does_it(folder):
    device = hal.device("acme")
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(hal.copy(device.tensor(halves), "float32").numpy(), halves)
    high = np.arange(1 << 19, dtype=np.uint32)[:, None] << 13
    near_ties = (high | np.array([0, 1, 0xFFF, 0x1000, 0x1001], np.uint32)).view(np.float32)
    with np.errstate(all="ignore"):
        expected = near_ties.astype(np.float16)
    np.testing.assert_array_equal(hal.copy(device.tensor(near_ties), "float16").numpy(), expected)


def test_new_sizes_numbers_and_storage_types_compile_nothing(device_with):
    device, sources = device_with()
    counts = []
    for rows, length, dtype in ((3, 5, "float32"), (1, 3000, "float16"), (70, 1, "bfloat16")):
        x = device.tensor(np.ones((rows, length), "float32")).astype(dtype)
        shifted = hal.subtract(x, 0.25 * rows)
        np.testing.assert_array_equal(hal.max(shifted, axis=1).numpy(), 1 - 0.25 * rows)
        np.testing.assert_array_equal(hal.matmul(x, x.mT).numpy(), length)
        hal.astype(x, "int8")
        counts.append(len(sources))
    assert counts == [4] * 3


@pytest.mark.parametrize("lockstep", [False, True])
def test_workers_share_long_rows_and_agree_on_the_first_peak(device_with, lockstep):
    device, _ = device_with(lockstep=lockstep)
    random = np.random.default_rng(0)
    x = random.integers(-9, 9, (3, 5003)).astype("float32")
    x[2, [4000, 701]] = np.nan
    images, dy = (random.integers(-3, 4, (5, 2, n, n)).astype("float32") for n in (12, 10))
    windows = np.lib.stride_tricks.sliding_window_view(images, (10, 10), (2, 3))
    rows, powers = device.tensor(x), np.exp(x.astype("float64"))
    for function, arguments, named, expected in [
        *(
            (getattr(hal, name), [rows], {"axis": 1}, getattr(np, name)(x, 1))
            for name in ("sum", "min", "argmax", "argmin")
        ),
        (hal.cumulative_sum, [rows], {"axis": 1}, x.cumsum(1)),
        (hal.softmax, [rows], {}, powers / powers.sum(1, keepdims=True)),
        (hal.matmul, [rows, rows.mT], {}, x @ x.T),
        (
            hal.conv_backward_weights,
            [device.tensor(images), device.tensor(dy), (2, 2, 3, 3)],
            {},
            np.einsum("ncijhw,nohw->ocij", windows, dy),
        ),
    ]:
        assert hal.plan(function, *arguments, **named).entry == "acme:split"
        np.testing.assert_allclose(function(*arguments, **named).numpy(), expected, 1e-5)
    with hal.options(workspace_limit=0):
        assert hal.plan(hal.sum, rows, axis=1).entry == "acme:direct"


def test_a_vendors_picky_entry_comes_first_even_with_copies(folder, monkeypatch):
    entries = importlib.import_module("hal_acme.entries")

    def offer(problem):
        portable = entries.PORTABLE.entries(problem)
        if isinstance(problem, MatmulProblem) and problem.b.is_contiguous:
            return [*portable, Entry(name="own", build=portable[0].build)]
        return portable

    monkeypatch.setattr(entries, "offer", offer)
    x = hal.device("acme").ones((4, 5), "float32")
    assert hal.plan(hal.matmul, x, x.mT).entry.startswith("acme:own+")


def test_a_missing_compiler_is_named(folder, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    x = hal.device("acme").tensor(np.float32([1, 2]))
    assert x[::-1].numpy().tolist() == [2, 1]
    with pytest.raises(hal.UnsupportedError, match=r"'no-such-compiler' cannot be run.*CC"):
        hal.exp(x)
