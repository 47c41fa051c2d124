"""Starting fresh interpreters that see the same plugins as this one."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping

_LINES_SHOWN = 14


def python_command(*arguments: str) -> list[str]:
    """Return a command line that reports crashes, and imports nothing from where it runs."""
    return [sys.executable, "-P", "-X", "faulthandler", *arguments]


def child_environment(settings: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this process's environment and import path, with `settings` on top."""
    path = os.pathsep.join(entry for entry in sys.path if entry)
    return {**os.environ, "PYTHONPATH": path, **(settings or {})}


def describe_death(status: int, output: str) -> str:
    """Say how a process ended, with the telling part of what it printed."""
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the process {how}{telling_lines(output)}"


def telling_lines(output: str) -> str:
    """Return the start of faulthandler's report, whose innermost frame is first, or the end."""
    lines = [line for line in output.splitlines() if line.strip()]
    starts = [n for n, line in enumerate(lines) if line.startswith(("Current thread", "Timeout ("))]
    shown = lines[starts[-1] :][:_LINES_SHOWN] if starts else lines[-_LINES_SHOWN:]
    return "".join(f"\n    {line}" for line in shown)
