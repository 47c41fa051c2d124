"""Runs, checks, times and profiles an ONNX model, through the public API."""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import hal_core as hal
from hal_core.cli.benchmarking.feeds import make_feeds, read_feeds
from hal_core.cli.benchmarking.model_check import reference_outputs, tolerance
from hal_core.cli.benchmarking.progress import progress
from hal_core.cli.benchmarking.running import settle
from hal_core.contract.reference import Array, relative_error

_SECONDS = 1.0
_MOST_RUNS = 200
_PROFILES = 3


def measure(options: argparse.Namespace) -> tuple[dict[str, Any], list[hal.ProfileRecord]]:
    """Return the report, as `--json` prints it, and the profile if one is asked for."""
    try:
        from hal_core.integrations.onnx import prepare
    except ModuleNotFoundError as missing:
        raise hal.UnsupportedError(f"Cannot run {options.model}: {missing}") from None
    device, profiled = hal.device(options.device), bool(options.profile or options.trace)
    with progress(3 + options.check + profiled) as begin, hal.options(tune=options.tune):
        begin("reading the model")
        prepare_seconds, prepared = _timed(lambda: prepare(options.model, device, dtype=options.dt))
        if options.inputs:
            feeds = read_feeds(options.inputs, prepared.inputs)
        else:
            feeds = make_feeds(prepared.inputs, options.shape)
        begin("compiling, for the first run")
        first_seconds, results = _timed(lambda: prepared.run(feeds))
        outputs = [_describe(y.name, x) for y, x in zip(prepared.outputs, results, strict=True)]
        reference, errors = None, [math.nan] * len(outputs)
        if options.check:
            begin("checking")
            reference, expected = reference_outputs(options.model, feeds)
            errors = list(map(relative_error, results, expected))
            settle()
        for output, result, error in zip(outputs, results, errors, strict=True):
            output["error"] = error if math.isfinite(error) else None
            output["status"] = _status(reference, error <= tolerance(result, options.dt))
        begin("timing")
        samples: list[float] = []
        while len(samples) < _MOST_RUNS and sum(samples) < _SECONDS:
            samples.append(_timed(lambda: prepared.run(feeds))[0])
        steps = [{**asdict(step), "seconds": None} for step in prepared.explain(feeds).steps]
        records: list[hal.ProfileRecord] = []
        if profiled:
            begin("profiling")
            profiles = [list(prepared.profile(feeds)) for _ in range(_PROFILES)]
            records = min(profiles, key=lambda run: sum(record.duration_ns for record in run))
            for step, record in zip(steps, records, strict=True):
                step["seconds"] = record.duration_ns / 1e9
    report = {
        "model": str(options.model),
        "device": str(device),
        "device_name": device.info.name,
        "dtype": options.dt,
        "inputs": [_describe(name, array) for name, array in feeds.items()],
        "outputs": outputs,
        "reference": reference,
        "status": _status(reference, all(output["status"] == "ok" for output in outputs)),
        "prepare_seconds": prepare_seconds,
        "first_run_seconds": first_seconds,
        "seconds": statistics.median(samples),
        "runs": len(samples),
        "steps": steps,
    }
    return report, records


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def _describe(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "shape": array.shape, "dtype": array.dtype.name}


def _status(reference: str | None, right: bool) -> str:
    return "unchecked" if reference is None else "ok" if right else "wrong"
