"""Compares a model's outputs with those of another implementation."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hal_core.contract import UnsupportedError
from hal_core.contract.reference import Array

_TOLERANCE = {"float16": 1e-2, "bfloat16": 8e-2}
_FULL_PRECISION_TOLERANCE = 1e-3


def tolerance(output: Array, computed_in: str | None) -> float:
    """Return the greatest `relative_error` that a whole model's output may have."""
    if output.dtype.kind in "biu":
        return 0
    return _TOLERANCE.get(computed_in or output.dtype.name, _FULL_PRECISION_TOLERANCE)


def onnxruntime_session(model: Path | str | bytes, threads: int = 0, **sizes: int) -> Any:
    """Open a model on the CPU with every optimisation, and with these named sizes fixed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise it sends usage data.
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its log would print the file's names as they are.
    for symbol, size in sizes.items():
        options.add_free_dimension_override_by_name(symbol, size)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def reference_outputs(file: Path, feeds: Mapping[str, Array]) -> tuple[str, list[Array]]:
    """Return the name of the best reference that is installed, and its outputs."""
    installed = importlib.util.find_spec("onnxruntime") is not None
    name = "ONNX Runtime" if installed else "onnx's reference"
    try:
        if installed:
            session = onnxruntime_session(file)
        else:
            import onnx.reference

            session = onnx.reference.ReferenceEvaluator(onnx.load(file))
        with np.errstate(all="ignore"):
            return name, [np.asarray(output) for output in session.run(None, dict(feeds))]
    except Exception as error:  # neither has a common base for its errors
        raise UnsupportedError(
            f"--check: {name} cannot run this model on these inputs, so leave --check out."
            f" It says: {error}"
        ) from None
