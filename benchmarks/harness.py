"""What the benchmarks share: the command line, interleaved timing, checking and the table."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import functools
import importlib.metadata
import json
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from typing import Any

import hal_core as hal
from hal_core.cli.benchmarking.running import settle
from hal_core.contract.sizes import format_size

TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}
"""The greatest difference from the peer, over the peer's largest value."""
_CALLS_A_GRAPH = 10
_CACHES = (
    *("HAL_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True, kw_only=True)
class Row:
    """Our figure beside the peer's, in seconds or in bytes."""

    name: str
    ours: float
    peer: float
    peer_name: str
    unit: str = "s"
    at_least: float | None = None
    """The target for peer / ours."""
    at_most: float | None = None
    """The target for ours / peer."""
    error: float | None = None
    right: bool = True
    note: str = ""

    @property
    def ratio(self) -> float:
        """The ratio that the target is about; our speed-up where there is no target."""
        top, bottom = (self.ours, self.peer) if self.at_most else (self.peer, self.ours)
        return top / bottom if bottom else math.inf if top else 1.0

    @property
    def verdict(self) -> str:
        if not self.right:
            return "WRONG"
        if self.at_most:
            return "met" if self.ratio <= self.at_most else "short"
        if self.at_least:
            return "met" if self.ratio >= self.at_least else "short"
        return ""


def checked(error: float, dtype: str) -> dict[str, Any]:
    """Return a Row's `error` and `right`."""
    return {"error": error, "right": error <= TOLERANCE[dtype]}


def geometric_mean(name: str, rows: Sequence[Row], **target: Any) -> Row:
    """Sum several rows up in one."""
    return Row(
        name=f"{name}, geometric mean",
        ours=statistics.geometric_mean(row.ours for row in rows),
        peer=statistics.geometric_mean(row.peer for row in rows),
        peer_name=rows[0].peer_name,
        error=max(row.error or 0 for row in rows),
        right=all(row.right for row in rows),
        **target,
    )


@dataclass(frozen=True)
class Contender:
    """`run` queues the work `calls` times. `result` is what that gave when it was set up."""

    run: Callable[[], object]
    result: Any
    calls: int = 1
    owner: object = None
    """Keeps the inputs of a graph alive, which PyTorch leaves to its user."""


class Bench:
    """One device, and the ways of timing work on it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.smoke: bool = args.smoke
        self.device = hal.device(args.device)
        self.on_gpu: bool = self.device.info.backend == "cuda"
        if not self.on_gpu and self.device.info.backend != "cpu":
            raise hal.ArgumentError(f"{self.device} has no peer here. Use --device cpu or cuda.")
        self.dtype = "float16" if self.on_gpu else "float32"
        self.torch_device = str(self.device) if self.on_gpu else "cpu"

    @functools.cached_property
    def stream(self) -> hal.Stream:
        """Where our work runs: on the CPU in the calling thread, as the peers' does."""
        return self.device.stream() if self.on_gpu else self.device.default_stream

    @property
    def threads(self) -> int:
        """The size of our CPU pool, which the peers are given too."""
        return self.device.launch_limits.max_cooperative_workers

    @functools.cached_property
    def torch(self) -> Any:
        """PyTorch at its best, at our precision. Loaded only by the rows that need it."""
        import torch

        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        if self.on_gpu:
            torch.cuda.set_device(self.torch_device)
            torch.backends.cudnn.benchmark = True
            torch.backends.cudnn.allow_tf32 = False
        else:
            torch.set_num_threads(self.threads)
        return torch

    def random(self, shape: Sequence[int], scale: float = 1, dtype: str | None = None) -> Any:
        """Return a torch tensor of normal values on the device."""
        values = self.torch.randn(tuple(shape), device=self.torch_device) * scale
        return values.to(getattr(self.torch, dtype or self.dtype))

    def difference(self, ours: Any, peers: Any) -> float:
        """Return the relative error against a torch tensor, computed on the device."""
        self.wait()
        ours, peers = self.torch.from_dlpack(ours).float(), peers.float()
        if ours.shape != peers.shape:
            return math.inf
        error = float((ours - peers).abs().max() / peers.abs().max())
        return math.inf if math.isnan(error) else error

    def wait(self) -> None:
        """Wait for the whole device, in the same way whoever's work it is."""
        if self.on_gpu:
            self.torch.cuda.synchronize()
        else:
            self.device.synchronize()

    def ours(self, work: Callable[[], Any]) -> Contender:
        """Prepare our work. On a GPU it is captured, so that device time alone is measured."""
        with self.stream:
            result = work()
        if not self.on_gpu and not self.smoke:
            return Contender(work, result)
        with self.stream.capture() as graph:
            for _ in range(_CALLS_A_GRAPH - 1):
                work()
            result = work()
        graph.replay().synchronize()
        return Contender(graph.replay, result, _CALLS_A_GRAPH, work)

    def torchs(self, work: Callable[[], Any], calls: int = _CALLS_A_GRAPH) -> Contender:
        """Prepare PyTorch's work, as `ours` does."""
        result = work()
        if not self.on_gpu:
            return Contender(work, result)
        self.wait()
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, capture_error_mode="relaxed"):
            for _ in range(calls - 1):
                work()
            result = work()
        graph.replay()
        self.wait()
        return Contender(graph.replay, result, calls, work)

    def race(self, *contenders: Contender, length: int = 1) -> list[float]:
        """Return each contender's median seconds for one call; `length` lengthens the samples."""
        seconds = 0 if self.smoke else length * (3e-3 if self.on_gpu else 15e-3)

        def timed(contender: Contender, repeats: int) -> float:
            contender.run()  # wakes the threads and fills the caches that the others emptied
            self.wait()
            began = time.perf_counter()
            for _ in range(repeats):
                contender.run()
            self.wait()
            return (time.perf_counter() - began) / repeats

        def sampler(contender: Contender) -> Callable[[], float]:
            self._settle()
            repeats = max(1, math.ceil(seconds / timed(contender, 1)))
            return lambda: timed(contender, repeats) / contender.calls

        return self.medians(*map(sampler, contenders))

    def medians(self, *samplers: Callable[[], float], rounds: int = 9) -> list[float]:
        """Take samples in turn, each round starting one further on, and return their medians."""
        samples: list[list[float]] = [[] for _ in samplers]
        for start in range(1 if self.smoke else self.args.rounds or rounds):
            for turn in range(start, start + len(samplers)):
                self._settle()
                samples[turn % len(samplers)].append(samplers[turn % len(samplers)]())
        return [statistics.median(values) for values in samples]

    def _settle(self) -> None:
        """Wait until the last contender's threads stop spinning, which would slow the next."""
        if not (self.on_gpu or self.smoke):
            settle()

    def chosen(self, names: Iterable[str]) -> list[str]:
        """Return the rows that the command line asks for."""
        patterns = self.args.rows or ["*"]
        return [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns)]

    def hardware(self) -> dict[str, Any]:
        facts = {"device": self.device.info.name, **self.device.libraries}
        if not self.on_gpu:
            facts["threads"] = self.threads
        for package in ("hal-core", "torch", "onnxruntime", "openvino"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                facts[package] = importlib.metadata.version(package)
        return facts


Rows = Mapping[str, Callable[[], Iterable[Row]]]

SetUp = Callable[..., Callable[[], Iterable[Row]]]
"""Takes a Bench and a case's arguments, and returns the function that times the case."""


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return what a function gives in a process that has done nothing else."""
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return process.submit(function, *arguments).result()


def in_own_processes(
    bench: Bench, set_up: SetUp, cases: Mapping[str, Any], *, together: bool, cold: bool = False
) -> Rows:
    """Give each case a process, which starts with empty caches if `cold`.

    If `together`, all are set up at once, which is slow host work, and then timed one by one.
    """
    started: dict[str, tuple[ProcessPoolExecutor, Future[None]]] = {}
    scratch = tempfile.TemporaryDirectory()

    def start(names: list[str]) -> None:
        if together:  # Compilers are idle for much of the time, so they get more than their share.
            share = max(1, (os.cpu_count() or 1) // len(names))
            os.environ.setdefault("OMP_NUM_THREADS", str(share))
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(share, 4)))
        for name in names:
            process, folder = ProcessPoolExecutor(1, _SPAWN), scratch.name if cold else None
            started[name] = (
                process,
                process.submit(_set_up, set_up, bench.args, cases[name], folder),
            )
        wait(future for _, future in started.values())

    def rows(name: str) -> list[Row]:
        if name not in started:
            start(bench.chosen(cases) if together else [name])
        process, was_set_up = started[name]
        with process:
            was_set_up.result()
            return process.submit(_measure).result()

    return {name: functools.partial(rows, name) for name in cases}


_measures: list[Callable[[], Iterable[Row]]] = []
"""What a case's process keeps from its set-up until its turn."""


def _set_up(set_up: SetUp, args: argparse.Namespace, case: Any, scratch: str | None) -> None:
    if scratch:
        os.environ.update({name: tempfile.mkdtemp(dir=scratch) for name in _CACHES})
    _measures.append(set_up(Bench(args), *case))


def _measure() -> list[Row]:
    return list(_measures[0]())


def make_parser(description: str | None, device: str = "auto") -> argparse.ArgumentParser:
    """Return a parser of the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("rows", nargs="*", help="names or patterns from --list (default: all)")
    parser.add_argument("--device", default=device)
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to stderr")
    parser.add_argument("--rounds", type=int, help="the number of samples of each contender")
    parser.add_argument("--no-tune", action="store_true", help="use the default entries")
    parser.add_argument("--smoke", action="store_true", help="only show that it runs, and is right")
    return parser


def main(parser: argparse.ArgumentParser, make_rows: Callable[[Bench], Rows]) -> int:
    """Run the chosen rows. The status is 1 if one is wrong or raises; falling short is no error."""
    args = parser.parse_args()
    try:
        bench = Bench(args)
        rows = make_rows(bench)
    except hal.HalError as error:
        parser.error(str(error))
    for pattern in args.rows:
        if not fnmatch.filter(rows, pattern):
            parser.error(f"{pattern!r} is no row on {bench.device}. Use {', '.join(rows)}.")
    if args.list:
        print("\n".join(bench.chosen(rows)))
        return 0
    show = functools.partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    show(bench.device.info.name + ("; a smoke run, whose timings mean nothing" * args.smoke))
    show(_line("row", "ours", "peer", "ratio", "target", "", "error", "the peer"))
    results, failed = [], []
    for name in bench.chosen(rows):
        try:
            with hal.options(tune=not args.no_tune):
                for row in rows[name]():
                    results.append(replace(row, at_least=None, at_most=None) if args.smoke else row)
                    show(_format(results[-1]))
        except Exception:  # the other rows are still worth having
            traceback.print_exc()
            failed.append(name)
    hardware = bench.hardware()  # last, so that PyTorch has loaded its own CUDA libraries by now
    show(", ".join(f"{name}: {value}" for name, value in hardware.items()))
    if failed:
        show(f"Failed to run: {', '.join(failed)}")
    if args.json:
        listed = [{**asdict(r), "ratio": r.ratio, "verdict": r.verdict} for r in results]
        report = {"version": 1, "hardware": hardware, "smoke": args.smoke, "tune": not args.no_tune}
        print(json.dumps({**report, "rows": listed, "failed": failed}, indent=1))
    return int(bool(failed) or not all(row.right for row in results))


def _format(row: Row) -> str:
    def amount(value: float) -> str:
        if not row.unit:
            return f"{value:.2e}"
        if row.unit == "B":
            return format_size(int(value))
        return f"{value * 1e6:.1f} us" if value < 1e-3 else f"{value * 1e3:.2f} ms"

    target = f"<= {row.at_most}" if row.at_most else f">= {row.at_least}" if row.at_least else ""
    return _line(
        *(row.name, amount(row.ours), amount(row.peer), f"{row.ratio:.2f}", target, row.verdict),
        "" if row.error is None else f"{row.error:.0e}",
        row.peer_name + (f"; {row.note}" if row.note else ""),
    )


def _line(*cells: str) -> str:
    return "{:<42} {:>10} {:>10} {:>6} {:<7} {:<5} {:<5} {}".format(*cells)
