"""Norms, attention, reductions and maps beside PyTorch, and linear layers beside convolution."""

from __future__ import annotations

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import harness
from harness import Bench, Contender, Row

import hal_core as hal

GPU_NORMS = [(12608, 768), (16384, 4096), (200704, 96)]
CPU_NORMS = [(1576, 768), (512, 4096), (25088, 96)]
GROUP_NORMS = [(2, 320, 64, 64), (8, 256, 14, 14)]
GPU_ATTENTION = [
    # batch, heads, heads of the keys, queries, keys, size, what hides keys
    (64, 12, 12, 197, 197, 64, ""),
    (4, 32, 32, 4096, 4096, 128, "causal"),
    (32, 12, 12, 512, 512, 64, "mask"),
    (16, 32, 8, 1, 4096, 128, ""),
]
CPU_ATTENTION = [
    (8, 12, 12, 197, 197, 64, ""),
    (1, 8, 8, 2048, 2048, 128, "causal"),
    (8, 12, 12, 128, 128, 32, "mask"),
    (1, 32, 8, 1, 2048, 128, ""),
    (1, 12, 12, 1, 1024, 64, ""),
]
REDUCTIONS = [
    # ours, PyTorch's, the shape on the CPU, axis
    ("sum", "sum", (2048, 4096), None),
    ("sum", "sum", (2048, 4096), 1),
    ("sum", "sum", (2048, 4096), 0),
    ("mean", "mean", (16, 2048, 49), 2),
    ("mean", "mean", (16, 197, 768), 1),
    ("max", "amax", (2048, 4096), 1),
    ("argmax", "argmax", (64, 32000), 1),
    ("var", "var", (2048, 768), 1),
]
MAPS: dict[str, Callable[..., Any]] = {
    "add": lambda library, x, y, row: library.add(x, y),
    "multiply by a row": lambda library, x, y, row: library.multiply(x, row),
    "divide by a number": lambda library, x, y, row: library.divide(x, 3.0),
    "maximum": lambda library, x, y, row: library.maximum(x, y),
    "less": lambda library, x, y, row: library.less(x, y),
    "exp": lambda library, x, y, row: library.exp(x),
    "tanh": lambda library, x, y, row: library.tanh(x),
    "erf": lambda library, x, y, row: library.erf(x),
}
MAP_SHAPE = (1024, 4096)
GPU_SCALE = 8
"""On a GPU, the first axis of reductions, maps and group norms is this many times as long."""
VIT_LAYERS = [
    # inputs, outputs, activation, whether a residual is added
    (768, 2304, None, False),
    (768, 768, None, True),
    (768, 3072, "gelu", False),
    (3072, 768, None, True),
]
VIT_TOKENS = 197
POINTWISE_LAYERS = [(28, 512, 128), (14, 256, 1024), (14, 1024, 512), (7, 2048, 512)]
"""The side, channels and filters of some of ResNet-50's 1x1 convolutions."""
ATTENTION_BACKENDS = ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")


def sized(bench: Bench, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape for the CPU as this device gets it."""
    return (shape[0] * GPU_SCALE, *shape[1:]) if bench.on_gpu else shape


def label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def prepare(bench: Bench, function: Any, *arguments: Any, **settings: Any) -> tuple[Contender, str]:
    """Prepare one of our functions on PyTorch's tensors, and name its entry."""
    bench.wait()
    ours = [hal.from_dlpack(each) if bench.torch.is_tensor(each) else each for each in arguments]
    contender = bench.ours(functools.partial(function, *ours, **settings))
    return contender, hal.plan(function, *ours, **settings).entry


def beside(
    bench: Bench, name: str, ours: tuple[Contender, str], peers: dict[str, Contender], **target: Any
) -> Row:
    """Return our time beside that of the fastest peer. The first one's result is the right one."""
    (contender, entry), expected = ours, next(iter(peers.values())).result
    seconds, *theirs = bench.race(contender, *peers.values())
    best, peer_name = min(zip(theirs, peers, strict=True))
    error = harness.checked(bench.difference(contender.result, expected), bench.dtype)
    return Row(
        name=f"  {name}", ours=seconds, peer=best, peer_name=peer_name, note=entry, **error | target
    )


def norms(bench: Bench) -> Iterator[Row]:
    functional = bench.torch.nn.functional
    for shape in GPU_NORMS if bench.on_gpu else CPU_NORMS:
        x, factors = bench.random(shape), [bench.random(shape[1:]) for _ in range(2)]
        for name, used in (("layer_norm", factors), ("rms_norm", factors[:1])):
            ours = prepare(bench, getattr(hal, name), x, *used, eps=1e-5)
            theirs = functools.partial(getattr(functional, name), x, shape[1:], *used, eps=1e-5)
            yield norm_row(bench, f"{name} {label(shape)}", ours, theirs, x, at_most=1.3)
    for shape in (sized(bench, shape) for shape in GROUP_NORMS):
        x, factors = bench.random(shape), [bench.random(shape[1:2]) for _ in range(2)]
        last = x.contiguous(memory_format=bench.torch.channels_last)
        for layout, image in (("first", x), ("last", last)):
            ours = prepare(bench, hal.group_norm, image, 32, *factors)
            theirs = functools.partial(functional.group_norm, image, 32, *factors)
            yield norm_row(bench, f"group_norm {label(shape)}, {layout}", ours, theirs, image)


def norm_row(
    bench: Bench, name: str, ours: tuple[Contender, str], theirs: Any, x: Any, **gpu_target: Any
) -> Row:
    if not bench.on_gpu:
        return beside(bench, name, ours, {"torch": bench.torchs(theirs)})
    copy = bench.torchs(x.clone)
    floor = Contender(copy.run, theirs(), copy.calls, copy)
    return beside(bench, name, ours, {"a copy": floor}, **gpu_target)


def attention(bench: Bench) -> Iterator[Row]:
    torch, target = bench.torch, {"at_least": 0.95} if bench.on_gpu else {}
    cases = GPU_ATTENTION if bench.on_gpu else CPU_ATTENTION
    for batch, heads, groups, length, keys, size, hiding in cases:
        q = bench.random((batch, heads, length, size))
        k, v = (bench.random((batch, groups, keys, size)) for _ in range(2))
        mask = bench.random((batch, 1, 1, keys)) < 1 if hiding == "mask" else None
        theirs = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            *(q, k, v, mask),
            is_causal=hiding == "causal",
            enable_gqa=groups != heads,
        )
        ours = prepare(bench, hal.attention, q, k, v, mask, causal=hiding == "causal")
        name = f"{label(q.shape)}, {keys} keys {hiding}"
        yield beside(bench, name, ours, attention_backends(bench, theirs), **target)


def attention_backends(bench: Bench, work: Callable[[], Any]) -> dict[str, Contender]:
    """Prepare PyTorch's own choice, and on a GPU each fused backend that takes the problem."""
    peers, choice = {"torch": bench.torchs(work)}, bench.torch.nn.attention
    for name in ATTENTION_BACKENDS if bench.on_gpu else ():
        with choice.sdpa_kernel(getattr(choice.SDPBackend, name)), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A backend that declines warns, and then raises.
            try:
                work()
            except RuntimeError:
                continue
            peers[f"torch, {name.lower()}"] = bench.torchs(work)
    return peers


def reductions(bench: Bench) -> Iterator[Row]:
    target = {"at_least": 0.95} if bench.on_gpu else {}
    for name, their_name, shape, axis in REDUCTIONS:
        x = bench.random(sized(bench, shape))
        settings = {"correction": 0} if name == "var" else {}
        ours = prepare(bench, getattr(hal, name), x, axis=axis, **settings)
        theirs = functools.partial(getattr(bench.torch, their_name), x, dim=axis, **settings)
        title = f"{name} {label(x.shape)}, axis {axis}"
        yield beside(bench, title, ours, {"torch": bench.torchs(theirs)}, **target)


def maps(bench: Bench) -> Iterator[Row]:
    shape, target = sized(bench, MAP_SHAPE), {"at_least": 0.95} if bench.on_gpu else {}
    operands = bench.random(shape), bench.random(shape), bench.random(shape[1:])
    bench.wait()
    for name, work in MAPS.items():
        ours = bench.ours(functools.partial(work, hal, *map(hal.from_dlpack, operands)))
        peers = {"torch": bench.torchs(functools.partial(work, bench.torch, *operands))}
        yield beside(bench, f"{name}, {label(shape)}", (ours, ""), peers, **target)


def linear(bench: Bench) -> Iterator[Row]:
    """Set each layer beside the time that its products take at the best convolution's rate."""
    functional, batch = bench.torch.nn.functional, 64 if bench.on_gpu else 8
    convolutions = [pointwise(bench, batch, *layer) for layer in POINTWISE_LAYERS]
    for inputs, outputs, activation, adds in VIT_LAYERS:
        shape = (batch * VIT_TOKENS, inputs, outputs)
        x, w = bench.random(shape[:2]), bench.random((outputs, inputs), inputs**-0.5)
        bias, residuals = bench.random((outputs,)), [bench.random(shape[::2])] * adds
        expected = functional.linear(x, w, bias) + sum(residuals)
        expected = getattr(functional, activation)(expected) if activation else expected
        bench.wait()
        layer = hal.Linear(w, bias, activation=activation)
        ours = bench.ours(functools.partial(layer, *map(hal.from_dlpack, (x, *residuals))))
        seconds, *theirs = bench.race(ours, *(contender for contender, _ in convolutions))
        rate = max(work / time for (_, work), time in zip(convolutions, theirs, strict=True))
        yield Row(
            name=f"  {label(shape)} {activation or 'residual' * adds}",
            ours=seconds,
            peer=x.numel() * outputs / rate,
            peer_name="our best 1x1 convolution's rate",
            at_least=None if bench.on_gpu else 0.9,
            note=f"{2e-9 * rate:.0f} GFLOP/s",
            **harness.checked(bench.difference(ours.result, expected), bench.dtype),
        )


def pointwise(
    bench: Bench, batch: int, side: int, channels: int, filters: int
) -> tuple[Contender, int]:
    """Prepare a 1x1 convolution, and count its products."""
    x = bench.random((batch, side, side, channels)).permute(0, 3, 1, 2)
    w, bias = bench.random((filters, channels, 1, 1), channels**-0.5), bench.random((filters,))
    bench.wait()
    layer = hal.Conv(w, bias, activation="relu")
    return bench.ours(functools.partial(layer, hal.from_dlpack(x))), x.numel() * filters


def decoding(bench: Bench) -> Iterator[Row]:
    """Set a linear layer on one row beside one reading of its weights."""
    for outputs, inputs in ((4096, 4096), (32000, 768)):
        x, w = bench.random((1, inputs)), bench.random((outputs, inputs), inputs**-0.5)
        bench.wait()
        ours = bench.ours(functools.partial(hal.Linear(w), hal.from_dlpack(x)))
        product = functools.partial(bench.torch.nn.functional.linear, x, w)
        peers = {"torch": bench.torchs(product), "torch.sum of the weights": bench.torchs(w.sum)}
        yield beside(bench, label((1, inputs, outputs)), (ours, ""), peers)


def bfloat16(bench: Bench) -> Iterator[Row]:
    """Set ViT's products in bfloat16 beside PyTorch's, which uses the processor's own if it can."""
    bench = copy.copy(bench)
    bench.dtype = "bfloat16"
    for inputs, outputs, _, _ in VIT_LAYERS:
        x, w = bench.random((8 * VIT_TOKENS, inputs)), bench.random((inputs, outputs), inputs**-0.5)
        peers = {"torch": bench.torchs(functools.partial(bench.torch.matmul, x, w))}
        yield beside(bench, label((*x.shape, outputs)), prepare(bench, hal.matmul, x, w), peers)


def with_mean(bench: Bench, compare: Any, cpu_target: float | None) -> Iterator[Row]:
    measured = []
    for row in compare(bench):
        measured.append(row)
        yield row
    target = None if bench.on_gpu else cpu_target
    yield harness.geometric_mean(compare.__name__, measured, at_least=target)


def rows(bench: Bench) -> harness.Rows:
    targets = {norms: 1, attention: 1, reductions: 1, maps: None, linear: 0.9, decoding: None}
    targets[bfloat16] = 0.9
    return {
        compare.__name__: functools.partial(with_mean, bench, compare, target)
        for compare, target in targets.items()
    }


if __name__ == "__main__":
    sys.exit(harness.main(harness.make_parser(__doc__), rows))
