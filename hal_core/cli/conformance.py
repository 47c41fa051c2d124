"""`hal conformance DEVICE`: status 0 if no check fails, and 1 if any does."""

from __future__ import annotations

import argparse

from hal_core.cli.output import add_json_option, inert, print_json
from hal_core.contract import ArgumentError
from hal_core.testing.conformance import Report, Result, Status, run_conformance
from hal_core.testing.conformance.catalog import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", metavar="DEVICE", help='such as "cpu" or "cuda:1"')
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help='run these checks alone, such as "events" or "conv.*.float16"; may be repeated',
    )
    parser.add_argument("--thorough", action="store_true", help="try more and larger problems")
    parser.add_argument("--seed", type=int, default=0, help="draw other problems")
    parser.add_argument(
        "--timeout", type=float, metavar="S", help="seconds after which a check has hung"
    )
    parser.add_argument("--list", action="store_true", help="name the checks, and run nothing")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.list:
        names = [check.name for check in checks(args.only)]
        print_json(names) if args.json else print("\n".join(names))
        return 0
    if args.device is None:
        raise ArgumentError("Name the device to check, such as cpu. `hal devices` lists them.")
    report = run_conformance(
        args.device,
        only=args.only,
        thorough=args.thorough,
        seed=args.seed,
        timeout=args.timeout,
        on_result=None if args.json else _print_result,
    )
    if args.json:
        print_json(report.as_json())
    else:
        _print_summary(report)
    return 0 if report.passed else 1


def _print_result(result: Result) -> None:
    failed = result.status is Status.FAILED
    lines = [inert(line) for line in result.detail.splitlines()]
    head = f"{inert(result.name):<41}  {'FAILED' if failed else result.status:<11}  "
    text = "\n    ".join([head.rstrip(), *lines]) if failed else head + " ".join(lines)
    print(text.rstrip(), flush=True)


def _print_summary(report: Report) -> None:
    counts = report.counts
    about = ", ".join(filter(None, [report.name, "simulated" if report.simulated else None]))
    print(
        f"\n{inert(report.device + (f' ({about})' if about else ''))} "
        f"{'passed' if report.passed else 'FAILED'}: {counts[Status.NATIVE]} native, "
        f"{counts[Status.CORE]} supplied by the core, {counts[Status.UNSUPPORTED]} unsupported, "
        f"{counts[Status.FAILED]} failed."
    )
    failures = [one.name for one in report.results if one.status is Status.FAILED]
    if failures:
        depth = " --thorough" if report.thorough else ""
        print(
            f"To repeat the first: hal conformance {inert(report.device)} --only {failures[0]} "
            f"--seed {report.seed}{depth}"
        )
