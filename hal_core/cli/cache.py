"""`hal cache`: the tuning results and compiled kernels on disk."""

from __future__ import annotations

import argparse
import contextlib
from dataclasses import asdict
from pathlib import Path

from hal_core.cli.output import add_json_option, print_json, print_table
from hal_core.contract.caching import NO_HOME, cache_files, cache_root
from hal_core.contract.sizes import format_size
from hal_core.planning import store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all that is cached")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    root = cache_root()
    if root is None and not args.json:
        print(f"Nothing is cached: {NO_HOME}.")
        return 0
    files = cache_files()
    if args.clear:
        for path in files:
            path.unlink(missing_ok=True)
        if args.json:
            print_json({"directory": root, "removed": len(files)})
        else:
            print(f"Removed {len(files)} files from {root}.")
        return 0
    winners = store.winners()
    nbytes = sum(map(_size, files))
    if args.json:
        tuning = [asdict(winner) for winner in winners]
        print_json({"directory": root, "files": len(files), "bytes": nbytes, "tuning": tuning})
        return 0
    if winners:
        rows = [(w.device, w.problem, w.entry, f"{w.seconds * 1e6:.1f} us") for w in winners]
        print_table(("DEVICE", "PROBLEM", "ENTRY", "TIME"), rows)
    print(f"{root}: {len(winners)} tuned problems; {len(files)} files, {format_size(nbytes)}.")
    return 0


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # Another process may have pruned it.
        return path.lstat().st_size
    return 0
