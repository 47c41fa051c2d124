"""Chooses the command, and turns errors and warnings into single lines.

A command is a module of this package with `add_arguments(parser)` and `run(args) -> int`. Only
the chosen one is imported, so the light commands do not pay for the heavy ones.
"""

from __future__ import annotations

import argparse
import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from hal_core.cli.output import note
from hal_core.contract import ArgumentError, HalError

COMMANDS = {
    "devices": "List the devices, with their load and who holds them.",
    "doctor": "Check each plugin and its libraries, and say how to mend what is wrong.",
    "leases": "Show who holds devices and who waits for them.",
    "run": "Lease devices, and run a command that sees only those.",
    "bench": "Time and check an ONNX model, or convolutions.",
    "cache": "List or clear what is cached on disk.",
    "conformance": "Test a device against the plugin contract.",
    "new-plugin": "Write the package of a new backend.",
}

_BAD_INPUT = 2
_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
_BROKEN_PIPE = 141  # 128 + SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
            if sys.stdout is not None:
                sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return _INTERRUPTED
        except BrokenPipeError:
            # Otherwise the interpreter's last flush complains.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE
        except (HalError, OSError) as error:
            note(f"error: {error}")
            return _BAD_INPUT


def _dispatch(argv: list[str]) -> int:
    name, *rest = argv or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name in ("-V", "--version"):
        import importlib_metadata

        print(f"hal {importlib_metadata.version('hal-core')}")
        return 0
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name.lower(), COMMANDS, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ArgumentError(f"There is no command {name!r}.{guess} Use {', '.join(COMMANDS)}.")
    command = importlib.import_module(f"hal_core.cli.{name.replace('-', '_')}")
    parser = _Parser(prog=f"hal {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    try:
        args = parser.parse_args(rest)
    except SystemExit:  # --help has been printed
        return 0
    return int(command.run(args))


def _overview() -> str:
    listing = "\n".join(f"  {name:<13}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: hal COMMAND [OPTIONS]\n\nOne API over every accelerator.\n\n"
        f"commands:\n{listing}\n\n`hal COMMAND --help` gives its options; `hal --version` ours."
    )


def _show_warning(message: Warning | str, *_details: object, **_named: object) -> None:
    note(f"warning: {message}")
