"""How commands print. Text from outside the process never reaches a terminal as control codes."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

UNKNOWN = "-"


def add_json_option(parser: argparse.ArgumentParser) -> None:
    """Add `--json`, which every command that reports takes."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def inert(text: object) -> str:
    """Return one line in which what a terminal would act on, or cannot show, is escaped."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def note(message: str) -> None:
    """Print one line on standard error."""
    if sys.stderr is not None:
        line = " ".join(part.strip() for part in message.splitlines())
        print(f"hal: {inert(line)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    """Print a command's whole report."""
    print(json.dumps(value, indent=2, default=str))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, one line a row and nothing cut, so that grep works. None is "-"."""
    # Not rich: importing it would take longer than the light commands do.
    lines = [[UNKNOWN if cell is None else inert(cell) for cell in r] for r in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
