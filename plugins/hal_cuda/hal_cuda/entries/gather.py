"""Reading by indices. It moves bits, so one kernel serves all types of a size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hal_core.contract import Entry, GatherProblem, Run, ceil_div
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, padded_axes, vector_width, walk

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256


def entries(context: CudaContext, problem: GatherProblem) -> Iterator[Entry]:
    """Offer the kernel that takes any types and strides."""

    def build() -> Run:
        launch = gather_kernel(problem).build(context)

        def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
            stream.fill(buffers[3], 0, problem.fault.nbytes)
            launch(stream, buffers, None)

        return run

    yield Entry(name="gather", rank=50, build=build)


def gather_kernel(problem: GatherProblem) -> Kernel:
    """Describe a launch of gather.cu. Neighbours that have one index move as one element."""
    x, indices, y = problem.x, problem.indices, problem.y
    width = vector_width(
        (x, y), -1, 1 if indices.strides[-1] else WIDEST_ACCESS // y.dtype.itemsize
    )
    shape = [*y.shape[:-1], y.shape[-1] // width]
    source, target = ([*(step // width for step in s.strides[:-1]), s.strides[-1]] for s in (x, y))
    return Kernel(
        file="gather",
        settings={
            "OPERANDS": 3,
            "AXES": padded_axes(y.ndim),
            "SIZE": width * y.dtype.itemsize,
            "INDEX": indices.dtype.name,
        },
        sizes={
            "places": math.prod(shape),
            "length": x.shape[0],
            "step": source[0],
            "walk": walk(shape, [source[1:], indices.strides, target]),
        },
        operands=problem.operands,
        blocks=ceil_div(math.prod(shape), _THREADS),
        threads=_THREADS,
    )
