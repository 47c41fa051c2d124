import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from hal_core.cli.main import main

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def benchdnn():
    """The folder of oneDNN's batch files, which are not part of this project."""
    folder = Path(os.environ.get("HAL_TEST_BENCHDNN") or ROOT.parent / "shared/data/benchdnn")
    if not folder.is_dir():
        pytest.skip(f"benchdnn's batch files are not in {folder}; set HAL_TEST_BENCHDNN")
    return folder


@pytest.fixture
def bench(capsys):
    """Run `hal bench` in this process."""

    def run(*words):
        status = main(["bench", *map(str, words)])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def listed(bench):
    """Return what `hal bench --list --json` prints."""

    def run(*words):
        done = bench("--list", "--json", *words)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def refusal(bench):
    """Return the one line with which `hal bench` refuses."""

    def run(*words):
        done = bench(*words)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1), done
        return done.err

    return run


@pytest.fixture
def write(tmp_path):
    """Write a file, byte for byte, and return its path."""

    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run


@pytest.fixture
def benchmarks(monkeypatch):
    """Make the modules of benchmarks/ importable, and return that folder."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return ROOT / "benchmarks"
