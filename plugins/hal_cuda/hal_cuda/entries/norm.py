"""Norms whose rows fit in registers. Longer ones are left to the decomposition."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import DECOMPOSED, Entry, GroupNormProblem, NormProblem, ceil_div
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, divisors, power_of_two

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_THREADS = 128
_THREADS_IN_CLUSTER = 512
_MOST_THREADS = 1024
_LARGEST_CLUSTER = 8
_BYTES_EACH = 64
_MOST_HELD = 16
_LARGE = 1 << 19


def entries(context: CudaContext, problem: NormProblem | GroupNormProblem) -> Iterator[Entry]:
    """Offer the kernel if it can hold a row."""
    if kernel := norm_kernel(context, problem):
        # Instance norm with channels last would use one element of each sector that it reads.
        is_sparse = kernel.settings["LAYOUT"] == "channels_last" and kernel.sizes["group_size"] == 1
        rank = DECOMPOSED - 1 if is_sparse and problem.x.size >= _LARGE else 60
        yield Entry(name="norm", rank=rank, build=partial(kernel.build, context))


def norm_kernel(context: CudaContext, problem: NormProblem | GroupNormProblem) -> Kernel | None:
    """Spread each row, or each group of a sample, over as few threads as can hold it."""
    x, weight, bias, y = problem.x, problem.weight, problem.bias, problem.y
    groups = problem.groups if isinstance(problem, GroupNormProblem) else 1
    rows, group_size = x.shape[0] * groups, x.shape[1] // groups
    length, factors = x.size // rows, [spec for spec in (weight, bias) if spec]
    if not all(spec.is_contiguous for spec in factors):
        return None
    if x.is_contiguous and y.is_contiguous and x.ndim == 2:
        layout, run = "rows", length
    elif x.ndim == 3 and x.is_channels_last and y.is_channels_last:
        layout, run = "channels_last", group_size
    elif x.is_contiguous and y.is_contiguous:
        layout, run, factors = "channels_first", x.shape[2], []
    else:
        return None
    vector = WIDEST_ACCESS // x.dtype.itemsize
    while run % vector or any(
        spec.alignment < min(vector * spec.dtype.itemsize, WIDEST_ACCESS)
        for spec in (x, y, *factors)
    ):
        vector //= 2
    held = min(_BYTES_EACH // (vector * x.dtype.itemsize), _MOST_HELD)
    # Fewer than 4 lanes would read only parts of memory's sectors together.
    vectors = length // vector
    sharers = max(power_of_two(ceil_div(vectors, held)), min(power_of_two(vectors), 4))
    most_blocks = _LARGEST_CLUSTER if context.has_clusters else 1
    cluster = min(max(sharers // _THREADS_IN_CLUSTER, 1), most_blocks)
    lanes = sharers // cluster
    if lanes > _MOST_THREADS:
        return None
    threads = max(_THREADS, lanes)
    return Kernel(
        file="norm",
        function="norm_rows",
        settings={
            "T": x.dtype.name,
            "WEIGHT": (weight or x).dtype.name,
            "BIAS": (bias or x).dtype.name,
            "HAS_WEIGHT": weight is not None,
            "HAS_BIAS": bias is not None,
            "CENTRED": isinstance(problem, GroupNormProblem) or problem.centred,
            "LAYOUT": layout,
            "VECTOR": vector,
            "HELD": held,
            "CLUSTER": cluster,
        },
        sizes={
            "rows": rows,
            "length": length,
            "lane_bits": lanes.bit_length() - 1,
            "channels": x.shape[1],
            "group_size": group_size,
            "groups and run": divisors((groups, run)),
            "eps": float(problem.eps),
            "share": 1 / length,
            "is_urgent": False,
        },
        operands=problem.operands,
        blocks=ceil_div(rows, threads // lanes) * cluster,
        threads=threads,
        cluster=cluster,
    )
