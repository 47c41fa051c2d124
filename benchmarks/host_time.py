"""The host's time in one call on small tensors, beside the same call in PyTorch."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import harness
from harness import Bench, Row

import hal_core as hal

CALLS = 200
"""In one sample: few enough that no queue of the driver's fills up and blocks the caller."""


def seconds_to_submit(bench: Bench, call: Callable[[], Any]) -> float:
    bench.wait()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS


def compare(bench: Bench, name: str) -> Iterator[Row]:
    """Each library works on its own tensors, which are channels last, on its default stream."""
    torch, device, functional = bench.torch, bench.device, bench.torch.nn.functional
    values = bench.random((1, 8, 8, 64)), bench.random((64, 3, 3, 64), 0.04), bench.random((64,))
    values += (bench.random((8, 1000)),)
    x, w, bias, logits = (device.tensor(tensor.cpu().numpy()) for tensor in values)
    x, w = x.transpose(0, 3, 1, 2), w.transpose(0, 3, 1, 2)
    their_x, their_w = (tensor.permute(0, 3, 1, 2) for tensor in values[:2])
    their_bias, their_logits = values[2:]
    peer, peer_name, limit = lambda: functional.conv2d(their_x, their_w), "torch conv2d", 1.1
    if name == "layer":
        layer = hal.Conv(w, bias, activation="relu")
        y = layer(x)
        ours, limit = lambda: layer(x, out=y), 0.8
        expected = functional.conv2d(their_x, their_w, their_bias).relu()
    elif name == "conv":
        ours, expected = lambda: hal.conv(x, w), peer()
    else:
        peer, peer_name = lambda: torch.softmax(their_logits, -1), "torch.softmax"
        ours, expected = lambda: hal.softmax(logits), peer()
    samplers = [functools.partial(seconds_to_submit, bench, call) for call in (ours, peer)]
    for warm_up in samplers:
        warm_up()
    seconds, theirs = bench.medians(*samplers, rounds=25)
    yield Row(
        name=f"host time of {name}",
        ours=seconds,
        peer=theirs,
        peer_name=peer_name,
        at_most=limit if bench.on_gpu else None,
        note="" if bench.on_gpu else "with the work, which the CPU does in the call",
        **harness.checked(bench.difference(ours(), expected), bench.dtype),
    )


def rows(bench: Bench) -> harness.Rows:
    return {name: functools.partial(compare, bench, name) for name in ("layer", "conv", "softmax")}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
