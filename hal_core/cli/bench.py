"""`hal bench`: times and checks a model or convolutions. Its parts are in `benchmarking`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

import hal_core as hal
from hal_core.cli.benchmarking import model_command, report
from hal_core.cli.benchmarking.batches import DEFAULT_NETWORK, read_suite
from hal_core.cli.benchmarking.networks import NETWORKS
from hal_core.cli.benchmarking.progress import progress
from hal_core.cli.benchmarking.shapes import Case, Suite
from hal_core.cli.output import add_json_option, inert, note, print_json

if TYPE_CHECKING:
    from hal_core.cli.benchmarking.running import Result

_PROBLEMS = f"""\
problems ({DEFAULT_NETWORK} if none is given):
  NETWORK          {" or ".join(NETWORKS)}; always checked
  DESCRIPTOR       in benchdnn's form, such as mb8ic64oc64ih56kh3ph1
  --batch FILE     a file of descriptors, networks and the options below

options for the problems that follow them (a comma list runs each value):
  --mb N           the batch size; 0 keeps the problem's own
  --dir D          FWD_B (default), FWD_D, FWD_I, BWD_D, BWD_W or BWD_WB
  --dt T           f32 (default), f16, bf16, f64, or integers such as u8:s8:u8
  --stag L         axb (channels last, the default) or abx (channels first)
  --stream-kind K  def (default), in_order or out_of_order
  --match REGEX    keep the problems that match a POSIX basic expression
  --reset          restore the defaults of all but --stream-kind

The status is 1 if a result is wrong or a problem cannot run."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Take every word as it comes: their order matters, and argparse would lose it."""
    own = type(parser)(
        prog=parser.prog,
        usage="%(prog)s [OPTION | NETWORK | DESCRIPTOR | --batch FILE]...",
        description="Time and check the convolutions of a network or a batch file.",
        epilog=_PROBLEMS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    own.add_argument("-h", "--help", action="store_true", help="show this help")
    own.add_argument("--device", default="auto", metavar="D", help="such as cpu or cuda:1")
    own.add_argument("--check", action="store_true", help="compare with the float64 reference")
    own.add_argument("--tune", action="store_true", help="choose each entry by timing them all")
    own.add_argument("--list", action="store_true", help="show the problems, and run nothing")
    add_json_option(own)
    for_model = type(parser)(
        prog=parser.prog,
        usage="%(prog)s MODEL.onnx [OPTION]...",
        description="Run, time and check an ONNX model.",
        add_help=False,
        allow_abbrev=False,
    )
    model_command.add_arguments(for_model)
    parser.add_argument("words", nargs="*")
    parser.set_defaults(own_parser=own, model_parser=for_model)
    parser.prefix_chars = "\0"  # so that no word looks like an option


def run(args: argparse.Namespace) -> int:
    """Run a model, or run or list the problems."""
    options, words = args.own_parser.parse_known_args(args.words)
    if options.help:
        print(args.model_parser.format_help(), args.own_parser.format_help(), sep="\n", end="")
        return 0
    if model_command.names_a_model(args.words):
        return model_command.run(args.model_parser.parse_args(args.words))
    suite = read_suite(words)
    status = _list(suite, options) if options.list else _measure(suite, options)
    for line in report.omissions(suite):
        (note if options.json else print)(line)
    return status


def _list(suite: Suite, options: argparse.Namespace) -> int:
    if options.json:
        print_json([report.describe_case(case) for case in suite.cases])
    else:
        report.print_cases(suite.cases)
    return 0


def _measure(suite: Suite, options: argparse.Namespace) -> int:
    from hal_core.cli.benchmarking.memory import refuse_oversized  # loads NumPy

    if not suite.cases and not suite.skipped:
        raise hal.ArgumentError(
            "No problem matches --match, which is a POSIX basic expression (write \\| for `or`)."
            " Use --list without it to see the names."
            if suite.filtered
            else "There is nothing to run: the batch files hold no descriptor."
        )
    device = hal.device(options.device)
    refuse_oversized(device, suite.cases, check=options.check)
    with hal.options(tune=options.tune):
        results = _run_cases(device, suite.cases, check=options.check)
    if options.json:
        print_json(
            {
                "device": str(device),
                "device_name": device.info.name,
                "results": [report.describe_result(result) for result in results],
                "skipped": suite.skipped,
                "skipped_for": suite.skipped_for,
                "ignored": sorted(suite.ignored),
            }
        )
    else:
        print(inert(f"{device}: {device.info.name}"))
        report.print_results(results)
    return int(any(result.wrong or result.failure for result in results))


def _run_cases(device: hal.Device, cases: Sequence[Case], *, check: bool) -> list[Result]:
    from hal_core.cli.benchmarking.running import run_case

    results = []
    streams = {kind: device.stream(kind=kind) for kind in {case.stream_kind for case in cases}}
    with progress(len(cases)) as begin:
        for case in cases:
            begin(case.name)
            checked = check or case.network is not None
            results.append(run_case(device, streams[case.stream_kind], case, check=checked))
            device.empty_cache()  # the next case was promised all of the memory
    for stream in streams.values():
        stream.close()
    return results
