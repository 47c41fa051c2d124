import os
import subprocess
import sys
import types
import warnings

import pytest

from hal_core.cli.main import main
from hal_core.cli.output import print_table
from hal_core.contract import BackendError, HalWarning

DESIGNED = ["devices", "doctor", "leases", "cache", "run", "bench", "conformance", "new-plugin"]


@pytest.fixture
def command(monkeypatch):
    """Replace `hal leases` with a function."""

    def install(run):
        module = types.SimpleNamespace(add_arguments=lambda parser: None, run=run)
        monkeypatch.setitem(sys.modules, "hal_core.cli.leases", module)

    return install


@pytest.mark.parametrize("name", DESIGNED)
def test_every_command_is_listed_and_has_help(capsys, name):
    assert main([]) == 0
    assert f"\n  {name} " in capsys.readouterr().out
    assert main([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: hal {name}")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["devcies"], "Did you mean 'devices'?"),
        (["--json"], "no command '--json'"),
        (["devices", "--jsno"], "--jsno"),
        (["devices", "--backend", "smi"], "'smi'"),
        (["run"], "no command to run"),
        (["run", "--"], "no command to run"),
        (["run", "--count", "two", "--", "true"], "'two'"),
        (["run", "--count", "0", "--", "true"], "count is 0"),
        (["run", "--count", "3", "--timeout", "inf", "--", "true"], "3 devices"),
        (["run", "--cuont", "2", "--", "true"], "--cuont"),
        (["run", "--min-memory", "8GiG", "--", "true"], "--min-memory is '8GiG'"),
        (["run", "--prefer", "fast", "--", "true"], "'fast'"),
        (["run", "--backend", "simm", "--", "true"], "Did you mean 'sim'?"),
        (["run", "--exclude", "sim;0", "--", "true"], "'sim;0'"),
        (["run", "--timeout", "soon", "--", "true"], "--timeout is 'soon'"),
        (["run", "--timeout", "-1", "--", "true"], "--timeout is '-1'"),
        (["run", "--", "no-such-program"], "'no-such-program' was not found"),
        (["run", "--", __file__], "cannot be run"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(hal_sim, capsys, argv, cause):
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_errors_and_warnings_of_several_lines_become_one_inert_line(command, capsys):
    def run(args):
        warnings.simplefilter("always")
        warnings.warn("first\n  second", HalWarning, stacklevel=1)
        raise BackendError("third\nfourth\x1b[0m")

    command(run)
    assert main(["leases"]) == 2
    assert capsys.readouterr().err == (
        "hal: warning: first second\nhal: error: third fourth\\x1b[0m\n"
    )


def test_ctrl_c_is_quiet(command, capsys):
    def run(args):
        raise KeyboardInterrupt

    command(run)
    assert (main(["leases"]), *capsys.readouterr()) == (130, "", "")


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [sys.executable, "-m", "hal_core", "--help"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_the_light_commands_load_neither_numpy_nor_the_runtime(hal_sim, tmp_path):
    code = """
import sys
from hal_core.cli.main import main
statuses = [main(argv.split()) for argv in ("devices", "leases", "run -- true", "doctor")]
heavy = {"numpy", "rich", "hal_core.runtime", "hal_core.ops", "hal_core.testing.sim.context"}
print(statuses, heavy.intersection(sys.modules), file=sys.stderr)
"""
    # `hal doctor` asks each vendor's plugin for its libraries, which may load anything.
    settings = {**os.environ, "HAL_DISABLE_PLUGINS": "cuda,mlu,opencl"}
    with open(tmp_path / "stderr", "w") as file:  # `hal run` lets go of pipes.
        subprocess.run(
            [sys.executable, "-c", code], env=settings, stdout=subprocess.PIPE, stderr=file
        )
    assert (tmp_path / "stderr").read_text() == "[0, 0, 0, 0] set()\n"


def test_a_table_is_aligned_and_shows_what_is_unknown(capsys):
    print_table(["A", "BB", "C"], [["long", None, 0], ["x\ty", "z", ""]])
    assert capsys.readouterr().out == "A     BB  C\nlong  -   0\nx\\ty  z\n"
