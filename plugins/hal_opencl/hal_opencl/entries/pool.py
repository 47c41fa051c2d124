"""Max and average pooling, for any strides."""

from __future__ import annotations

import itertools

from hal_core.contract import Entry, PoolKind, PoolProblem, Run, ceil_div
from hal_opencl import kernels
from hal_opencl.context import OpenCLContext
from hal_opencl.devices import GROUP_SIZE
from hal_opencl.kernels import in_3d


def entries(context: OpenCLContext, problem: PoolProblem) -> list[Entry]:
    """Offer the one general entry."""
    x, y = problem.x, problem.y

    def build() -> Run:
        before, after = zip(*problem.padding, strict=True)
        axes = zip(
            *(in_3d(x.shape[2:], 1), in_3d(y.shape[2:], 1)),
            *(in_3d(problem.window, 1), in_3d(problem.stride, 1)),
            *(in_3d(before, 0), in_3d(after, 0), in_3d(problem.dilation, 1)),
            *(in_3d(x.strides[2:], 0), in_3d(y.strides[2:], 0)),
            strict=True,
        )
        fields = [
            *(y.size, y.shape[1], *x.strides[:2], *y.strides[:2]),
            *(kernels.type_code(y), problem.kind is PoolKind.MAX, problem.count_padding),
            *itertools.chain.from_iterable(axes),
        ]
        kernel = kernels.load(context, "pool", y.dtype.name == "float64")
        return kernel.bind(ceil_div(y.size, GROUP_SIZE), kernels.pack(fields))

    return [Entry(name="direct", build=build)]
