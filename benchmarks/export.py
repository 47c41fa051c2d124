"""Write the models of zoo.py to a folder: NAME.EXPORTER.onnx, and their inputs as NAME.npz."""

from __future__ import annotations

import argparse
import inspect
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zoo

EXPORTERS = ("torchscript", "dynamo")
RANDOM_FILES = Path(__file__).parents[1] / "build" / "models"
"""Where the timings keep the files that they export."""


def export(module: Any, feeds: zoo.Feeds, exporter: str, path: Path) -> None:
    """Export with an open batch, and for tokens an open length. The feeds' batch must exceed 1."""
    import torch

    axes = {
        name: {0: "batch", 1: "length"} if array.dtype.kind == "i" else {0: "batch"}
        for name, array in feeds.items()
    }
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    if exporter == "dynamo":
        options = {"dynamo": True, "external_data": False, "verbose": False}
        packed = inspect.getfullargspec(module.forward).varargs
        options["dynamic_shapes"] = (tuple(axes.values()),) if packed else tuple(axes.values())
    else:  # An older opset, as most published files have: GELU arrives in pieces.
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    with (
        warnings.catch_warnings(action="ignore"),
        tempfile.TemporaryDirectory(dir=path.parent) as d,
    ):
        torch.onnx.export(module, inputs, Path(d, path.name), input_names=list(feeds), **options)
        Path(d, path.name).replace(path)  # so that a file that exists is whole


def write(
    name: str, exporter: str, folder: Path, *, trained: bool = False, dtype: str = "float32"
) -> Path:
    """Write one file, unless it is there, and return its path."""
    model, path = zoo.MODELS[name], folder / f"{name}.{exporter}.onnx"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if exporter == "published":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(*model.published), path)
    else:
        import architectures

        module = architectures.build(model, trained=trained, dtype=dtype)
        export(module, zoo.in_type(model.feeds(2), dtype), exporter, path)
    return path


def _try_to_write(name: str, exporter: str, args: argparse.Namespace) -> bool:
    try:
        print(write(name, exporter, args.folder, trained=not args.random), flush=True)
    except Exception:  # the other files are still worth having
        print(f"{name}, {exporter}: {traceback.format_exc(-3)}", file=sys.stderr, flush=True)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="files that it already holds are kept")
    parser.add_argument("names", nargs="*", help=f"of {', '.join(zoo.MODELS)} (default: all)")
    parser.add_argument("--random", action="store_true", help="random weights; needs no network")
    parser.add_argument("--exporter", choices=EXPORTERS, help="only this one")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    args = parser.parse_args()
    if unknown := set(args.names) - set(zoo.MODELS):
        parser.error(f"There is no model {unknown.pop()!r}. Use {', '.join(zoo.MODELS)}.")
    args.folder.mkdir(parents=True, exist_ok=True)
    files = []
    for name in args.names or zoo.MODELS:
        model = zoo.MODELS[name]
        np.savez(args.folder / f"{name}.npz", **model.feeds(1))
        if model.builder:
            files += [(name, each) for each in EXPORTERS if args.exporter in (None, each)]
        if model.published and not args.random:
            files.append((name, "published"))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        written = [pool.submit(_try_to_write, *file, args) for file in files]
    return int(not all(future.result() for future in written))


if __name__ == "__main__":
    sys.exit(main())
