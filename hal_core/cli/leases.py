"""`hal leases`: who holds devices, and who waits."""

from __future__ import annotations

import argparse
import time
from dataclasses import asdict

from hal_core.cli.output import add_json_option, print_json, print_table
from hal_core.selection.listing import LeaseInfo, leases

_HEADINGS = ("STATE", "DEVICES", "USER", "PID", "FOR", "COMMAND")
_SHORT_COMMAND = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    found = leases()
    if args.json:
        print_json([asdict(one) for one in found])
    elif found:
        print_table(_HEADINGS, map(_as_row, found))
    else:
        print("No device is leased.")
    return 0


def describe_holder(holder: LeaseInfo) -> str:
    """Return a few words that fit in a table."""
    if holder.command is None:
        return "unknown"
    command = holder.command
    if len(command) > _SHORT_COMMAND:
        command = command[: _SHORT_COMMAND - 3] + "..."
    return f"{holder.user}, pid {holder.pid}: {command}"


def _as_row(one: LeaseInfo) -> list[object]:
    devices = ",".join(one.devices)
    pids = [one.pid, *one.children[-3:]]
    return [
        one.state,
        devices if one.count == len(one.devices) else f"{one.count} of {devices}",
        one.user,
        None if one.pid is None else ",".join(map(str, pids)),
        None if one.since is None else _duration(time.time() - one.since),
        one.command,
    ]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
