"""ResNet-50's distinct convolutions, one at a time, beside PyTorch's."""

from __future__ import annotations

import copy
import functools
import math
import statistics
import sys
import time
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


def int8(bench: Bench, batch: int) -> Iterator[Row]:
    """Set each layer on uint8 images and int8 weights, quantised again, beside our float16 one."""
    torch, measured = bench.torch, []
    for case in distinct_layers("resnet50")[:: 8 if bench.smoke else 1]:
        shape = case.shape.with_batch(batch)
        x, w = (
            torch.randint(low, low + 256, size, dtype=dtype, device=bench.torch_device)
            for low, size, dtype in (
                (0, shape.x_shape, torch.uint8),
                (-128, shape.w_shape, torch.int8),
            )
        )
        bias = bench.random(shape.w_shape[:1], dtype="float32")
        w_scale = torch.full_like(bias, 2.0 ** -round(math.log2(100 * math.sqrt(w[0].numel()))))
        real = (x.half() - 119) / 64, (w * w_scale[:, None, None, None]).half()
        x, w, real_x, real_w = map(hal.from_dlpack, memory_forms(bench, [x, w, *real])[0])
        bias, w_scale = map(hal.from_dlpack, (bias, w_scale))
        quantization = hal.Quantization(
            x_scale=1 / 64, x_zero=119, w_scale=w_scale, y_scale=1 / 32, y_dtype="uint8"
        )
        layer = hal.Conv(w, bias, activation="relu", quantization=quantization, **shape.geometry)
        halves = hal.Conv(real_w, bias.astype("float16"), activation="relu", **shape.geometry)
        ours = bench.ours(functools.partial(layer, x))
        peer = bench.ours(functools.partial(halves, real_x))
        seconds, theirs = bench.race(ours, peer)
        steps = (torch.from_dlpack(peer.result).float() * 32).clamp(max=255)
        error = harness.checked(bench.difference(ours.result, steps), bench.dtype)
        figures = {"ours": seconds, "peer": theirs, "peer_name": "our float16"}
        measured.append(Row(name=f"  {case.name}", note=layer.plan(x).entry, **figures, **error))
        yield measured[-1]
    yield harness.geometric_mean("int8", measured, at_least=1.2, note=f"batch {batch}")


def new_shapes(bench: Bench, batch: int) -> Iterator[Row]:
    """Time the first call of each layer at batches that neither side has seen, without tuning."""
    torch, measured = bench.torch, []

    def first_call(work: Callable[[], Any]) -> tuple[float, Any]:
        began, result = time.perf_counter(), work()
        bench.wait()
        return time.perf_counter() - began, result

    for case in distinct_layers("resnet50")[:: 8 if bench.smoke else 1]:
        x, w = memory_forms(bench, operands(bench, case.shape.with_batch(batch + 6))[:2])[0]
        geometry, times = case.shape.geometry, []
        for size in range(batch + 6, batch, -1):
            ours = functools.partial(hal.conv, *map(hal.from_dlpack, (x[:size], w)), **geometry)
            peer = functools.partial(torch.conv2d, x[:size], w, None, *torch_geometry(case.shape))
            with hal.options(tune=False), torch.backends.cudnn.flags(True, benchmark=False):
                (seconds, result), (theirs, expected) = first_call(ours), first_call(peer)
            times.append((seconds, theirs))
        seconds, theirs = map(statistics.median, zip(*times[1:], strict=True))
        error = harness.checked(bench.difference(result, expected), bench.dtype)
        figures = {"ours": seconds, "peer": theirs, "peer_name": "torch eager"}
        measured.append(Row(name=f"  {case.name}", **figures, **error))
        yield measured[-1]
    note = f"batches {batch + 1} to {batch + 5}"
    yield harness.geometric_mean("first call with a new shape", measured, at_least=1, note=note)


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
        found["int8"] = functools.partial(int8, bench, batch)
        for name, size in (("new-shapes-1", 1), ("new-shapes-64", batch)):
            found[name] = functools.partial(new_shapes, bench, size)
        exact = copy.copy(bench)
        exact.dtype = "float32"
        for name, size in (("float32-1", 1), ("float32-64", batch)):
            found[name] = functools.partial(compare, exact, name, forward, size, None)
    return found


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
