"""Resampling."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, ResizeProblem, ceil_div
from hal_cuda.entries.geometry import pixel_walk, spatial, widened
from hal_cuda.entries.kernel import Kernel

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


def entries(context: CudaContext, problem: ResizeProblem) -> Iterator[Entry]:
    """Offer the one kernel, which takes any strides."""
    yield Entry(name="resize", rank=50, build=partial(resize_kernel(problem).build, context))


def resize_kernel(problem: ResizeProblem) -> Kernel:
    """Describe a launch of resize.cu."""
    x, y = widened(problem.x, 3), widened(problem.y, 3)
    ratios, offsets = spatial(problem.ratios, 3, 1.0), spatial(problem.offsets, 3, 0.0)
    axes = zip(x.shape[2:], y.shape[2:], ratios, offsets, strict=True)
    changes = [(before, ratio, offset) != (after, 1, 0) for before, after, ratio, offset in axes]
    vector, pixels = pixel_walk(x, y, shares_inputs=False)
    return Kernel(
        file="resize",
        settings={
            "T": f"uint{8 * x.dtype.itemsize}" if problem.mode == "nearest" else x.dtype.name,
            "REAL": "float64" if x.dtype.name == "float64" else "float32",
            "VECTOR": vector,
            **{f"TAPS_{axis}": _TAPS[problem.mode] * changes[axis] for axis in range(3)},
        },
        sizes={
            "outputs": y.size // vector,
            "pixels": pixels,
            "x_shape": x.shape[2:],
            "strides": [x.strides, y.strides],
            "coordinates": [float(number) for number in (*ratios, *offsets)],
        },
        operands=problem.operands,
        blocks=ceil_div(y.size // vector, _THREADS),
        threads=_THREADS,
    )
