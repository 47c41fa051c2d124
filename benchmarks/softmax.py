"""Softmax beside torch.softmax and, on a GPU, beside one read and one write of the same tensor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

import harness
from harness import Bench, Row

import hal_core as hal

GPU_CASES = [
    ((32768, 128), -1),
    ((32768, 1000), -1),
    ((16384, 4096), -1),
    ((2048, 32000), -1),
    ((512, 131072), -1),
    ((8, 131072), -1),
    ((32, 21, 256, 256), 1),
]
CPU_CASES = [
    ((65536, 10), -1),
    ((8192, 128), -1),
    ((1024, 1000), -1),
    ((1024, 4096), -1),
    ((128, 32000), -1),
    ((8, 131072), -1),
    ((4, 21, 128, 128), 1),
    ((64, 512, 49), 1),
    ((2048, 1024), 0),
]
LARGE_BYTES = 64e6


def compare_one(bench: Bench, shape: tuple[int, ...], axis: int, dtype: str) -> list[Row]:
    """Return the row beside torch, and for a large tensor on a GPU also that beside a copy."""
    torch, x = bench.torch, bench.random(shape, 2, dtype)
    bench.wait()
    ours = bench.ours(functools.partial(hal.softmax, hal.from_dlpack(x), axis))
    peers = [bench.torchs(lambda: torch.softmax(x, axis))]
    if bench.smoke or (bench.on_gpu and x.nbytes > LARGE_BYTES):
        peers += [bench.torchs(x.clone), bench.torchs(x.neg)]  # the driver's copy, and a kernel
    seconds, theirs, *floors = bench.race(ours, *peers)
    shared = {
        "name": f"  {' x '.join(map(str, shape))}, axis {axis}, {dtype}",
        "ours": seconds,
        **harness.checked(bench.difference(ours.result, peers[0].result), dtype),
    }
    entry = hal.plan(hal.softmax, x, axis).entry
    measured = [Row(peer=theirs, peer_name="torch.softmax", note=entry, **shared)]
    if floors:
        measured.append(
            Row(peer=min(floors), peer_name="one read and write", at_most=1.25, **shared)
        )
    return measured


def compare(bench: Bench) -> Iterator[Row]:
    beside_torch = []
    for dtype in ("float16", "float32") if bench.on_gpu else ("float32",):
        for shape, axis in GPU_CASES if bench.on_gpu else CPU_CASES:
            measured = compare_one(bench, shape, axis, dtype)
            beside_torch.append(measured[0])
            yield from measured
    yield harness.geometric_mean("softmax", beside_torch, at_least=2 if bench.on_gpu else 1.2)


def rows(bench: Bench) -> harness.Rows:
    return {"softmax": functools.partial(compare, bench)}


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
