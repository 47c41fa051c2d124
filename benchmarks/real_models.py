"""Real models, as users bring them: ONNX files and torch.compile, with default options."""

from __future__ import annotations

import functools
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import export
import harness
import psutil
import runtimes
from harness import Bench, Contender, Row
from runtimes import Job

from hal_core.contract.reference import relative_error


@dataclass(frozen=True)
class Group:
    """Models with their batch sizes, and the targets for each and for their geometric mean."""

    title: str
    each: float
    mean: float
    cases: list[tuple[str, int]]


def _at(batches: tuple[int, ...], names: str) -> list[tuple[str, int]]:
    return [(name, batch) for name in names.split() for batch in batches]


GPU_GROUPS = [
    Group("CNNs", 1.1, 1.4, _at((1, 64), "resnet50 efficientnet_b0 densenet121 convnext_tiny")),
    Group("transformers", 1, 1.25, [*_at((1, 64), "vit bert"), ("whisper_encoder", 1)]),
]
CPU_GROUPS = [
    Group(
        "CNNs",
        1.05,
        1.2,
        _at((1,), "resnet50 efficientnet_b0 mobilenet_v3_small densenet121 inception_v3"),
    ),
    Group("matrix products", 0.95, 1.05, _at((1,), "vit convnext_tiny whisper_encoder minilm")),
]


def folder_of(bench: Bench) -> Path:
    return bench.args.files / bench.dtype


def set_up(bench: Bench, name: str, batch: int, target: float) -> Callable[[], Iterator[Row]]:
    """Start each runtime, ours before PyTorch is loaded. Return the function that times them."""
    # Every runtime is charged for starting Python and opening the device.
    start_up = time.time() - psutil.Process().create_time()
    file = export.write(name, bench.args.exporter, folder_of(bench), dtype=bench.dtype)
    threads = 0 if bench.on_gpu else bench.threads
    job = Job(name, file, threads, batch, bench.torch_device, bench.dtype)
    peers = ["torch.compile"] if bench.on_gpu else ["onnxruntime", "openvino"]
    peers = [peer for peer in peers if peer not in bench.args.without]
    contenders, first_result, gpu_bytes = {}, {}, {}
    for runtime in ["hal", *peers, "hal-compile"]:
        if runtime in bench.args.without:
            continue
        began = time.perf_counter()
        torch = bench.torch if "compile" in runtime else None
        run = runtimes.RUNTIMES[runtime](job)
        run()
        first_result[runtime] = start_up + time.perf_counter() - began
        for _ in range(3):  # torch.compile records, and then replays
            results = run()
        contenders[runtime] = Contender(run, results)
        if bench.on_gpu and torch:
            gpu_bytes[runtime] = torch.cuda.max_memory_reserved()
            gc.collect()
            torch.cuda.empty_cache()  # The other processes need what its tuning left.
        elif bench.on_gpu:
            gpu_bytes[runtime] = bench.device.memory_stats().peak_reserved

    # Two results that are each rounded to half precision lie further apart than either is wrong.
    exact = runtimes.eager_in_float32(job) if bench.on_gpu else None

    def peak_bytes(runtime: str) -> int:
        command = sys.executable, runtimes.__file__, runtime, name, file, str(threads)
        return gpu_bytes[runtime] if bench.on_gpu else int(subprocess.check_output(command))

    def measure() -> Iterator[Row]:
        gc.collect()
        seconds = dict(zip(contenders, bench.race(*contenders.values(), length=4), strict=True))
        peer = min(peers, key=seconds.get)

        def error(runtime: str) -> float:
            pairs = zip(contenders[runtime].result, exact or contenders[peer].result, strict=True)
            return max(relative_error(*pair) for pair in pairs)

        def checked(runtime: str) -> dict[str, object]:
            return harness.checked(error(runtime), bench.dtype)

        row = functools.partial(Row, peer_name=peer)
        others = ", ".join(f"{p} {seconds[p] * 1e3:.2f} ms" for p in peers if p != peer)
        others = f"its own error is {error(peer):.0e}" if exact else others
        title = f"{name}, batch {batch}, {bench.dtype}"
        times = {"ours": seconds["hal"], "peer": seconds[peer]}
        yield row(name=title, **times, at_least=target, note=others, **checked("hal"))
        if "hal-compile" in seconds:
            yield Row(
                name='  torch.compile(backend="hal")',
                ours=seconds["hal-compile"],
                peer=seconds["hal"],
                peer_name="our ONNX route",
                at_most=1.1,
                note=f"{seconds[peer] / seconds['hal-compile']:.2f}x {peer}",
                **checked("hal-compile"),
            )
        cold = not bench.args.keep_caches
        yield row(
            name=f"  first result, {'empty' if cold else 'kept'} caches",
            ours=first_result["hal"],
            peer=first_result[peer],
            at_least=3 if cold and bench.on_gpu else None,
        )
        memory = {"ours": peak_bytes("hal"), "peer": peak_bytes(peer)}
        yield row(name="  peak memory", **memory, unit="B", at_most=1.25)

    return measure


def rows(bench: Bench) -> harness.Rows:
    groups = GPU_GROUPS if bench.on_gpu else CPU_GROUPS
    group_of = {f"{name}-{batch}": group for group in groups for name, batch in group.cases}
    cases = {f"{n}-{batch}": (n, batch, g.each) for g in groups for n, batch in g.cases}
    cold = not bench.args.keep_caches
    apart = harness.in_own_processes(bench, set_up, cases, together=bench.on_gpu, cold=cold)
    measured: dict[str, Row] = {}

    @functools.cache
    def export_chosen() -> None:
        write = functools.partial(export.write, dtype=bench.dtype)
        where = bench.args.exporter, folder_of(bench)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            names = {cases[row][0] for row in bench.chosen(cases)}
            list(pool.map(lambda name: harness.in_new_process(write, name, *where), names))

    def run(name: str) -> Iterator[Row]:
        export_chosen()
        found, group = apart[name](), group_of[name]
        measured[name] = found[0]
        yield from found
        members = [row for other, row in measured.items() if group_of[other] is group]
        if len(members) == len(group.cases):
            mean = harness.geometric_mean(group.title, members, at_least=group.mean)
            yield replace(mean, peer_name="each model's peer")

    return {name: functools.partial(run, name) for name in cases}


if __name__ == "__main__":
    parser = harness.make_parser(__doc__)
    parser.set_defaults(no_tune=True, rounds=31)
    parser.add_argument("--exporter", choices=export.EXPORTERS, default="dynamo")
    parser.add_argument(
        "--files", type=Path, default=export.RANDOM_FILES, help="where to keep them"
    )
    parser.add_argument("--keep-caches", action="store_true", help="reuse compiled kernels")
    parser.add_argument(
        "--without", action="append", default=[], choices=("openvino", "hal-compile")
    )
    sys.exit(harness.main(parser, rows))
