"""Reductions. They use no atomic operations, so every run gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hal_core.contract import Entry, ReduceProblem, Reduction, ceil_div, pad_up
from hal_core.contract.toolkit.rendering import literal
from hal_cuda.entries.expression import (
    SPELLING,
    THREADS,
    Team,
    Vectors,
    runs_across,
    split_or_whole,
    stored_as,
    team_for,
)
from hal_cuda.entries.kernel import WIDEST_ACCESS, Kernel, padded_axes, power_of_two

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_MOST_ACROSS = 8  # Each element of such a vector has a partial result in shared memory.
_LARGEST_PARTIAL = 16
_WIDEST_TEAM = 32
_LEAST_RUN = 64  # bytes that neighbouring threads read together
_BLOCKS_AT_ONCE = 4  # on each multiprocessor
_FEW_TERMS, _MANY_TERMS = 8, 64  # for each thread


def entries(context: CudaContext, problem: ReduceProblem) -> Iterator[Entry]:
    """Offer one launch, and two if few results each have many terms."""
    return split_or_whole(context, "reduce", partial(reduce_kernels, context, problem))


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
    if across:
        teams = [_team_across(context, items, terms, vectors.access_bytes, may_split)]
    else:
        teams = [team_for(context, items, terms, across=False, may_split=may_split)]
    shares = teams[0].shares
    if shares > 1:
        teams.append(_team_across(context, items, shares, WIDEST_ACCESS, False))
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
                "is_urgent": False,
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


def _team_across(
    context: CudaContext, items: int, terms: int, access_bytes: int, may_split: bool
) -> Team:
    """Narrow the blocks until they fill the GPU, and only then pay for a second launch."""
    units = context.multiprocessors
    width, least = _WIDEST_TEAM, _LEAST_RUN // access_bytes
    while width > least and items < 0.9 * units * width:
        width //= 2
    each = terms * min(width, items) // THREADS
    splits = may_split and each > (_MANY_TERMS if items >= units else 2 * _FEW_TERMS)
    width = min(max(width, 2 * least) if splits else width, _WIDEST_TEAM, power_of_two(items))
    lanes = min(THREADS // width, power_of_two(ceil_div(terms, 4)))
    blocks = ceil_div(items, THREADS // lanes)
    shares = min(_BLOCKS_AT_ONCE * units // blocks, terms // (lanes * _FEW_TERMS)) if splits else 1
    share = pad_up(ceil_div(terms, max(shares, 1)), lanes)
    return Team(items, terms, share, ceil_div(terms, share), width, lanes, blocks)


def _identity(kind: Reduction, dtype: str) -> float:
    if kind in (Reduction.SUM, Reduction.MEAN, Reduction.PROD):
        return int(kind is Reduction.PROD)
    if "int" in dtype:
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return least if kind in (Reduction.MAX, Reduction.ARGMAX) else greatest
    low, high = (0, 1) if dtype == "bool" else (-math.inf, math.inf)
    return low if kind in (Reduction.MAX, Reduction.ARGMAX) else high
