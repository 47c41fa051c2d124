"""Plugins installed as real distributions, in a folder of the test's own."""

import itertools
import subprocess
import sys
import textwrap
import warnings

import importlib_metadata
import numpy as np
import pytest

import hal_core as hal
from hal_core.discovery.registry import Registry, replace_registry

BACKEND = """
from hal_core.contract import *
from hal_core.runtime.engine.host import HostContext, HostStream

@hookimpl
def hal_plugin():
    return PluginInfo(name={name!r}, contract_version={version}, rank={rank})

@hookimpl
def hal_enumerate_devices():
    return [DeviceInfo(backend={name!r}, index=0, uuid="id-{name}", name="card")]

@hookimpl
def hal_open_device(info):
    return HostContext(info)

@hookimpl
def hal_create_stream(context, priority):
    return HostStream()
"""
_numbers = itertools.count()


def backend(name, *, version=1, rank=50):
    return BACKEND.format(name=name, version=version, rank=rank)


class Site:
    def __init__(self, folder):
        self.folder = folder

    def install(self, package, source, *points):
        module = f"plugin_{next(_numbers)}"
        (self.folder / f"{module}.py").write_text(textwrap.dedent(source))
        info = self.folder / f"{package}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        lines = "".join(f"{point} = {module}\n" for point in points or [package])
        (info / "entry_points.txt").write_text(f"[hal_core]\n{lines}")

    def discover(self, order=list):
        importlib_metadata.MetadataPathFinder.invalidate_caches()
        sys.path_importer_cache.pop(str(self.folder), None)
        found = importlib_metadata.distributions(path=[str(self.folder)])
        replace_registry(Registry(order([p for dist in found for p in dist.entry_points])))
        return {(b.name, b.package): b for b in hal.backends()}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    previous = replace_registry(None)
    yield Site(tmp_path)
    replace_registry(previous)


@pytest.mark.parametrize("fault", ["raise OSError('libcnrt.so')", "raise SystemExit('libcnrt.so')"])
def test_a_broken_plugin_leaves_the_others_working_and_keeps_its_cause(site, fault):
    site.install("broken", fault)
    site.install("good", backend("good"))
    found = site.discover()
    assert not found["broken", "broken"].available
    assert "libcnrt.so" in found["broken", "broken"].reason
    assert (found["good", "good"].available, found["good", "good"].version) == (True, "1.2")
    assert hal.device().tensor([1.0, 2.0]).numpy().tolist() == [1, 2]
    with pytest.raises(hal.PluginError, match=r"libcnrt\.so") as raised:
        hal.device("broken")
    assert isinstance(raised.value.__cause__, OSError | SystemExit)


def test_a_failed_enumeration_makes_only_that_backend_unavailable(site):
    site.install("bad", backend("bad").replace("    return [DeviceInfo", "    1 / 0; [DeviceInfo"))
    site.install("good", backend("good", rank=1))
    assert "ZeroDivisionError" in site.discover()["bad", "bad"].reason
    assert [str(device) for device in hal.devices()] == ["good:0"]
    with pytest.raises(hal.DeviceNotFoundError, match="ZeroDivisionError"):
        hal.device("bad")


def test_one_module_under_two_names_is_registered_once(site):
    site.install("twice", backend("card"), "card", "alias")
    assert [(b.name, b.available) for b in site.discover().values()] == [("card", True)]


@pytest.mark.parametrize("order", [list, lambda points: points[::-1]])
def test_two_packages_with_one_name_are_both_reported_and_neither_is_used(site, order):
    site.install("first", backend("cuda"), "cuda")
    site.install("second", backend("cuda"), "cuda")
    found = site.discover(order)
    assert [b.available for b in found.values()] == [False, False]
    with pytest.raises(hal.PluginError, match="first and second"):
        hal.device("cuda")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("context, priority)", "context, priority=0)", "'priority'.*default"),
        ("context, priority)", "context, *, priority)", "'priority' keyword-only"),
        ("context, priority)", "context, urgency)", "urgency"),
        ("hal_create_stream", "hal_create_streem", "did you mean hal_create_stream"),
        ("@hookimpl\ndef hal_open", "def hal_open", "not marked with @hookimpl"),
        ("@hookimpl\ndef hal_open_device", "def unused", "lacks hal_open_device"),
        ("contract_version=1", "contract_version=99", "upgrade hal-core"),
        ("PluginInfo(name='odd'", "PluginInfo(name='Odd:1'", "lower-case identifier"),
        ("return PluginInfo(", "return dict(", "not a PluginInfo"),
        ("index=0", "index=3", "odd:3 where odd:0 belongs"),
    ],
)
def test_a_malformed_plugin_is_set_aside_with_the_reason(site, old, new, reason):
    site.install("odd", backend("odd").replace(old, new))
    assert not site.discover()["odd", "odd"].available
    with pytest.raises(hal.DeviceNotFoundError, match=reason):
        hal.device("odd")


@pytest.mark.parametrize("order", [list, lambda points: points[::-1]])
def test_the_ranking_does_not_depend_on_the_order_of_installation(site, order):
    for name, rank in [("amlu", 90), ("zcuda", 100), ("tie_b", 95), ("tie_a", 95)]:
        site.install(name, backend(name, rank=rank))
    site.install("proc", backend("proc", rank=999).replace('"card"', '"x", is_accelerator=False'))
    site.discover(order)
    assert [d.info.backend for d in hal.devices()] == ["zcuda", "tie_a", "tie_b", "amlu", "proc"]
    assert str(hal.device()) == str(hal.device(0)) == "zcuda:0"


def test_a_disabled_plugin_is_not_even_imported(site, monkeypatch):
    site.install("noisy", "raise AssertionError('imported')")
    monkeypatch.setenv("HAL_DISABLE_PLUGINS", "other, NOISY")
    assert site.discover()["noisy", "noisy"].reason == "disabled by HAL_DISABLE_PLUGINS"


def test_the_core_alone_says_which_plugin_to_install(site):
    site.discover()
    assert hal.devices() == []
    with pytest.raises(hal.DeviceNotFoundError, match="plugins/hal_cpu"):
        hal.device()
    with pytest.raises(hal.UnsupportedError, match="plugins/hal_cpu"):
        hal.softmax(np.ones(3))


def test_a_backend_with_four_hooks_runs_operations_through_the_host(site):
    site.install("tiny", backend("tiny"))
    site.discover()
    dev = hal.device()
    x = dev.tensor(np.arange(12.0).reshape(3, 4))
    with pytest.raises(hal.UnsupportedError, match="host_fallback"):
        hal.add(x, x)
    stream = dev.stream(profiling=True)
    with hal.options(host_fallback=True), warnings.catch_warnings(record=True) as caught, stream:
        warnings.simplefilter("always")
        results = [hal.add(x[:rows, ::-2], 1).numpy().tolist() for rows in (1, 2)]
        with pytest.raises(hal.CaptureError), stream.capture():
            hal.add(x, 1)
    assert results == [[[4, 2]], [[4, 2], [8, 6]]]
    assert [str(warning.message).count("on the host") for warning in caught] == [1]
    assert [record.entry for record in stream.profile()] == ["host:reference"] * 2
    assert dev.priority_range == hal.PriorityRange(least=0, greatest=0, default=0)


def test_importing_runs_no_discovery_and_discovery_loads_no_vendor_stack():
    program = """
        import sys, hal_core
        assert "hal_core.discovery.registry" not in sys.modules
        from hal_core.discovery.registry import registry
        assert {"cpu", "cuda"} <= {plugin.name for plugin in registry().plugins}
        heavy = {"numpy", "cupy", "llvmlite", "pynvml", "pyopencl", "torch"}
        print(sorted(heavy & set(sys.modules)))
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert output.strip() == "[]"
