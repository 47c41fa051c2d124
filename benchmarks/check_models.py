"""Run ONNX files on a device, and compare them with ONNX Runtime. NAME.*.onnx is fed NAME.npz."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
import numpy as np
import zoo

import hal_core as hal
from hal_core.cli.benchmarking.model_check import onnxruntime_session, tolerance
from hal_core.cli.benchmarking.shapes import TYPES
from hal_core.contract.reference import relative_error
from hal_core.integrations.onnx import prepare


def steps_between_attentions(explanation: hal.Explanation) -> list[int]:
    """Return the steps from each fused attention to the next, which are those of one layer."""
    places = [n for n, step in enumerate(explanation.steps) if "attention" in step.operations]
    return [after - before for before, after in itertools.pairwise(places)]


def check(file: Path, device: str, dtype: str | None) -> tuple[bool, str]:
    """Return whether a file gives ONNX Runtime's outputs, twice over, and a line about it."""
    name = file.name.partition(".")[0]
    feeds, began = dict(np.load(file.with_name(f"{name}.npz"))), time.perf_counter()
    prepared = prepare(file, device, dtype=dtype)
    first, seconds = prepared.run(feeds), time.perf_counter() - began
    expected = onnxruntime_session(file, threads=1).run(None, feeds)
    pairs = list(zip([*first, *prepared.run(feeds)], expected * 2, strict=True))
    errors = [relative_error(*pair) for pair in pairs]
    right = all(e <= tolerance(y, dtype) for e, (y, _) in zip(errors, pairs, strict=True))
    explanation = prepared.explain(feeds)
    line = f"{'ok' if right else 'WRONG':<6} error {max(errors):.1e}, {len(explanation)} steps"
    if elsewhere := sum(step.device != str(prepared.device) for step in explanation.steps):
        line += f" ({elsewhere} on the host)"
    if name in zoo.MODELS and zoo.MODELS[name].layers:
        layers = steps_between_attentions(explanation)
        fused = len(layers) + 1 >= zoo.MODELS[name].layers
        line += f", {statistics.median_low(layers)} a layer" if fused else ", attention in pieces"
    return right, f"{line}; first result in {seconds:.1f} s"


def check_apart(file: Path, args: argparse.Namespace) -> bool:
    """Check in a process of its own, so that a crash spares the other files."""
    try:
        right, line = harness.in_new_process(check, file, args.device, TYPES.get(args.dt))
    except Exception as error:
        traceback.print_exception(error.__cause__ or error)
        right, line = False, f"FAILED {type(error).__name__}: {error}"
    print(f"{file.name:<36} {line}", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="files from export.py, or its folder")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dt", choices=("f16", "bf16"), help="compute in half precision")
    parser.add_argument("--jobs", type=int, default=1, help="files to check at once")
    args = parser.parse_args()
    files = [f for p in args.paths for f in (sorted(p.glob("*.onnx")) if p.is_dir() else [p])]
    if not files:
        parser.error("There is no .onnx file there. Make them with export.py.")
    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = list(pool.map(partial(check_apart, args=args), files))
    print(f"{sum(verdicts)} of {len(files)} files match.")
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
