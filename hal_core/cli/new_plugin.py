"""`hal new-plugin NAME`: writes `./hal_NAME/`."""

from __future__ import annotations

import argparse
from pathlib import Path

import importlib_metadata

from hal_core.cli.output import note
from hal_core.contract.plugin import ENTRY_POINT_GROUP
from hal_core.testing.template import KERNELS, write_plugin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the backend's name: the acme of acme:0")
    parser.add_argument(
        "--kernels",
        choices=list(KERNELS),
        default="numpy",
        help="numpy (default): one sample entry; c: every primitive, through the C compiler",
    )


def run(args: argparse.Namespace) -> int:
    folder = write_plugin(args.name, Path(), args.kernels)
    print(
        f"Wrote ./{folder}/, whose README.md says what to change. It works as it is:\n\n"
        f"  pip install -e ./{folder}\n  hal conformance {args.name}"
    )
    if importlib_metadata.entry_points(group=ENTRY_POINT_GROUP, name=args.name):
        note(f"warning: A plugin called {args.name} is installed. Two of one name are set aside.")
    return 0
