"""Running sums."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from hal_core.contract import Entry, ScanProblem
from hal_cuda.entries.expression import THREADS, Vectors, runs_across, split_or_whole, team_for
from hal_cuda.entries.kernel import Kernel, padded_axes

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_LARGEST_TOTAL = 8


def entries(context: CudaContext, problem: ScanProblem) -> Iterator[Entry]:
    """Offer one launch, and two if the lines are few and long."""
    return split_or_whole(context, "scan", partial(scan_kernels, context, problem))


def scan_kernels(
    context: CudaContext, problem: ScanProblem, may_split: bool
) -> tuple[list[Kernel], int]:
    """Describe the launches of scan.cu, and return their workspace's size too."""
    operands, kept = (*problem.inputs, problem.y0), problem.y0.ndim - 1
    vectors = Vectors(operands, -1, may_spread=False)
    items, across = math.prod(vectors.shape[:kept]), runs_across(operands, kept - 1)
    team = team_for(context, items, vectors.shape[-1], across=across, may_split=may_split)
    settings = {**vectors.settings(problem.expression), "KEPT": padded_axes(kept)}
    kernels = [
        Kernel(
            file="scan",
            settings=settings,
            sizes={
                "team": team.sizes(),
                "only_totals": only_totals,
                "line": vectors.line,
                "kept": vectors.walk(slice(kept)),
                "along": vectors.walk(slice(kept, None)),
            },
            operands=operands,
            blocks=team.blocks * team.shares,
            threads=THREADS,
            takes_workspace=True,
        )
        for only_totals in ((True, False) if team.shares > 1 else (False,))
    ]
    return kernels, team.shares * items * _LARGEST_TOTAL if team.shares > 1 else 0
