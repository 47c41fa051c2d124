"""ResNet-50's distinct convolutions, one at a time, beside PyTorch's."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import harness
from harness import Bench, Contender, Row

import hal_core as hal
from hal_core.cli.benchmarking.networks import distinct_layers
from hal_core.cli.benchmarking.shapes import ConvShape

# Ours, its entry, and the forms in which PyTorch can do the same. The fastest form is the peer.
Race = tuple[Contender, str, list[Contender]]


def operands(bench: Bench, shape: ConvShape) -> list[Any]:
    """Return x, w and dy as contiguous torch tensors, scaled so that no direction overflows."""
    w = bench.random(shape.w_shape, math.prod(shape.w_shape[1:]) ** -0.5)
    return [bench.random(shape.x_shape), w, bench.random(shape.y_shape, 0.1)]


def memory_forms(bench: Bench, tensors: list[Any]) -> list[list[Any]]:
    """Return the tensors channels last and, in float32, where that may be faster, as they are."""
    last = [t.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) for t in tensors]
    bench.wait()
    return [last] if bench.dtype == "float16" else [last, tensors]


def torch_geometry(shape: ConvShape) -> tuple[Any, ...]:
    return shape.stride, [before for before, _ in shape.padding], shape.dilation


def forward(bench: Bench, shape: ConvShape) -> Race:
    bias = bench.random(shape.w_shape[:1])
    forms = memory_forms(bench, operands(bench, shape)[:2])
    x, w = map(hal.from_dlpack, forms[0])
    layer = hal.Conv(w, hal.from_dlpack(bias), activation="relu", **shape.geometry)

    def peer(x: Any, w: Any) -> Any:
        return bench.torch.conv2d(x, w, bias, *torch_geometry(shape)).relu_()

    peers = [bench.torchs(functools.partial(peer, *form)) for form in forms]
    return bench.ours(lambda: layer(x)), layer.plan(x).entry, peers


def backward(bench: Bench, shape: ConvShape, *, data: bool) -> Race:
    forms = memory_forms(bench, operands(bench, shape))
    x, w, dy = map(hal.from_dlpack, forms[0])
    gradient = hal.conv_backward_data if data else hal.conv_backward_weights
    arguments = (dy, w, shape.x_shape) if data else (x, dy, shape.w_shape)

    def peer(x: Any, w: Any, dy: Any) -> Any:
        rest = *torch_geometry(shape), False, [0, 0], 1, [data, not data, False]
        return bench.torch.ops.aten.convolution_backward(dy, x, w, None, *rest)[0 if data else 1]

    peers = [bench.torchs(functools.partial(peer, *form)) for form in forms]
    ours = bench.ours(functools.partial(gradient, *arguments, **shape.geometry))
    return ours, hal.plan(gradient, *arguments, **shape.geometry).entry, peers


def on_numpy(bench: Bench, shape: ConvShape) -> Race:
    x, w, _ = operands(bench, shape)
    arrays, geometry = (x.numpy(), w.numpy()), shape.geometry
    ours = functools.partial(hal.conv, *arrays, **geometry)
    peer = bench.torchs(functools.partial(bench.torch.conv2d, x, w, None, *torch_geometry(shape)))
    return Contender(ours, ours()), hal.plan(hal.conv, *arrays, **geometry).entry, [peer]


def compare(
    bench: Bench, name: str, prepare: Callable[..., Race], batch: int, target: float | None
) -> Iterator[Row]:
    cases, measured = distinct_layers("resnet50"), []
    for case in cases[:: 8 if bench.smoke else 1]:
        ours, entry, peers = prepare(bench, case.shape.with_batch(batch))
        seconds, *theirs = bench.race(ours, *peers)
        error = harness.checked(bench.difference(ours.result, peers[0].result), bench.dtype)
        figures = {"ours": seconds, "peer": min(theirs), "peer_name": "torch eager"}
        measured.append(Row(name=f"  {case.name}", note=entry, **figures, **error))
        yield measured[-1]
    yield harness.geometric_mean(
        name, measured, at_least=target, note=f"batch {batch}, {bench.dtype}"
    )


def rows(bench: Bench) -> harness.Rows:
    gpu = bench.on_gpu
    batch = 2 if bench.smoke else 64 if gpu else 8
    cases = {
        "forward": (forward, batch, 1.3 if gpu else None),
        "backward-data": (functools.partial(backward, data=True), batch, 0.95 if gpu else 1.0),
        "backward-weights": (functools.partial(backward, data=False), batch, 0.95 if gpu else 1.0),
    }
    if not gpu:
        cases |= {"numpy-1": (on_numpy, 1, 1.0), "numpy-8": (on_numpy, batch, 1.0)}
    found = {name: functools.partial(compare, bench, name, *case) for name, case in cases.items()}
    if gpu:
        exact = copy.copy(bench)
        exact.dtype = "float32"
        for name, size in (("float32-1", 1), ("float32-64", batch)):
            found[name] = functools.partial(compare, exact, name, forward, size, None)
    return found


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
