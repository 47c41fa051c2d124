"""A whole `hal devices` process, beside one that imports torch and counts devices."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import time
from collections.abc import Iterator

import harness
from harness import Bench, Row

OURS = [sys.executable, "-m", "hal_core", "devices", "--json"]
PEER = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def compare(bench: Bench) -> Iterator[Row]:
    # These first runs also warm the file cache, for both alike.
    listed, counted = (json.loads(subprocess.check_output(command)) for command in (OURS, PEER))
    cards = sum(device["backend"] == "cuda" for device in listed)
    ours, peer = bench.medians(*(functools.partial(seconds, c) for c in (OURS, PEER)), rounds=5)
    yield Row(
        name="hal devices",
        ours=ours,
        peer=peer,
        peer_name="import torch, count devices",
        # The target is for a GPU machine: PyTorch's CPU build loads far less.
        at_most=0.1 if cards else None,
        right=cards == counted or not bench.on_gpu,
        note=f"NVIDIA GPUs found: {cards} by us, {counted} by torch",
    )


def rows(bench: Bench) -> harness.Rows:
    return {"devices": functools.partial(compare, bench)}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
