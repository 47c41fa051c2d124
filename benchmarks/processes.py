"""What a whole process costs on the CPU: the time to its first result, and its peak memory."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import models
import numpy as np
from harness import Bench, Row

import hal_core as hal
from hal_core.contract.reference import relative_error

PROGRAM = Path(__file__).with_name("one_network.py")
# An installed package comes with its bytecode, so the warm-up must be free to write a checkout's.
ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}


def compare(bench: Bench, network: str, batch: int, *, memory: bool) -> Iterator[Row]:
    peer, weights = "onnxruntime" if memory else "torch", models.random_weights(network)

    def sample(library: str) -> float:
        settings = network, batch, 3 if memory else 1, bench.threads, not bench.args.no_tune
        command = [sys.executable, PROGRAM, library, *map(str, settings), folder]
        began = time.time()
        said = subprocess.check_output(command, text=True, env=ENVIRONMENT)
        first_result, peak = map(float, said.split())
        return peak if memory else first_result - began

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "weights.npz", **weights)
        if memory:
            (folder / "model.onnx").write_bytes(models.onnx_network(network, weights, batch))
        samplers = [functools.partial(sample, library) for library in ("hal", peer)]
        for warm_caches in samplers[: 1 if memory else 2]:
            warm_caches()
        ours, theirs = bench.medians(*samplers, rounds=1 if memory else 5)
        error = relative_error(np.load(folder / "hal.npy"), np.load(folder / f"{peer}.npy"))
    target = {"unit": "B", "at_most": 1.25} if memory else {"at_least": 1.5}
    yield Row(
        name=f"{'peak memory' if memory else 'first result'}, {network}, batch {batch}",
        ours=ours,
        peer=theirs,
        peer_name="ONNX Runtime" if memory else "torch eager",
        **target,
        **harness.checked(error, "float32"),
    )


def rows(bench: Bench) -> harness.Rows:
    if bench.on_gpu:
        raise hal.ArgumentError("This is for the CPU. networks.py measures a GPU's memory.")
    return {
        "first-result": functools.partial(compare, bench, "resnet50", 1, memory=False),
        **{
            f"memory-{net}-{batch}": functools.partial(compare, bench, net, batch, memory=True)
            for net in models.NETWORKS
            for batch in (1, 8)
        },
    }


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__, device="cpu"), rows))
