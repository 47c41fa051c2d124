import json
import re

import pytest

from hal_core.cli.main import main
from hal_core.contract import ArgumentError, DeviceNotFoundError
from hal_core.testing.conformance import conformance_test
from hal_core.testing.conformance.catalog import ConformanceError, checks
from hal_core.testing.template import write_plugin


@pytest.fixture
def acme(tmp_path, install):
    folder = write_plugin("acme", tmp_path)
    install(folder)
    return folder


def test_the_json_report_tells_native_from_core_from_unsupported(acme, capsys):
    expected = {
        "copies.fill": "native",
        "softmax.forward.float32": "native",
        "events.wait": "core",
        "graphs.capture": "core",
        "launch.limits": "unsupported",
        "matmul.precision": "unsupported",
    }
    assert main(["conformance", "acme", "--json", *(f"--only={name}" for name in expected)]) == 0
    report = json.loads(capsys.readouterr().out)
    results = {result["name"]: result for result in report["results"]}
    assert {name: result["status"] for name, result in results.items()} == expected
    assert "host_fallback" in results["matmul.precision"]["detail"]
    assert "acme:softmax" in results["softmax.forward.float32"]["detail"]
    assert (report["version"], report["device"], report["passed"]) == (1, "acme:0", True)
    assert report["counts"] == {"native": 2, "core": 2, "unsupported": 2, "failed": 0}


def test_a_failure_gives_status_1_and_the_command_that_repeats_it(acme, capsys):
    with (acme / "hal_acme" / "plugin.py").open("a") as file:
        file.write("\nStream.fill = lambda *args: print('noise on standard output')\n")
    assert main(["conformance", "acme", "--only", "copies.fill", "--seed", "4"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"copies.fill +FAILED\n +after fill", output)
    assert "hal conformance acme:0 --only copies.fill --seed 4" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no backend called 'absent'"),
        ([], "Name the device"),
        (["cpu", "--only", "cnov"], "No check matches 'cnov'"),
        (["cpu", "--timeout", "0"], "above 0"),
        (["cpu", "--seed", "-1"], "0 or more"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, message, capsys):
    assert main(["conformance", *arguments]) == 2
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert message in line
    assert not captured.out


def test_a_pattern_matches_whole_parts_of_a_name(capsys):
    assert main(["conformance", "--list", "--only", "pool.max", "--only", "*.add.float16"]) == 0
    assert capsys.readouterr().out.split() == [
        "elementwise.add.float16",
        *(f"pool.max.{dtype}" for dtype in ("float32", "float16", "bfloat16", "float64")),
        "operations.add.float16",
    ]


def test_under_pytest_an_absent_device_is_an_error_not_a_skip():
    with pytest.raises(DeviceNotFoundError):
        conformance_test("absent")(*checks(["launch.limits"]))


def test_under_pytest_a_lost_capability_fails_if_it_was_declared_native(acme):
    with pytest.raises(pytest.skip.Exception, match="launches no kernels"):
        conformance_test("acme")(*checks(["launch.limits"]))
    with pytest.raises(ConformanceError, match="should be native"):
        conformance_test("acme", native=["launch"])(*checks(["launch.limits"]))


def test_a_misspelt_depth_is_refused(monkeypatch):
    monkeypatch.setenv("HAL_CONFORMANCE_DEPTH", "deep")
    with pytest.raises(ArgumentError, match="quick or thorough"):
        conformance_test("cpu")


@pytest.mark.parametrize(
    "name", ["", "9a", "a-b", "../a", "Acme", "a_", "é", "a\n", "core", "auto"]
)
def test_new_plugin_refuses_a_name_that_could_not_work(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new-plugin", name]) == 2
    assert "must be an identifier" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("occupy", ["mkdir", "touch", "link"])
def test_new_plugin_overwrites_nothing(occupy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    place = tmp_path / "hal_acme"
    place.symlink_to("nowhere") if occupy == "link" else getattr(place, occupy)()
    assert main(["new-plugin", "acme"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [place]
