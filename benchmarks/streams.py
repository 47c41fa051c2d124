"""What a stream's priority and its kind are worth. The peer is a default stream of our own."""

from __future__ import annotations

import functools
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import harness
import numpy as np
from harness import Bench, Row

import hal_core as hal
from hal_core.contract import LaunchConfig, reference

BACKLOG = 12
"""The operations that the background stream has queued when the small job arrives."""
KERNELS = 8
BLOCK = 256
# One long chain of additions, which rounding forbids the compiler to shorten.
CLIMB = """
extern "C" __global__ void climb(const float* weights, float* out, int steps) {
    float value = weights[threadIdx.x];
    for (int step = 0; step < steps; ++step) value += 1.0f;
    out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}
"""
Work = Callable[[], Any]


def idle(bench: Bench, seconds: float) -> None:
    """A core that has slept runs slowly at first, which would hide a GPU's own latency."""
    until = time.perf_counter() + seconds
    if not bench.on_gpu:
        time.sleep(seconds)  # spinning would take a core from the background
    while time.perf_counter() < until:
        pass


def latency(bench: Bench, name: str, background: Work, job: Work, expected: Any) -> Row:
    """Time the job from its submission to its end, on an urgent stream and on a default one."""
    device, chance = bench.device, random.Random(0)
    busy, urgent, plain = device.stream(), device.stream(priority="max"), device.stream()
    results, drained = {}, []
    with busy:
        for _ in range(2):  # the first run compiles
            began = time.perf_counter()
            background()
            busy.synchronize()
            operation = time.perf_counter() - began

    def sample(stream: hal.Stream, backlog: int = BACKLOG) -> float:
        with busy:
            for _ in range(backlog):
                background()
        idle(bench, operation * (1 + chance.random()))  # arrive at any point of an operation
        with stream:
            began = time.perf_counter()
            results[stream] = job()
            stream.synchronize()
            seconds = time.perf_counter() - began
        if backlog and stream is urgent:
            drained.append(busy.query())
        busy.synchronize()
        return seconds

    for stream in (urgent, plain):
        sample(stream, 0)
    samplers = [functools.partial(sample, *how) for how in [(urgent, 0), (urgent,), (plain,)]]
    alone, ours, peer = bench.medians(*samplers, rounds=21)
    error = max(reference.relative_error(y.numpy(), expected) for y in results.values())
    for stream in (busy, urgent, plain):
        stream.close()
    return Row(
        name=name,
        ours=ours,
        peer=peer,
        peer_name="default priority",
        at_least=3,
        note=f"alone {alone * 1e6:.0f} us; a background operation {operation * 1e6:.0f} us;"
        f" the backlog ran out in {sum(drained)} of {len(drained)} urgent samples",
        **harness.checked(error, "float32"),
    )


def priority(bench: Bench) -> Iterator[Row]:
    """Both streams run one layer: the background on a large batch, the job thrice on a patch."""
    device, rng = bench.device, np.random.default_rng(0)
    w = rng.standard_normal((64, 3, 3, 64), np.float32) / math.sqrt(3 * 3 * 64)
    patch = rng.standard_normal((1, 14, 14, 64), np.float32)
    batch = 2 if bench.smoke else 256 if bench.on_gpu else 32
    images = np.tile(rng.standard_normal((1, 56, 56, 64), np.float32), (batch, 1, 1, 1))
    layer = hal.Conv(device.tensor(w), padding=1, layout="channels_last", activation="relu")
    small, large, out = map(device.tensor, (patch, images, images))
    expected, w = np.moveaxis(patch, -1, 1), np.moveaxis(w, -1, 1)
    geometry = {"stride": (1, 1), "padding": [(1, 1)] * 2, "dilation": (1, 1)}
    for _ in range(3):
        expected = reference.conv(expected, w, activation="relu", **geometry)
    yield latency(
        bench,
        "priority, convolutions",
        lambda: layer(large, out=out),
        lambda: layer(layer(layer(small))),
        np.moveaxis(expected, 1, -1),
    )


class Climb:
    """Launches CLIMB. Every launch reads the same weights."""

    def __init__(self, device: hal.Device) -> None:
        self._device = device
        self._kernel = device.kernel(CLIMB, "climb")
        self._values = np.random.default_rng(0).integers(0, 1000, BLOCK).astype(np.float32)
        self._weights = device.tensor(self._values)

    def launcher(self, blocks: int, steps: int) -> Work:
        """Return a function that queues one launch, into an output of its own, and returns that."""
        out = self._device.zeros((blocks, BLOCK), "float32")
        config = LaunchConfig(grid=(blocks, 1, 1), block=(BLOCK, 1, 1))

        def launch() -> hal.Tensor:
            self._kernel(self._weights, out, np.int32(steps), config=config, reads=[self._weights])
            return out

        return launch

    def expected(self, blocks: int, steps: int) -> Any:
        return np.tile(self._values + steps, (blocks, 1))


def priority_of_kernels(bench: Bench) -> Iterator[Row]:
    """The same with a background of many short blocks, however the vendor tiles a convolution."""
    climb = Climb(bench.device)
    background = climb.launcher(800 * bench.device.info.compute_units, 500)
    launch = climb.launcher(4, 500)

    def job() -> hal.Tensor:
        return [launch() for _ in range(3)][-1]

    yield latency(bench, "priority, short blocks", background, job, climb.expected(4, 500))


def out_of_order(bench: Bench) -> Iterator[Row]:
    climb, blocks, steps = Climb(bench.device), 4, 250_000
    streams = [bench.device.stream(kind=kind) for kind in ("out_of_order", "in_order")]
    launches = {s: [climb.launcher(blocks, steps) for _ in range(KERNELS)] for s in streams}
    results = {}

    def sample(stream: hal.Stream) -> float:
        with stream:
            began = time.perf_counter()
            results[stream] = [launch() for launch in launches[stream]]
            stream.synchronize()
            return time.perf_counter() - began

    for stream in streams:
        sample(stream)
    ours, peer = bench.medians(*(functools.partial(sample, s) for s in streams), rounds=15)
    outputs = [y.numpy() for stream in streams for y in results[stream]]
    error = max(reference.relative_error(y, climb.expected(blocks, steps)) for y in outputs)
    yield Row(
        name=f"out of order, {KERNELS} small kernels",
        ours=ours,
        peer=peer,
        peer_name="in order",
        at_least=3,
        **harness.checked(error, "float32"),
    )


def rows(bench: Bench) -> harness.Rows:
    cases = {"priority": priority}
    if bench.on_gpu:
        cases |= {"priority-kernels": priority_of_kernels, "out-of-order": out_of_order}
    return {name: functools.partial(run, bench) for name, run in cases.items()}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
