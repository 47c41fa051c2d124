"""Maps: one kernel for each expression."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hal_core.contract import Entry, MapProblem, ceil_div
from hal_cuda.entries.expression import THREADS, Vectors
from hal_cuda.entries.kernel import Kernel, padded_axes

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_UNROLL = 2


def entries(context: CudaContext, problem: MapProblem) -> Iterator[Entry]:
    """Offer the kernel that takes any types and strides."""
    yield Entry(name="map", rank=50, build=lambda: map_kernel(problem).build(context))


def map_kernel(problem: MapProblem) -> Kernel:
    """Describe a launch of map.cu."""
    operands = (*problem.inputs, *problem.results)
    vectors = Vectors(operands, -1)
    count = math.prod(vectors.shape)
    return Kernel(
        file="map",
        settings={
            **vectors.settings(problem.expression),
            "AXES": padded_axes(len(vectors.shape)),
            "UNROLL": _UNROLL,
        },
        sizes={"vectors": count, "line": vectors.line, "walk": vectors.walk()},
        operands=operands,
        blocks=ceil_div(count, THREADS * _UNROLL),
        threads=THREADS,
    )
