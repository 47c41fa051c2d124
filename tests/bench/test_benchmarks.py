"""The benchmarks' harness. Nothing here depends on a timing."""

import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import BrokenExecutor

import pytest


@pytest.fixture
def harness(benchmarks):
    return importlib.import_module("harness")


@pytest.mark.parametrize(
    ("facts", "ratio", "verdict"),
    [
        ({"at_least": 4}, 4, "met"),
        ({"at_least": 5}, 4, "short"),
        ({"at_most": 0.25}, 0.25, "met"),
        ({"at_most": 0.2}, 0.25, "short"),
        ({"at_least": 4, "right": False}, 4, "WRONG"),
    ],
)
def test_a_row_is_judged_in_the_direction_of_its_target(harness, facts, ratio, verdict):
    row = harness.Row(name="row", ours=1, peer=4, peer_name="peer", **facts)
    assert (row.ratio, row.verdict) == (ratio, verdict)


@pytest.mark.parametrize(("chosen", "status"), [("good", 0), ("wrong", 1), ("broken", 1), ("*", 1)])
def test_a_wrong_or_broken_row_gives_status_1_and_spares_the_others(
    harness, monkeypatch, capsys, chosen, status
):
    def row(error):
        figures = {"name": str(error), "ours": 1, "peer": 2, "peer_name": "peer"}
        return lambda: [harness.Row(**figures, **harness.checked(error, "float32"))]

    rows = {"broken": lambda: 1 / 0, "wrong": row(float("nan")), "good": row(1e-6)}
    monkeypatch.setattr(sys, "argv", ["benchmark", "--device=cpu", "--json", chosen])
    assert harness.main(harness.make_parser(None), lambda bench: rows) == status
    names = [row["name"] for row in json.loads(capsys.readouterr().out)["rows"]]
    assert ("1e-06" in names) == (chosen in ("good", "*"))


def test_samples_are_taken_in_rotating_turns_and_give_medians(harness):
    bench = harness.Bench(harness.make_parser(None).parse_args(["--device=cpu", "--rounds=3"]))
    order, values = [], {"a": [1, 100, 2], "b": [7, 5, 6]}
    samplers = [lambda name=name: order.append(name) or values[name].pop() for name in values]
    assert bench.medians(*samplers) == [2, 6]
    assert "".join(order) == "abbaab"


@pytest.mark.long
def test_a_case_whose_process_dies_spares_the_others(harness, write, monkeypatch):
    program = """
import os

def set_up(bench, status):
    if status:
        os._exit(status)
    return lambda: [os.environ["HAL_CACHE_DIR"]]
"""
    monkeypatch.syspath_prepend(write("dying_case.py", program).parent)
    for variable in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        monkeypatch.setenv(variable, "1")
    bench = harness.Bench(harness.make_parser(None).parse_args(["--device=cpu"]))
    set_up, cases = importlib.import_module("dying_case").set_up, {"dies": [3], "lives": [0]}
    rows = harness.in_own_processes(bench, set_up, cases, together=True, cold=True)
    with pytest.raises(BrokenExecutor):
        rows["dies"]()
    (cache,) = rows["lives"]()
    assert cache != os.environ["HAL_CACHE_DIR"]


def test_a_whole_network_agrees_with_onnx_runtime(benchmarks):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    words = "mobilenet_v2-1", "--device=cpu", "--smoke", "--no-tune", "--json"
    out = subprocess.check_output([sys.executable, benchmarks / "networks.py", *words])
    (row,) = json.loads(out)["rows"]
    assert 0 < row["error"] < 1e-4
