"""Quantised ONNX files beside ONNX Runtime: their time, and their distance from the float model."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import export
import harness
import numpy as np
import zoo
from harness import Bench, Contender, Row

import hal_core as hal
from hal_core.cli.benchmarking.model_check import onnxruntime_session
from hal_core.integrations.onnx import prepare

FOLDER = export.RANDOM_FILES / "trained"


def images(count: int, seed: int) -> list[zoo.Feeds]:
    drawn = np.random.default_rng(seed).standard_normal((count, 1, 3, 224, 224), np.float32)
    return [{"images": image} for image in drawn]


def minilm() -> tuple[Path, Path]:
    from huggingface_hub import hf_hub_download

    quantized = hf_hub_download(zoo.MODELS["minilm"].published[0], "onnx/model_quantized.onnx")
    return export.write("minilm", "published", FOLDER), Path(quantized)


def resnet50(activations: str) -> tuple[Path, Path]:
    """Quantise with the defaults of ONNX Runtime's own tool, but for the activations' type."""
    plain = export.write("resnet50", "torchscript", FOLDER)
    quantized = FOLDER / f"resnet50.{activations}.onnx"
    if not quantized.exists():
        onnxruntime_session(plain)  # It turns the usage data off.
        from onnxruntime import quantization

        reader = SimpleNamespace(get_next=functools.partial(next, iter(images(8, 0)), None))
        kind = quantization.QuantType[activations]
        quantization.quantize_static(plain, quantized, reader, activation_type=kind)
    return plain, quantized


def compare(
    bench: Bench, name: str, files: Callable[[], tuple[Path, Path]], samples: list[zoo.Feeds]
) -> Iterator[Row]:
    """Time the first sample. Rounding differs from step to step, so errors are taken over all."""
    plain, quantized = files()
    exact, peer = (
        functools.partial(onnxruntime_session(file, bench.threads).run, None)
        for file in (plain, quantized)
    )
    ours = prepare(quantized, "cpu").run
    expected = np.concatenate([exact(feeds)[0].ravel() for feeds in samples])

    def error(run: Callable[[zoo.Feeds], list[np.ndarray]]) -> float:
        got = np.concatenate([run(feeds)[0].ravel() for feeds in samples])
        return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))

    errors = error(ours), error(peer)
    runs = (Contender(functools.partial(run, samples[0]), None) for run in (ours, peer))
    row = functools.partial(Row, peer_name="ONNX Runtime", right=errors[0] <= 1.25 * errors[1])
    seconds, theirs = bench.race(*runs, length=2)
    yield row(name=name, ours=seconds, peer=theirs, at_least=1)
    yield row(name="  error", ours=errors[0], peer=errors[1], unit="", at_most=1.25)


def rows(bench: Bench) -> harness.Rows:
    if bench.on_gpu:
        raise hal.ArgumentError("This is for the CPU. On a GPU, run `layers.py int8`.")
    sentences = zoo.MODELS["minilm"].feeds
    cases = {
        f"minilm-{length}": (minilm, [sentences(1, length - n) for n in range(8)])
        for length in (16, 128)
    }
    for kind in ("QInt8", "QUInt8"):
        cases[f"resnet50-{kind[1:].lower()}"] = functools.partial(resnet50, kind), images(8, 1)
    return {name: functools.partial(compare, bench, name, *case) for name, case in cases.items()}


if __name__ == "__main__":
    parser = harness.make_parser(__doc__, device="cpu")
    parser.set_defaults(no_tune=True, rounds=31)
    sys.exit(harness.main(parser, rows))
