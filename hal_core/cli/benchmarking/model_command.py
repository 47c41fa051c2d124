"""`hal bench MODEL.onnx`: its options, and what it prints."""

from __future__ import annotations

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal_core.cli.benchmarking.descriptors import parse_descriptor
from hal_core.cli.benchmarking.report import format_duration
from hal_core.cli.benchmarking.shapes import TYPES
from hal_core.cli.output import add_json_option, inert, print_json, print_table
from hal_core.contract import ArgumentError
from hal_core.contract.sizes import format_size

_SLOWEST_STEPS = 15
_LONGEST_NAME = 60
_PRECISIONS = {"f32": None, "f16": TYPES["f16"], "bf16": TYPES["bf16"]}


def names_a_model(words: Sequence[str]) -> bool:
    """Say whether a command line is for a model, and not for convolutions."""
    for before, word in zip(["", *words], words, strict=False):
        is_option = word.startswith("-") or before in ("--batch", "--match")
        if word.lower().endswith(".onnx") and not is_option:
            try:
                parse_descriptor(word)  # whose name may end in anything
            except ArgumentError:
                return True
    return False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of this form of the command."""
    add = parser.add_argument
    add("model", type=_path, metavar="MODEL.onnx", help="the model; needs the onnx extra")
    add("--device", default="auto", metavar="D", help="such as cpu or cuda:1")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--inputs", type=_path, metavar="FILE.npz", help="arrays under the inputs' names")
    source("--shape", action="append", default=[], metavar="NAME=1x128", help="of a made-up input")
    add("--dt", type=_precision, metavar="T", help="f16 or bf16: compute in half precision")
    add("--check", action="store_true", help="compare with ONNX Runtime, or onnx's reference")
    add("--profile", action="store_true", help="show where the time goes")
    add("--trace", type=_path, metavar="FILE", help="write the profile as a Chrome trace")
    add("--tune", action="store_true", help="choose each entry by timing them all")
    add_json_option(parser)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _precision(text: str) -> str | None:
    for short, name in _PRECISIONS.items():
        if text.lower() in (short, TYPES[short]):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_PRECISIONS)}")


def run(options: argparse.Namespace) -> int:
    """Measure the model, and print the report."""
    from hal_core.cli.benchmarking.model_run import measure  # loads NumPy
    from hal_core.runtime.trace import write_tracks

    report, records = measure(options)
    if options.json:
        print_json(report)
    else:
        _print_summary(report)
        if options.profile:
            _print_profile(report["steps"])
    if options.trace:
        write_tracks(options.trace, ((report["device"], record) for record in records))
    return int(report["status"] == "wrong")


def _print_summary(report: dict[str, Any]) -> None:
    def row(role: str, value: dict[str, Any]) -> tuple[object, ...]:
        error = None if value.get("error") is None else f"{value['error']:.1e}"
        if value.get("status") == "wrong":
            error = f"{error or 'inf'} WRONG"
        shape = "x".join(map(str, value["shape"])) or "()"
        return role, _shortened(value["name"]), shape, value["dtype"], error

    precision = f", in {report['dtype']}" if report["dtype"] else ""
    print(inert(f"{report['model']} on {report['device']}: {report['device_name']}{precision}"))
    rows = [row(role, value) for role in ("input", "output") for value in report[f"{role}s"]]
    print_table(("role", "name", "shape", "type", "error"), rows)
    prepare, first, median = (
        format_duration(report[key]) for key in ("prepare_seconds", "first_run_seconds", "seconds")
    )
    print(f"Prepared in {prepare}. The first run took {first}.")
    steps = f"{len(report['steps'])} step{'s' * (len(report['steps']) != 1)}"
    if elsewhere := sum(step["device"] != report["device"] for step in report["steps"]):
        steps += f", {elsewhere} of them on the host"
    print(f"A run takes {median} (the median of {report['runs']}), in {steps}.")
    verdicts = {"ok": "It matches {}.", "wrong": "It differs from {}.", "unchecked": "Not checked."}
    print(verdicts[report["status"]].format(report["reference"]))


def _print_profile(steps: Sequence[dict[str, Any]]) -> None:
    total = sum(step["seconds"] for step in steps) or 1

    def cost(seconds: float) -> tuple[str, str]:
        return format_duration(seconds), f"{seconds / total:.1%}"

    def row(step: dict[str, Any]) -> tuple[object, ...]:
        first, *others = step["labels"] or ["-"]
        nodes = _shortened(first) + (f" (+{len(others)})" if others else "")
        operations = _shortened(" ".join(step["operations"]))
        return *cost(step["seconds"]), format_size(step["nbytes"]), step["entry"], nodes, operations

    slowest = sorted(steps, key=lambda step: -step["seconds"])[:_SLOWEST_STEPS]
    print("\nThe slowest steps:")
    print_table(("time", "share", "bytes", "entry", "nodes", "operations"), map(row, slowest))
    entries = defaultdict(list)
    for step in steps:
        entries[step["entry"]].append(step["seconds"])
    ranked = sorted(entries.items(), key=lambda item: -sum(item[1]))
    print("\nAll steps, by entry:")
    rows = [(*cost(sum(times)), len(times), entry) for entry, times in ranked]
    print_table(("time", "share", "steps", "entry"), rows)


def _shortened(name: str) -> str:
    """Keep the end, which is where an exporter's names differ."""
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]
