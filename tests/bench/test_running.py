import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import hal_core as hal
from hal_core.cli.benchmarking import running

SMALL = 'g2ic4oc6ih7kh3sh2ph1n"small"'
DIRECTIONS = ["FWD_B", "FWD_D", "FWD_I", "BWD_D", "BWD_W", "BWD_WB"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def results(done):
    assert done.status == 0, done
    return json.loads(done.out)["results"]


@pytest.mark.parametrize("device", DEVICES)
def test_every_direction_is_checked_and_timed_in_both_layouts(bench, device):
    options = f"--dir={','.join(DIRECTIONS)}", "--stag=axb,abx"
    rows = results(bench("--device", device, "--check", "--json", *options, SMALL))
    assert [row["direction"] for row in rows[::2]] == DIRECTIONS
    for row in rows:
        assert (row["status"], row["entry"].partition(":")[0]) == ("ok", device)
        assert 0 < row["error"] < 1e-4
        assert row["gflops"] * 1e9 * row["seconds"] == pytest.approx(2 * (2 * 6 * 4 * 4) * (2 * 9))


@pytest.mark.parametrize("device", DEVICES)
def test_each_type_has_the_error_of_its_own_precision(bench, device):
    options = "--dt=f64,f32,f16,bf16", "--stream-kind=out_of_order"
    rows = results(bench("--device", device, "--check", "--json", *options, SMALL))
    errors = [row["error"] for row in rows]
    assert errors[0] < 1e-12 < errors[1] < 1e-5 < errors[2] < 1e-3 < errors[3] < 2e-2


@pytest.mark.parametrize("device", DEVICES)
def test_integer_types_run_forward_and_their_sums_are_exact(bench, device):
    options = "--dt=u8:s8:s32,s8:u8:f32,u8:s8:u8,s8", "--dir=FWD_B,BWD_D"
    rows = results(bench("--device", device, "--check", "--json", *options, SMALL))
    assert {row["dtype"]: row["status"] for row in rows} == dict.fromkeys(
        ["uint8:int8:int32", "int8:uint8:float32", "uint8:int8:uint8", "int8:int8:int8"], "ok"
    )
    assert (len(rows), rows[0]["error"]) == (4, 0)


def test_problems_run_on_a_stream_of_the_kind_asked_for(bench, monkeypatch):
    flags, run_case = [], running.run_case

    def spy(device, stream, case, *, check):
        flags.append(stream.flags)
        return run_case(device, stream, case, check=check)

    monkeypatch.setattr(running, "run_case", spy)
    rows = results(bench("--device=cpu", "--json", SMALL, "--stream-kind=out_of_order", SMALL))
    assert flags == [1, 2]
    assert [(row["status"], row["error"]) for row in rows] == [("unchecked", None)] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("network", "layers"), [("resnet50", 53), ("mobilenet_v2", 52)])
def test_a_network_is_checked_without_being_asked(bench, device, network, layers):
    done = bench(network, "--device", device)
    assert (done.status, done.err) == (0, "")
    _, headings, *rows, total, summary = done.out.splitlines()
    assert headings.split()[-4:] == ["entry", "time", "GFLOP/s", "error"]
    assert all(0 < float(row.split()[-1]) < 1e-4 for row in rows)
    assert f"{layers} layers take" in total
    assert summary == f"{len(rows)} problems run, {len(rows)} checked, 0 wrong."


@pytest.mark.parametrize("damage", [0.01, np.nan])
@pytest.mark.parametrize("output", [0, 1])
def test_one_wrong_element_gives_status_1(bench, monkeypatch, damage, output):
    honest = running.Trial.results

    def damaged(trial):
        arrays = honest(trial)
        arrays[output][(0,) * arrays[output].ndim] += damage
        return arrays

    monkeypatch.setattr(running.Trial, "results", damaged)
    words = "--device=cpu", "--check", "--dir=BWD_WB", SMALL
    done = bench(*words)
    assert (done.status, "WRONG" in done.out, "1 wrong" in done.out) == (1, True, True)
    report = json.loads(bench("--json", *words).out, parse_constant=pytest.fail)
    assert report["results"][0]["status"] == "wrong"


def test_an_output_that_nothing_wrote_is_wrong(bench, monkeypatch):
    monkeypatch.setattr(running, "_time", lambda stream, trial: 1.0)
    assert bench("--device=cpu", "--check", SMALL).status == 1


def test_a_problem_that_cannot_run_is_reported_and_gives_status_1(bench):
    with hal.options(entry="cpu:absent"):
        done = bench("--device=cpu", SMALL, SMALL)
    assert done.status == 1
    assert "small (FWD_B) failed: " in done.out
    assert "0 problems run, not checked, 2 failed." in done.out


@pytest.mark.parametrize("huge", ["mb100000ic4096oc4096ih4096kh3", "ic1oc1id1kd1sd99999pd99999"])
def test_a_problem_too_large_for_memory_is_refused_before_any_runs(refusal, monkeypatch, huge):
    monkeypatch.setattr(running, "run_case", lambda *args, **named: pytest.fail("it ran"))
    assert f"{huge} is too large: it needs" in refusal("--device=cpu", "--check", SMALL, huge)


def test_listing_needs_neither_a_device_nor_memory(listed):
    (problem,) = listed("--device=absent", "mb100000ic4096oc4096ih4096kh3")
    assert problem["x_shape"] == [100000, 4096, 4096, 4096]


def test_an_unknown_device_is_refused(refusal):
    assert "Did you mean 'cpu'?" in refusal("--device=cpuu", SMALL)


def test_a_terminal_gets_a_progress_bar_and_the_json_stays_clean():
    program = "import sys; from hal_core.cli.main import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        program,
        "bench",
        "--device=cpu",
        "--json",
        "ic2oc2iw4kw1n[/b]",
    ]
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    out = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env=environment).stdout
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16).decode(errors="replace")
    assert json.loads(out)["results"][0]["name"] == "[/b]"
    assert "0/1" in shown
    assert "[/b]" in shown
