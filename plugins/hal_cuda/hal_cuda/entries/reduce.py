"""Reductions. They use no atomic operations, so every run gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, ReduceProblem, Reduction
from hal_core.contract.toolkit.rendering import literal
from hal_cuda.entries.expression import SPELLING, THREADS, Vectors, runs_across, stored_as, team_for
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, build_in_turn, padded_axes

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_MOST_ACROSS = 8  # Each element of such a vector has a partial result in shared memory.
_LARGEST_PARTIAL = 16


def entries(context: CudaContext, problem: ReduceProblem) -> Iterator[Entry]:
    """Offer one launch, and two if few results each have many terms."""
    for name, rank, may_split in (("reduce_split", 50, True), ("reduce", 40, False)):
        kernels, nbytes = reduce_kernels(context, problem, may_split)
        if nbytes or not may_split:
            build = partial(build_in_turn, context, kernels)
            yield Entry(name=name, rank=rank, workspace_bytes=nbytes, build=build)


def reduce_kernels(
    context: CudaContext, problem: ReduceProblem, may_split: bool
) -> tuple[list[Kernel], int]:
    """Describe the launches of reduce.cu, and return their workspace's size too."""
    y, kept, shape = problem.y0, problem.y0.ndim, problem.shape
    across = runs_across(problem.inputs, kept - 1)
    operands = (*problem.inputs, replace(y, shape=shape, strides=y.strides + (0,) * problem.axes))
    axis, most = (kept - 1, _MOST_ACROSS) if across else (-1, WIDEST_ACCESS)
    vectors = Vectors(operands, axis, moved=-1, most=most)
    items, terms = math.prod(vectors.shape[:kept]), math.prod(vectors.shape[kept:])
    settings = vectors.settings(problem.expression)
    dtype = str(settings["VALUE_TYPE"])
    settings |= {
        "KIND": problem.kind,
        "IDENTITY": literal(_identity(problem.kind, dtype), dtype, SPELLING),
        "Y": stored_as(y),
        "ACROSS": across,
        "KEPT": padded_axes(kept),
        "REDUCED": padded_axes(problem.axes),
    }
    teams = [team_for(context, items, terms, across=across, may_split=may_split)]
    shares = teams[0].shares
    if shares > 1:
        teams.append(team_for(context, items, shares, across=True, may_split=False))
    kernels = [
        Kernel(
            file="reduce",
            settings=settings,
            sizes={
                "team": team.sizes(),
                "takes_partials": turn,
                "count": float(math.prod(shape[kept:])),
                "line": vectors.line,
                "kept": vectors.walk(slice(kept)),
                "reduced": vectors.walk(slice(kept, None)),
            },
            operands=operands,
            blocks=team.blocks * team.shares,
            threads=THREADS,
            takes_workspace=True,
            # Both launches must agree on the size of a place in a partial result.
            counts_to=max(math.prod(shape), teams[0].blocks * shares * THREADS),
        )
        for turn, team in enumerate(teams)
    ]
    partials = shares * items * (vectors.width if across else 1)
    return kernels, partials * _LARGEST_PARTIAL if shares > 1 else 0


def _identity(kind: Reduction, dtype: str) -> float:
    if kind in (Reduction.SUM, Reduction.MEAN, Reduction.PROD):
        return int(kind is Reduction.PROD)
    if "int" in dtype:
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return least if kind in (Reduction.MAX, Reduction.ARGMAX) else greatest
    low, high = (0, 1) if dtype == "bool" else (-math.inf, math.inf)
    return low if kind in (Reduction.MAX, Reduction.ARGMAX) else high
