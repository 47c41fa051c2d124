"""Tables as text. What comes from outside the process never reaches a terminal as control codes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

UNKNOWN = "-"


def inert(text: object) -> str:
    """Return one line in which what a terminal would act on, or cannot show, is escaped."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return aligned columns, one line a row and nothing cut, so that grep works. None is "-"."""
    # Not rich: importing it would take longer than the light commands do.
    lines = [[UNKNOWN if cell is None else inert(cell) for cell in r] for r in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
