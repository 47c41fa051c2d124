"""Writing by indices: in the order of the updates, or all at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hal_core.contract import Entry, Run, ScatterProblem, ceil_div
from hal_cuda.entries.elementwise import strided_kernel
from hal_cuda.entries.expression import stored_as
from hal_cuda.entries.kernel import Kernel, divisor, padded_axes, walk

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 256
_FEW_UPDATES = 64


def entries(context: CudaContext, problem: ScatterProblem) -> Iterator[Entry]:
    """Offer the ordered kernel, which comes first unless each thread would have many updates."""
    build, dtype = partial(_build, context, problem), problem.y.dtype
    rank = 60 if problem.indices.shape[0] <= _FEW_UPDATES else 40
    yield Entry(name="scatter_in_order", rank=rank, build=partial(build, False))
    if problem.combine is None or dtype.itemsize > 1:  # No atomic operation takes a single byte.
        commutes = problem.combine is not None and (problem.combine != "add" or dtype.kind != "f")
        yield Entry(
            name="scatter_atomic", rank=50, deterministic=commutes, build=partial(build, True)
        )


def scatter_kernel(problem: ScatterProblem, atomic: bool) -> Kernel:
    """Describe a launch of scatter.cu, whose buffers are (indices, updates, y, fault)."""
    indices, _, y = specs = problem.indices, problem.updates, problem.y
    count, *shape = indices.shape
    threads = math.prod(shape) * (count if atomic else 1)
    combine = "maximum" if problem.combine == "add" and y.dtype.kind == "b" else problem.combine
    return Kernel(
        file="scatter",
        settings={
            "OPERANDS": len(specs),
            "AXES": padded_axes(len(shape)),
            "T": stored_as(y) if combine else f"uint{8 * y.dtype.itemsize}",
            "INDEX": indices.dtype.name,
            "COMBINE": combine or "none",
            "ATOMIC": atomic,
        },
        sizes={
            "threads": threads,
            "count": count,
            "length": y.shape[0],
            "steps": [spec.strides[0] for spec in specs],
            "places": divisor(math.prod(shape)),
            "walk": walk(shape, [spec.strides[1:] for spec in specs]),
        },
        operands=(*specs, problem.fault),
        blocks=ceil_div(threads, _THREADS),
        threads=_THREADS,
    )


def _build(context: CudaContext, problem: ScatterProblem, atomic: bool) -> Run:
    copy = strided_kernel("copy", problem.x, None, None, problem.y).build(context)
    update = scatter_kernel(problem, atomic).build(context)

    def run(stream: Any, buffers: Sequence[Any], workspace: Any) -> None:
        x, _, _, y, fault = buffers
        stream.fill(fault, 0, problem.fault.nbytes)
        if x.address != y.address:
            copy(stream, (x, None, None, y), None)
        update(stream, buffers[1:], None)

    return run
