"""Check every problem of benchdnn's batch files on a device, in all its directions."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

from projection import is_projected, judge

import hal_core as hal
from hal_core.cli.benchmarking.batches import read_suite
from hal_core.cli.benchmarking.descriptors import format_descriptor
from hal_core.cli.benchmarking.operands import make_operands, tolerance_of
from hal_core.cli.benchmarking.running import Trial
from hal_core.cli.benchmarking.settings import parse_dtype
from hal_core.cli.benchmarking.shapes import Case, Pass
from hal_core.cli.output import print_table

DIRECTIONS = (Pass.FWD_B, Pass.BWD_D, Pass.BWD_W)
_LARGE_ELEMENTS = 1 << 24
_MOST_FAULTS_SHOWN = 30


@dataclass(frozen=True)
class Outcome:
    """What came of one problem in one direction."""

    entry: str | None = None
    error: float | None = None
    fault: str | None = None


Outcomes = dict[Case, list[Outcome]]


def check(spec: str, case: Case) -> list[Outcome]:
    """Run a problem in each direction; called in a worker process."""
    device = hal.device(spec)
    outcomes = []
    for direction in DIRECTIONS[: 1 if case.is_quantized else 3]:
        try:
            outcomes.append(_check_direction(device, replace(case, direction=direction)))
        except hal.DeviceLostError as error:
            # All that this worker ran from now on would fail for a fault that is not its own.
            print(f"{case.name} {direction}: {error}", file=sys.stderr, flush=True)
            os._exit(1)
        except Exception as error:
            outcomes.append(Outcome(fault=f"{type(error).__name__}: {error}"))
        if case.shape.elements > _LARGE_ELEMENTS:
            device.empty_cache()
    return outcomes


def _check_direction(device: hal.Device, case: Case) -> Outcome:
    operands = make_operands(case)
    trial = Trial(device, case, operands)
    trial.submit()
    entry, error = trial.plan().entry, judge(case, operands, trial.results()[0])
    right = error <= tolerance_of(case)
    return Outcome(entry, error, None if right else f"{entry} is wrong by {error:.1e}")


def read_problems(file: Path, args: argparse.Namespace) -> list[Case]:
    """Return a file's problems at the small batch, named so that equal ones are equal."""
    shapes = [case.shape for case in read_suite([f"--batch={file}"]).cases]
    shapes = [shape.with_batch(min(shape.x_shape[0], args.mb)) for shape in shapes]
    how = {"dtype": parse_dtype(args.dt), "layout": args.layout}
    if not how["dtype"]:
        raise hal.ArgumentError(f"--dt={args.dt} is not convolved; see `hal bench --help`")
    return [Case(name=format_descriptor(shape), shape=shape, **how) for shape in shapes]


def check_all(cases: Iterable[Case], args: argparse.Namespace, outcomes: Outcomes) -> str | None:
    """Fill `outcomes` as far as time allows, and return why that stopped early, if it did."""
    threads = str(max(1, _cores() // args.workers))
    for name in ("HAL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ.setdefault(name, threads)
    spawn, ignore_ctrl_c = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_IGN)
    pool = ProcessPoolExecutor(args.workers, spawn, signal.signal, ignore_ctrl_c)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        futures = {pool.submit(check, args.device, case): case for case in cases}
        for future in as_completed(futures, args.seconds):
            outcomes[futures[future]] = future.result()
            if len(outcomes) % 500 == 0:
                print(f"{len(outcomes)} of {len(futures)}", file=sys.stderr, flush=True)
    except (TimeoutError, KeyboardInterrupt, BrokenProcessPool) as stop:
        reasons = {TimeoutError: "time ran out", KeyboardInterrupt: "it was interrupted"}
        return reasons.get(type(stop), "a worker died")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends it twice
        for worker in multiprocessing.active_children():
            worker.kill()
        pool.shutdown()
    return None


def count(name: str, cases: list[Case], outcomes: Outcomes) -> dict[str, object]:
    """Count a file's problems: how many are right in each direction, and how many are not."""
    done = [outcomes[case] for case in cases if case in outcomes]
    errors = [o.error for three in done for o in three if o.error is not None]
    return {
        "file": name,
        "problems": len(cases),
        **{
            str(d): sum(not o.fault for t in done for o in t[i : i + 1])
            for i, d in enumerate(DIRECTIONS)
        },
        "faulty": sum(any(o.fault for o in three) for three in done),
        "not run": len(cases) - len(done),
        "projected": sum(is_projected(case) for case in cases),
        "worst error": f"{max(errors):.1e}" if errors else None,
    }


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="batch files, or folders of shapes_*")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--mb", type=int, default=2, help="the largest batch (default: 2)")
    parser.add_argument("--dt", default="f32", help="as for `hal bench`: f16, u8:s8:s32...")
    parser.add_argument(
        "--layout", default="channels_last", choices=["channels_last", "channels_first"]
    )
    parser.add_argument("--workers", type=int, default=_cores(), help="default: one a core")
    parser.add_argument("--seconds", type=float, help="stop then, and print the counts so far")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.mb, args.workers) < 1:
        parser.error("--mb and --workers must be at least 1")
    files = [f for p in args.paths for f in (sorted(p.glob("shapes_*")) if p.is_dir() else [p])]
    try:
        device = hal.device(args.device)
        problems = {file: read_problems(file, args) for file in files}
    except hal.HalError as error:
        parser.error(str(error))
    everything = [case for cases in problems.values() for case in cases]
    if not everything:
        parser.error("these paths hold no problem")
    # Shuffled, so that the huge ones do not all want memory at once and a partial run is fair.
    distinct = list(dict.fromkeys(everything))
    random.Random(0).shuffle(distinct)
    largest = max(distinct, key=lambda case: case.shape.elements)
    distinct.sort(key=lambda case: case is not largest)  # It must not be what all wait for.
    outcomes: Outcomes = {}
    began = time.perf_counter()
    stopped = check_all(distinct, args, outcomes)
    counts = [count(file.name, cases, outcomes) for file, cases in problems.items()]
    counts.append(count("all", everything, outcomes))
    faults = [
        f"{case.name} {direction}: {outcome.fault}"
        for case, three in outcomes.items()
        for direction, outcome in zip(DIRECTIONS, three, strict=False)
        if outcome.fault
    ]
    entries = Counter(o.entry for three in outcomes.values() for o in three if o.entry)
    summary = (
        f"{device} ({device.info.name}), {args.dt}, {args.layout}, batch at most {args.mb}:"
        f" {len(outcomes)} of {len(distinct)} distinct problems in"
        f" {time.perf_counter() - began:.0f} s" + (f"; STOPPED: {stopped}." if stopped else ".")
    )
    if args.json:
        report = {"summary": summary, "counts": counts, "entries": entries, "faults": faults}
        print(json.dumps({"version": 1, **report}, indent=1))
    else:
        print(*faults[:_MOST_FAULTS_SHOWN], sep="\n", end="\n" * bool(faults))
        print("Entries:", ", ".join(f"{name} {n}" for name, n in entries.most_common(12)))
        print_table(list(counts[0]), [list(row.values()) for row in counts])
        print(summary)
    return int(bool(faults or stopped))


if __name__ == "__main__":
    sys.exit(main())
