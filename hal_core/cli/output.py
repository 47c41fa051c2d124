"""How commands print. Text from outside the process never reaches a terminal as control codes."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

from hal_core.contract._tables import UNKNOWN as UNKNOWN, inert as inert, table


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """Add `--json`, which every command that reports takes."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def note(message: str) -> None:
    """Print one line on standard error."""
    if sys.stderr is not None:
        line = " ".join(part.strip() for part in message.splitlines())
        print(f"hal: {inert(line)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """Print a command's whole report."""
    print(json.dumps(value, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns."""
    print(table(headings, rows))
