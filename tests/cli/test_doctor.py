import json
import types

import pytest

from hal_core.cli.main import main
from hal_core.contract import BackendUnavailableError, LibraryInfo, PluginInfo, hookimpl
from hal_core.discovery.registry import Registry, replace_registry


class Acme:
    @hookimpl
    def hal_plugin(self):
        return PluginInfo(name="acme", contract_version=1, notice="Never run on a card.")

    @hookimpl
    def hal_enumerate_devices(self):
        raise BackendUnavailableError("the driver is missing", fix="Install the driver.")

    @hookimpl
    def hal_libraries(self):
        return [
            LibraryInfo(name="acmert", version="3.1", path="/opt/acme/libacmert.so"),
            LibraryInfo(name="acmednn", problem="Install acmednn."),
        ]

    @hookimpl
    def hal_open_device(self):
        raise AssertionError

    @hookimpl
    def hal_create_stream(self):
        raise AssertionError


def fail_to_import():
    raise OSError("libother.so is damaged")


@pytest.fixture
def ailing_plugins():
    def point(name, load):
        metadata = f"Name: hal-{name}\nVersion: 2.0\n\nVersion: 1 is what its README mentions."
        dist = types.SimpleNamespace(read_text={"METADATA": metadata}.get)
        return types.SimpleNamespace(name=name, value=name, dist=dist, load=load)

    before = replace_registry(Registry([point("acme", Acme), point("other", fail_to_import)]))
    yield
    replace_registry(before)


def test_each_plugin_has_its_version_libraries_reason_and_fix(ailing_plugins, capsys):
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:13] == [
        "acme (hal-acme 2.0): unavailable",
        "reason: the driver is missing",
        "fix: Install the driver.",
        "note: Never run on a card.",
        "library: acmert 3.1 /opt/acme/libacmert.so",
        "library: acmednn not found",
        "problem: Install acmednn.",
        "",
        "other (hal-other 2.0): unavailable",
        "reason: OSError: libother.so is damaged",
        "fix: Upgrade, reinstall or uninstall hal-other.",
    ]


def test_bad_settings_are_diagnosed(hal_sim, capsys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_LOCK_DIR", f"{__file__}/locks")
        patch.setenv("HAL_DEVICE", "smi:0")
        patch.setenv("HAL_SIM_VISIBLE_DEVICES", "9")
        assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    sim = report["plugins"][0]
    assert (sim["name"], sim["simulated"], sim["available"]) == ("sim", True, False)
    assert "Unset HAL_SIM_VISIBLE_DEVICES" in sim["fix"]
    assert "Not a directory" in report["lock_directory"]["problem"]
    assert "HAL_DEVICE=smi:0" in report["auto"]["problem"]
    assert report["settings"]["HAL_SIM_VISIBLE_DEVICES"] == "9"
