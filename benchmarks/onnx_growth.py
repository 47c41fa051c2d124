"""How the ONNX backend's costs grow: with the lengths that it has seen, and with a model's size."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import export
import harness
import numpy as np
import onnx.parser
import psutil
import zoo
from harness import Bench, Row

import hal_core as hal
from hal_core.cli.benchmarking.model_check import onnxruntime_session
from hal_core.contract.reference import relative_error
from hal_core.integrations.onnx import prepare


def serve(runtime: str, file: Path, threads: int, count: int, passes: int) -> dict[str, Any]:
    """Embed sentences of random lengths. Each pass has new ones, and ends with a look at memory."""
    if runtime == "hal":
        run = prepare(file, "cpu").run
    else:
        run = functools.partial(onnxruntime_session(file, threads).run, None)
    facts: dict[str, Any] = {"seconds": [], "resident": []}
    for lengths in np.random.default_rng(0).integers(8, 129, (passes, count)):
        sentences = [zoo.MODELS["minilm"].feeds(1, length) for length in lengths]
        began = time.perf_counter()
        vectors = [run(feeds)[0].mean(1) for feeds in sentences]
        facts["seconds"].append(time.perf_counter() - began)
        facts["resident"].append(psutil.Process().memory_info().rss)
        facts.setdefault("vectors", np.concatenate(vectors))
    return facts


def lengths(bench: Bench) -> Iterator[Row]:
    folder, count = export.RANDOM_FILES / "trained", 10 if bench.smoke else 300
    file = bench.args.model or export.write("minilm", "published", folder)

    def process(runtime: str, passes: int) -> dict[str, Any]:
        return harness.in_new_process(serve, runtime, file, bench.threads, count, passes)

    sides = "hal", "onnxruntime"
    process("hal", 1)  # fills the disk cache
    ours, theirs = (process(runtime, 4) for runtime in sides)
    samplers = [lambda runtime=runtime: process(runtime, 1)["seconds"][0] for runtime in sides]
    seconds, peer = bench.medians(*samplers, rounds=5)
    row = functools.partial(Row, peer_name="ONNX Runtime")
    error = harness.checked(relative_error(ours["vectors"], theirs["vectors"]), "float32")
    yield row(name=f"MiniLM, {count} new lengths", ours=seconds, peer=peer, at_most=2, **error)
    yield row(name="  the fourth pass", ours=ours["seconds"][-1], peer=theirs["seconds"][-1])
    yield row(name="  memory", ours=ours["resident"][-1], peer=theirs["resident"][-1], unit="B")
    yield Row(
        name="  memory after the fourth pass",
        ours=ours["resident"][-1],
        peer=ours["resident"][1],
        peer_name="ours after the second",
        unit="B",
        at_most=1.05,
    )


def chain(blocks: int) -> onnx.ModelProto:
    """Return residual blocks of five nodes. Each has its own weight, and reads a shape."""
    body = "".join(
        f"a{n} = MatMul(x{n}, w{n}) b{n} = Tanh(a{n}) c{n} = Add(x{n}, b{n})"
        f" s{n} = Shape(x{n}) x{n + 1} = Reshape(c{n}, s{n}) "
        for n in range(blocks)
    )
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]>'
        f" chain (float[batch, 16] x0) => (float[batch, 16] x{blocks}) {{ {body} }}"
    )
    # Small, so that rounding errors do not grow along the chain.
    weights = np.random.default_rng(0).standard_normal((blocks, 16, 16), np.float32) / blocks
    for n, weight in enumerate(weights):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{n}"))
    return model


def sizes(bench: Bench) -> Iterator[Row]:
    feeds, blocks = zoo.normal(1, name="x0", shape=(16,)), 10 if bench.smoke else 200
    large, small = chain(10 * blocks), chain(blocks)
    (expected,) = onnxruntime_session(large.SerializeToString()).run(None, feeds)
    error = relative_error(prepare(large, "cpu").run(feeds)[0], expected)

    def seconds(model: onnx.ModelProto, run: bool) -> float:
        began = time.perf_counter()
        prepared = prepare(model, "cpu")
        if run:
            prepared.run(feeds)
        return time.perf_counter() - began

    for name, run in (("prepare", False), ("prepare and first run", True)):
        samplers = [functools.partial(seconds, model, run) for model in (large, small)]
        ours, peer = bench.medians(*samplers, rounds=5)
        yield Row(
            name=f"{name}, {len(large.graph.node)} nodes",
            ours=ours,
            peer=peer,
            peer_name="ours at a tenth of the nodes",
            at_most=13,
            **harness.checked(error, "float32"),
        )


def rows(bench: Bench) -> harness.Rows:
    if bench.on_gpu:
        raise hal.ArgumentError("This is for the CPU.")
    return {"lengths": functools.partial(lengths, bench), "nodes": functools.partial(sizes, bench)}


if __name__ == "__main__":
    parser = harness.make_parser(__doc__, device="cpu")
    parser.set_defaults(no_tune=True)
    parser.add_argument("--model", type=Path, help="MiniLM's file; by default it is downloaded")
    sys.exit(harness.main(parser, rows))
