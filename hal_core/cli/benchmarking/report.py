"""What `hal bench` prints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from hal_core.cli.benchmarking.descriptors import format_descriptor
from hal_core.cli.benchmarking.shapes import Case, Suite
from hal_core.cli.output import inert, print_table

if TYPE_CHECKING:
    from hal_core.cli.benchmarking.running import Result


def describe_case(case: Case) -> dict[str, Any]:
    """Return a case's facts, for JSON."""
    facts = asdict(case)
    shape = facts.pop("shape")
    return {"name": case.name, **shape, **facts, "descriptor": format_descriptor(case.shape)}


def describe_result(result: Result) -> dict[str, Any]:
    """Return a result's facts, for JSON, which cannot hold the infinite error of a stray NaN."""
    status = "failed" if result.failure else "wrong" if result.wrong else "ok"
    return {
        **describe_case(result.case),
        "entry": result.entry,
        "seconds": result.seconds,
        "gflops": result.gflops,
        "error": None if result.error == math.inf else result.error,
        "status": "unchecked" if status == "ok" and result.error is None else status,
        "failure": result.failure,
    }


def print_cases(cases: Sequence[Case]) -> None:
    """Print the problems that would be run."""
    rows = [
        (_name(case), case.direction, case.dtype, case.layout, format_descriptor(case.shape))
        for case in cases
    ]
    print_table(("name", "dir", "type", "layout", "descriptor"), rows)
    print(f"{_problems(len(cases))}.")


def print_results(results: Sequence[Result]) -> None:
    """Print a row for each result, each network's total, and what went wrong."""
    headings = ("name", "batch", "dir", "type", "entry", "time", "GFLOP/s", "error")
    print_table(headings, map(_row, results))
    _print_totals(results)
    failed = [result for result in results if result.failure]
    for result in failed:
        print(inert(f"{result.case.name} ({result.case.direction}) failed: {result.failure}"))
    checked = sum(result.error is not None for result in results)
    wrong = sum(result.wrong for result in results)
    summary = f"{_problems(len(results) - len(failed))} run"
    summary += f", {checked} checked, {wrong} wrong" if checked else ", not checked"
    print(summary + (f", {len(failed)} failed." if failed else "."))


def omissions(suite: Suite) -> list[str]:
    """Say what was skipped or ignored, and why."""
    lines = []
    if suite.skipped:
        options = ", ".join(f"{name} ({count})" for name, count in suite.skipped_for.most_common())
        lines.append(f"Skipped {_problems(suite.skipped)} for unsupported values of: {options}.")
    if suite.ignored:
        lines.append(f"Ignored, as they only steer benchdnn: {', '.join(sorted(suite.ignored))}.")
    return lines


def _print_totals(results: Sequence[Result]) -> None:
    runs: dict[tuple[object, ...], dict[str, Result]] = {}
    for result in results:
        case = result.case
        if case.network and result.seconds:
            key = case.network, f"batch {case.shape.x_shape[0]}", case.direction, case.dtype
            runs.setdefault((*key, case.layout, case.stream_kind), {})[case.name] = result
    for run, layers in runs.items():
        count = sum(r.case.count for r in layers.values())
        seconds = sum((r.seconds or 0) * r.case.count for r in layers.values())
        flops = sum(r.case.shape.flops * r.case.count for r in layers.values())
        total = (
            f"{count} layers take {format_duration(seconds)}, {flops / seconds / 1e9:.1f} GFLOP/s"
        )
        print(f"{', '.join(map(str, run))}: {total}.")


def _row(result: Result) -> tuple[object, ...]:
    case = result.case
    error = None if result.error is None else f"{result.error:.1e}" + " WRONG" * result.wrong
    return (
        *(_name(case), case.shape.x_shape[0], case.direction, case.dtype, result.entry),
        None if result.seconds is None else format_duration(result.seconds),
        None if result.gflops is None else f"{result.gflops:.1f}",
        "FAILED" if result.failure else error,
    )


def _name(case: Case) -> str:
    return case.name if case.count == 1 else f"{case.name} (x{case.count})"


def format_duration(seconds: float) -> str:
    """Spell a time in the unit that suits it."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _problems(count: int) -> str:
    return f"{count} problem{'' if count == 1 else 's'}"
