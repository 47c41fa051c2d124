"""Tuning is remembered: a second process plans ResNet-50's layers without timing anything."""

from __future__ import annotations

import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import harness
from harness import Bench, Row
from projection import judge

import hal_core as hal
from hal_core.cli.benchmarking.networks import distinct_layers
from hal_core.cli.benchmarking.operands import make_operands
from hal_core.cli.benchmarking.running import Trial
from hal_core.cli.benchmarking.shapes import Case


class Planning(NamedTuple):
    seconds: float
    timed: int
    entries: list[str]
    error: float


def plan_all(spec: str, cases: list[Case], cache: str) -> Planning:
    """Plan each case with tuning on, and check its result; called in a new process."""
    os.environ["HAL_CACHE_DIR"] = cache
    device, seconds, plans, errors = hal.device(spec), 0.0, [], []
    for case in cases:
        operands = make_operands(case)
        with hal.options(tune=True):
            trial = Trial(device, case, operands)
            began = time.perf_counter()
            plans.append(trial.plan())
            seconds += time.perf_counter() - began
            trial.submit()
        errors.append(judge(case, operands, trial.results()[0]))
    timed = sum(c.seconds is not None for plan in plans for c in plan.candidates)
    return Planning(seconds, timed, [plan.entry for plan in plans], max(errors))


def compare(bench: Bench) -> Iterator[Row]:
    layers = distinct_layers("resnet50")[:: 7 if bench.smoke else 1]
    cases = [replace(layer, dtype=bench.dtype) for layer in layers]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        cold, warm = (
            pool.submit(plan_all, str(bench.device), cases, cache).result() for _ in range(2)
        )
    error, same = max(cold.error, warm.error), cold.entries == warm.entries
    yield Row(
        name=f"planning {len(cases)} layers with a warm cache",
        ours=warm.seconds,
        peer=cold.seconds,
        peer_name="an empty cache",
        error=error,
        right=error <= harness.TOLERANCE[bench.dtype] and same and cold.timed > warm.timed == 0,
        note=f"candidates timed: {cold.timed} cold, {warm.timed} warm;"
        f" {'the same' if same else 'OTHER'} entries chosen",
    )


def rows(bench: Bench) -> harness.Rows:
    return {"warm-cache": functools.partial(compare, bench)}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
