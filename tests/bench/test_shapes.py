"""A seeded sample of benchdnn's problems, and the script that checks them all."""

import importlib
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

import hal_core as hal
from hal_core.cli.benchmarking.batches import read_suite
from hal_core.cli.benchmarking.operands import expected_results, make_operands
from hal_core.cli.benchmarking.running import Trial
from hal_core.cli.benchmarking.shapes import Pass
from hal_core.contract.reference import TOLERANCE, relative_error

DIRECTIONS = [Pass.FWD_B, Pass.BWD_D, Pass.BWD_W]
MOST_FLOPS, MOST_ELEMENTS = 1e9, 2e6


def sample(folder):
    """Draw from every file that has problems of a modest size, and more from the long sweeps."""
    for file in sorted(folder.glob("shapes_*")):
        chance = random.Random(file.name)
        cases = [
            replace(case, shape=case.shape.with_batch(min(case.shape.x_shape[0], 2)))
            for case in read_suite([f"--batch={file}"]).cases
        ]
        cases = [
            c for c in cases if c.shape.flops < MOST_FLOPS and c.shape.elements < MOST_ELEMENTS
        ]
        for case in chance.sample(cases, min(len(cases), 1 + len(cases) // 300)):
            yield replace(case, layout=chance.choice(["channels_last", "channels_first"]))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("spec", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sample_of_the_shape_files_matches_the_reference(benchdnn, spec, direction):
    cases = [replace(case, direction=direction) for case in sample(benchdnn)]
    assert len(cases) >= 30
    for case in cases:
        operands = make_operands(case)
        trial = Trial(hal.device(spec), case, operands)
        trial.submit()
        error = relative_error(trial.results()[0], expected_results(case, operands)[0])
        assert error <= TOLERANCE["float32"], (case, trial.plan().entry)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "descriptor",
    [
        "ic5oc7iw9ow6kw3sw2pw1dw1",
        "ic6oc3ih8kh3sh2ph1iw7kw2dw2",
        "ic3oc4id5kd2pd3ih4kh1sh3iw6kw3pw1",
        "mb3ic40oc48ih40kh3",
    ],
)
def test_the_projection_agrees_with_the_reference_and_sees_one_wrong_element(
    benchmarks, descriptor, direction
):
    projected_error = importlib.import_module("projection").projected_error
    for case in read_suite([f"--dir={direction}", "--stag=axb,abx", descriptor]).cases:
        operands, chance = make_operands(case), random.Random(0)
        (right,) = expected_results(case, operands)
        assert projected_error(case, operands, right) < 1e-12
        corners = [(0,) * right.ndim, (-1,) * right.ndim]
        for place in corners + [tuple(map(chance.randrange, right.shape)) for _ in range(5)]:
            wrong = right.copy()
            wrong[place] += 0.01 * abs(right).max()
            assert projected_error(case, operands, wrong) > TOLERANCE["float32"]


def check_shapes(benchmarks, *words):
    command = [sys.executable, benchmarks / "check_shapes.py", "--device=cpu", "--workers=1"]
    done = subprocess.run([*command, "--json", *words], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def test_check_shapes_counts_each_file_and_runs_a_repeated_problem_once(benchmarks, write):
    write("shapes_a", "mb64ic2oc4iw8kw3 mb32ic2oc4iw8kw3")
    folder = write("shapes_b", "ic2oc4iw8kw3 ic64oc64ih32kh3").parent
    status, report = check_shapes(benchmarks, folder)
    columns = ("file", "problems", "FWD_B", "BWD_D", "BWD_W", "faulty", "not run", "projected")
    assert [[row[column] for column in columns] for row in report["counts"]] == [
        ["shapes_a", 2, 2, 2, 2, 0, 0, 0],
        ["shapes_b", 2, 2, 2, 2, 0, 0, 1],
        ["all", 4, 4, 4, 4, 0, 0, 1],
    ]
    assert (status, sum(report["entries"].values())) == (0, 2 * 3)


def test_check_shapes_that_is_stopped_gives_its_counts_and_fails(benchmarks, write):
    status, report = check_shapes(benchmarks, "--seconds=0", write("shapes_a", "ic2oc4iw8kw3"))
    assert (status, report["counts"][-1]["not run"]) == (1, 1)
    assert "STOPPED" in report["summary"]
