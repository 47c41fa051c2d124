"""Whole networks: beside ONNX Runtime on the CPU, and beside torch.compile on a GPU."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from dataclasses import replace

import harness
import models
from harness import Bench, Contender, Row

import hal_core as hal
from hal_core.contract.reference import relative_error

PEERS = {"onnxruntime": "ONNX Runtime", "compile": "torch.compile", "eager": "torch eager"}


def peer_of(bench: Bench) -> str:
    return bench.args.peer or ("compile" if bench.on_gpu else "onnxruntime")


def prepare_peer(bench: Bench, network: str, batch: int) -> Contender:
    weights, images = models.random_weights(network), models.random_images(batch)
    if peer_of(bench) == "onnxruntime":
        model = models.onnx_network(network, weights, batch)
        run = models.onnxruntime_network(model, images, bench.threads)
        return Contender(run, run())
    torch = bench.torch
    module = models.torch_network(network, weights, bench.torch_device, bench.dtype)
    x = torch.from_numpy(images).to(getattr(torch, bench.dtype))
    x = x.contiguous(memory_format=torch.channels_last).to(bench.torch_device)
    if peer_of(bench) == "eager":
        eager = bench.torchs(lambda: module(x), calls=1)
        return replace(eager, result=eager.result.cpu().numpy())
    from torch._inductor import config

    config.freezing = True
    module = torch.fx.symbolic_trace(module)  # straight-line code, so that no graph break can occur
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False, fullgraph=True)
    # It compiles, records and replays. On other data, so that the check would fail if freezing
    # took the images for constants, as it does with an input that is marked as static.
    for _ in range(3):
        compiled(x / 4).cpu()
    return Contender(lambda: compiled(x), compiled(x).cpu().numpy())


def prepare_ours(bench: Bench, network: str, batch: int) -> Contender:
    weights, images = models.random_weights(network), models.random_images(batch)
    graph, output = models.hal_network(network, weights, images, bench.stream, bench.dtype)
    graph.replay().synchronize()
    return Contender(graph.replay, output)


def compare(bench: Bench, network: str, batch: int, ours: Contender, peer: Contender) -> list[Row]:
    seconds, theirs = bench.race(ours, peer, length=8)
    target = {"compile": 1.25, "onnxruntime": 2 if network == "vgg19" else 1.15}
    row = Row(
        name=f"{network}, batch {batch}, {bench.dtype}",
        ours=seconds,
        peer=theirs,
        peer_name=PEERS[peer_of(bench)],
        at_least=None if bench.args.peer else target[peer_of(bench)],
        **harness.checked(relative_error(ours.result.numpy(), peer.result), bench.dtype),
    )
    return [row, *(memory_rows(bench, row) if bench.on_gpu else [])]


def memory_rows(bench: Bench, row: Row) -> list[Row]:
    """Compare what the two allocators took from the driver in this process."""
    gc.collect()
    cuda = bench.torch.cuda
    cuda.empty_cache()
    bench.device.empty_cache()
    stats = bench.device.memory_stats()
    figures = {
        "  memory while it runs": (stats.reserved, cuda.memory_reserved()),
        "  peak memory, with set-up and tuning": (stats.peak_reserved, cuda.max_memory_reserved()),
    }
    shared = {"peer_name": row.peer_name, "unit": "B", "at_most": 1.25, "note": row.name}
    return [
        Row(name=name, ours=ours, peer=peer, **shared) for name, (ours, peer) in figures.items()
    ]


def set_up(bench: Bench, network: str, batch: int) -> Callable[[], list[Row]]:
    peer = prepare_peer(bench, network, batch)
    with hal.options(tune=not bench.args.no_tune):
        ours = prepare_ours(bench, network, batch)
    return functools.partial(compare, bench, network, batch, ours, peer)


def rows(bench: Bench) -> harness.Rows:
    if bench.on_gpu and peer_of(bench) == "onnxruntime":
        raise hal.ArgumentError("ONNX Runtime is a peer on the CPU only.")
    batches = (1, 64) if bench.on_gpu else (1, 8)
    cases = {f"{net}-{batch}": (net, batch) for net in models.NETWORKS for batch in batches}
    if not bench.on_gpu:
        cases["vgg19-1"] = "vgg19", 1

    # On a GPU each row needs a process, and so a peak of memory, of its own.
    if bench.on_gpu or (bench.smoke and bench.args.peer):
        return harness.in_own_processes(bench, set_up, cases, together=True)
    return {name: lambda case=case: set_up(bench, *case)() for name, case in cases.items()}


if __name__ == "__main__":
    parser = harness.make_parser(__doc__)
    parser.add_argument("--peer", choices=PEERS, help="another peer; eager is quick to set up")
    sys.exit(harness.main(parser, rows))
