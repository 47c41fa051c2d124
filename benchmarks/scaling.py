"""ResNet-50's layers at ten times the batch. The peer is our own run at the smaller batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from dataclasses import replace

import harness
from harness import Bench, Contender, Row
from projection import judge

import hal_core as hal
from hal_core.cli.benchmarking.networks import distinct_layers
from hal_core.cli.benchmarking.operands import make_operands
from hal_core.cli.benchmarking.running import Trial
from hal_core.cli.benchmarking.shapes import Case, Pass

GROWTH = 10
ABOUT_AS_MUCH = 11
DIRECTIONS = {"forward": Pass.FWD_B, "backward-data": Pass.BWD_D, "backward-weights": Pass.BWD_W}


def prepare(bench: Bench, case: Case) -> tuple[Contender, int, int, float]:
    """Return the work, all the bytes that it takes, those of its workspace, and its error."""
    device, operands = bench.device, make_operands(case)
    bench.wait()
    device.empty_cache()
    before = device.memory_stats().reserved
    with bench.stream:
        trial = Trial(device, case, operands)
        trial.submit()
        bench.wait()
        memory, workspace = device.memory_stats().reserved - before, trial.plan().workspace_bytes
    work = bench.ours(trial.submit)
    return work, memory, workspace, judge(case, operands, trial.results()[0])


def compare(bench: Bench, name: str) -> Iterator[Row]:
    batch = 1 if bench.smoke else 8 if bench.on_gpu else 2
    seconds, memories, workspaces, errors = [], [], [], []
    for layer in distinct_layers("resnet50")[:: 8 if bench.smoke else 1]:
        layer = replace(layer, direction=DIRECTIONS[name], dtype=bench.dtype, activation=None)
        cases = [replace(layer, shape=layer.shape.with_batch(n)) for n in (GROWTH * batch, batch)]
        with hal.options(tune=False):  # tuning's own scratch is not the operation's
            work, memory, workspace, error = zip(*(prepare(bench, c) for c in cases), strict=True)
            seconds.append(bench.race(*work))
        del work
        memories.append(memory)
        workspaces.append(workspace)
        errors += error
    shared = {"peer_name": f"batch {batch}", **harness.checked(max(errors), bench.dtype)}
    for what, pairs, unit in [("time", seconds, "s"), ("memory", memories, "B")]:
        large, small = map(sum, zip(*pairs, strict=True))
        note = (
            f"in total; the worst layer grows {max(a / max(b, 1e-9) for a, b in pairs):.1f} times"
        )
        figures = {"ours": large, "peer": small, "unit": unit, "note": note}
        yield Row(name=f"{name}, {what}", at_most=ABOUT_AS_MUCH, **figures, **shared)
    if not bench.on_gpu:
        large, small = max(workspaces, key=lambda pair: (pair[0] - pair[1], pair[0]))
        figures = {"ours": large, "peer": small, "unit": "B", "note": "where it grows most"}
        yield Row(name=f"{name}, workspace", at_most=1, **figures, **shared)


def rows(bench: Bench) -> harness.Rows:
    return {name: functools.partial(compare, bench, name) for name in DIRECTIONS}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
