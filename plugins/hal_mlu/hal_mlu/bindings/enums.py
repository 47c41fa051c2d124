"""The numbers of CNNL's enums: from the installed header, or else from the tables here."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

from hal_core.contract import UnsupportedError
from hal_mlu import libraries
from hal_mlu.bindings import cnnl
from hal_mlu.bindings.header import read_enumerators

_KNOWN = {
    "LAYOUT_NCHW": 0,
    "LAYOUT_NHWC": 1,
    "LAYOUT_HWCN": 2,
    "LAYOUT_NDHWC": 3,
    "LAYOUT_ARRAY": 4,
    "DTYPE_HALF": 1,
    "DTYPE_FLOAT": 2,
    "DTYPE_INT8": 3,
    "DTYPE_INT16": 4,
    "DTYPE_INT32": 6,
    "DTYPE_UINT8": 7,
    "DTYPE_BOOL": 8,
    "DTYPE_INT64": 9,
    "DTYPE_DOUBLE": 14,
    "DTYPE_BFLOAT16": 17,
    "COMPUTATION_HIGH_PRECISION": 1,
    "NOT_PROPAGATE_NAN": 0,
    "PROPAGATE_NAN": 1,
    "POOLING_MAX": 0,
    "POOLING_AVERAGE_COUNT_INCLUDE_PADDING": 1,
    "POOLING_AVERAGE_COUNT_EXCLUDE_PADDING": 2,
    "MATMUL_DESC_COMPUTE_TYPE": 0,
    "MATMUL_DESC_TRANSA": 3,
    "MATMUL_DESC_TRANSB": 4,
    "MATMUL_ALLOW_TF32": 10,
    "MATMUL_USE_BETA": 11,
    "OP_TENSOR_ADD": 0,
}
"""Seen in a vendor's header, or fixed by how the vendor's own code uses them."""

_KNOWN_IN_RELEASE_1 = {
    "REDUCE_ADD": 0,
    "REDUCE_AVG": 1,
    "REDUCE_MUL": 2,
    "REDUCE_MAX": 3,
    "REDUCE_MIN": 4,
    "REDUCE_NO_INDICES": 0,
    "32BIT_INDICES": 0,
}

_GUESSED = {
    "SOFTMAX_ACCURATE": 1,
    "SOFTMAX_LOG": 2,
    "SOFTMAX_MODE_MEDIUM_DIMENSION": 1,
    "SOFTMAX_MODE_LOW_DIMENSION": 2,
    "OP_TENSOR_MUL": 2,
    "ACTIVATION_SIGMOID": 0,
    "ACTIVATION_RELU": 1,
    "ACTIVATION_RELU6": 2,
    "ACTIVATION_TANH": 3,
    "ACTIVATION_GELU": 8,
    "ACTIVATION_SILU": 14,
    "ACTIVATION_HIGH_PRECISION": 1,
    **{
        f"CONVOLUTION_{direction}_{name}": number
        for direction in ("FWD", "BWD_DATA", "BWD_FILTER")
        for name, number in (("FASTEST", 0), ("ALGO_DIRECT", 0), ("ALGO_GEMM", 1))
    },
}
"""A wrong one can give wrong results with no error, which is what the known answers are for."""

HEADER_ADVICE = "Some of CNNL's enums had to be guessed: install its development files, for cnnl.h"


def value(name: str) -> int:
    """Return the number of `CNNL_<name>`, or raise UnsupportedError."""
    number = _numbers().get(name)
    if number is None:
        header = header_path()
        raise UnsupportedError(
            f"{header} does not define CNNL_{name}"
            if header
            else f"the number of CNNL_{name} is known only to cnnl.h, which is not installed; "
            "install CNNL's development files"
        )
    return number


def is_defined(name: str) -> bool:
    """Say whether `value` has an answer."""
    return name in _numbers()


def header_path() -> Path | None:
    """Return the cnnl.h that belongs to the loaded library, if there is one."""
    library = Path(libraries.load("cnnl").path)
    headers = [file.parent.parent / "include" / "cnnl.h" for file in (library, library.resolve())]
    return next((header for header in headers if header.is_file()), None)


@functools.cache
def _numbers() -> dict[str, int]:
    header, texts = header_path(), []
    for file in (*sorted(header.parent.glob("cnnl_*.h")), header) if header else ():
        with contextlib.suppress(OSError):
            texts.append(file.read_text(errors="replace"))
    installed = read_enumerators("\n".join(texts))
    known = _KNOWN if cnnl.is_release_2() else _KNOWN | _KNOWN_IN_RELEASE_1
    return known | _GUESSED | {name.removeprefix("CNNL_"): n for name, n in installed.items()}
