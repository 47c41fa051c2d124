"""torchvision's networks after `convert`, beside the same networks on PyTorch's own kernels."""

from __future__ import annotations

import copy
import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from harness import Bench, Contender, Row, Rows, checked, main, make_parser

LAYOUTS = {"nchw": "contiguous_format", "nhwc": "channels_last"}


def make_rows(bench: Bench) -> Rows:
    networks = ["resnet50"] if bench.on_gpu else ["resnet50", "mobilenet_v2"]
    works = [("train", 64)] if bench.on_gpu else [("infer", 1), ("infer", 8), ("train", 8)]
    rows = {"tiny-conv": functools.partial(tiny_conv, bench)}
    for network, (work, batch), layout in itertools.product(networks, works, LAYOUTS):
        name = f"{network}-{work}-{batch}-{layout}"
        rows[name] = functools.partial(compare, bench, name, network, work, batch, layout)
    if not bench.on_gpu:
        quiet = rows["mobilenet_v2-infer-1-nchw"]
        rows["busy"] = functools.partial(beside_a_busy_process, quiet)
    return rows


def beside_a_busy_process(rows: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield from [replace(row, name=f"{row.name}, busy") for row in rows()]
        finally:
            process.kill()


def compare(
    bench: Bench, name: str, network: str, work: str, batch: int, layout: str
) -> Iterator[Row]:
    torch, training = bench.torch, work == "train"
    memory_format = getattr(torch, LAYOUTS[layout])
    shape = (2, 3, 64, 64) if bench.smoke else (batch, 3, 224, 224)
    images = bench.random(shape, dtype="float32").contiguous(memory_format=memory_format)
    labels = torch.randint(1000, shape[:1], device=bench.torch_device)
    plain = build(bench, network).to(memory_format=memory_format).train(training)

    def contender(model: Any) -> Contender:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

        @torch.set_grad_enabled(training)
        def run() -> Any:
            with torch.autocast("cuda", torch.float16, enabled=bench.on_gpu):
                scores = model(images)
            if training:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores.float(), labels).backward()
                optimizer.step()
            return scores.detach()

        return Contender(run, run())

    ours, peer = contender(converted(plain)), contender(plain)
    for _ in range(0 if bench.smoke else 3):  # Torch's allocator takes some steps to settle.
        ours.run(), peer.run()
    seconds = bench.race(ours, peer, length=30 if bench.on_gpu else 1)
    yield Row(
        name=name,
        ours=seconds[0],
        peer=seconds[1],
        peer_name="torch",
        at_most=1.3 if bench.on_gpu else 1.1,
        **checked(bench.difference(ours.result, peer.result), bench.dtype),
    )


def tiny_conv(bench: Bench) -> Iterator[Row]:
    """A layer so small that its time is the host's."""
    torch = bench.torch
    x = bench.random((1, 16, 4, 4)).contiguous(memory_format=torch.channels_last).requires_grad_()
    plain = torch.nn.Conv2d(16, 16, 3, padding=1, bias=False)
    plain = plain.to(x.device, x.dtype, memory_format=torch.channels_last)

    def forward(layer: Any) -> Any:
        return layer(x)

    @torch.enable_grad()
    def both_passes(layer: Any) -> Any:
        return torch.autograd.grad(layer(x), (x, layer.weight), x)[1]

    for work in (forward, both_passes):
        runs = [functools.partial(work, layer) for layer in (converted(plain), plain)]
        ours, peer = (Contender(run, run()) for run in runs)
        seconds = bench.race(ours, peer)
        yield Row(
            name=f"tiny-conv, {work.__name__.replace('_', ' ')}",
            ours=seconds[0],
            peer=seconds[1],
            peer_name="torch",
            **checked(bench.difference(ours.result, peer.result), bench.dtype),
        )


def converted(model: Any) -> Any:
    from hal_core.integrations.torch import convert

    return convert(copy.deepcopy(model))


def build(bench: Bench, network: str) -> Any:
    """Return a network with random weights that, like a trained one, does not magnify rounding."""
    torch = bench.torch
    import torchvision

    model = torchvision.models.get_model(network).to(bench.torch_device)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            if name.endswith(("bn3", "conv.3")):  # the last of a block
                module.weight.fill_(0.1)
    model(bench.random((4, 3, 224, 224), dtype="float32"))  # sets the running statistics
    return model


if __name__ == "__main__":
    sys.exit(main(make_parser(__doc__), make_rows))
