"""The ways to run a model of zoo.py. Each imports its own library, and brings outputs to the host.

As a program it runs one on the CPU, and prints its peak resident bytes. Arguments: RUNTIME NAME
FILE THREADS.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zoo
from one_network import peak_resident_bytes

Run = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Job:
    """A model with random weights, its file, and where to run it."""

    name: str
    file: Path
    threads: int
    batch: int = 1
    device: str = "cpu"
    dtype: str = "float32"

    @functools.cached_property
    def feeds(self) -> zoo.Feeds:
        return zoo.in_type(zoo.MODELS[self.name].feeds(self.batch), self.dtype)


def hal_onnx(job: Job) -> Run:
    from hal_core.integrations.onnx import prepare

    prepared, feeds = prepare(job.file, job.device), job.feeds
    if job.device != "cpu":
        feeds = {name: prepared.device.tensor(array) for name, array in feeds.items()}
    return lambda: prepared.run(feeds)


def onnx_runtime(job: Job) -> Run:
    from hal_core.cli.benchmarking.model_check import onnxruntime_session

    length = next(iter(job.feeds.values())).shape[1]
    session = onnxruntime_session(job.file, job.threads, batch=job.batch, length=length)
    return lambda: session.run(None, job.feeds)


def openvino(job: Job) -> Run:
    sys.modules["openvino.tools"] = None  # The package would load its converter, which sends data.
    from openvino import Core

    core = Core()
    model = core.read_model(job.file)
    model.reshape({name: array.shape for name, array in job.feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Its default may be bfloat16.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.feeds, share_inputs=True).to_tuple()


def _in_torch(job: Job) -> tuple[Any, list[Any]]:
    import architectures
    import torch

    def place(value: Any) -> Any:
        images = not torch.is_tensor(value) or value.ndim == 4
        layout = {"memory_format": torch.channels_last} if images else {}
        return value.to(**layout).to(job.device)

    module = place(architectures.build(zoo.MODELS[job.name], dtype=job.dtype))
    return module, [place(torch.from_numpy(array)) for array in job.feeds.values()]


def _on_host(results: Any) -> list[Any]:
    return [y.cpu().numpy() for y in (results if isinstance(results, tuple) else [results])]


def eager_in_float32(job: Job) -> list[Any]:
    """Return the outputs for the job's own weights and inputs, computed in float32."""
    module, inputs = _in_torch(job)
    return _on_host(module.float()(*(x.float() if x.is_floating_point() else x for x in inputs)))


def _compiled(module: Any, inputs: list[Any], **how: Any) -> Run:
    import torch

    compiled = torch.compile(module, dynamic=False, fullgraph=True, **how)
    return lambda: _on_host(compiled(*inputs))


def torch_compile(job: Job) -> Run:
    from torch._inductor import config

    config.freezing = True
    module, inputs = _in_torch(job)
    if job.name == "vit":
        _make_no_mask(module.model)
    return _compiled(module, inputs, mode="reduce-overhead")


def _make_no_mask(model: Any) -> None:
    """Traced, transformers makes a mask that hides nothing, which rules out the best kernels."""
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])  # It has no mask maker.
    model.config._attn_implementation = "unmasked"


def hal_compile(job: Job) -> Run:
    from torch._inductor import config

    config.freezing = False  # The peer's setting would change how Dynamo hands over the weights.
    return _compiled(*_in_torch(job), backend="hal", options={"freeze": True})


RUNTIMES = {
    "hal": hal_onnx,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "torch.compile": torch_compile,
    "hal-compile": hal_compile,
}

if __name__ == "__main__":
    runtime, name, file, threads = sys.argv[1:]
    run = RUNTIMES[runtime](Job(name, Path(file), int(threads)))
    for _ in range(3):
        run()
    print(peak_resident_bytes())
