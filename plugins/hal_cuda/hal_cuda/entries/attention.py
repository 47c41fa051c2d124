"""Attention that never stores the scores: our two kernels, and cuDNN's for tuning to compare."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hal_core.contract import AttentionProblem, Entry, ceil_div, pad_up
from hal_cuda.entries import attention_cudnn
from hal_cuda.entries.expression import stored_as
from hal_cuda.entries.kernel import Kernel, divisors, vector_width

if TYPE_CHECKING:
    from hal_cuda.context import CudaContext

_TILE = 64  # keys at a time, columns in a panel, and the plain kernel's queries
_MOST_PANELS = 4
_PANEL_ROW_BYTES = 128
_REGISTERS = 65536  # of a multiprocessor
_VECTOR = 8
_MOST_PARTS = 8
_FEWEST_TILES = 5
"""Of keys, for a block that shares them. With fewer, joining costs more than it saves."""
_QUERIES_TO_FILL = 160  # for each multiprocessor


def entries(context: CudaContext, problem: AttentionProblem) -> Iterator[Entry]:
    """Offer tensor cores for aligned half-precision rows, and the plain kernel for anything."""
    given, problem = problem, _heads_as_queries(problem)
    q, v = problem.q, problem.v
    if (
        context.capability >= (8, 0)
        and q.dtype.itemsize == 2
        and max(q.shape[3], v.shape[3]) <= _MOST_PANELS * _TILE
        and _run(problem) > 1
    ):
        # More queries share each tile of keys, which pays once the heads are large.
        choices = (128, 64) if q.shape[3] > _TILE else (64, 128)
        for place, queries in enumerate(choices if q.shape[2] > 64 else (64,)):
            if kernel := tiled_kernel(context, problem, queries):
                build = partial(kernel.build, context)
                yield Entry(name=f"attention_tiled_{queries}", rank=60 - place, build=build)
        if _run(problem) == _VECTOR:
            yield from attention_cudnn.entries(context, given)
    yield Entry(name="attention_plain", rank=10, build=lambda: plain_kernel(problem).build(context))


def _run(problem: AttentionProblem) -> int:
    return vector_width((problem.q, problem.k, problem.v, problem.y), 3, _VECTOR)


def _parts(context: CudaContext, problem: AttentionProblem, queries: int, resident: int) -> int:
    """Return how many blocks share the keys. Each mostly waits, so few leave the GPU idle."""
    if context.capability != (9, 0):
        return 1
    batch, heads, length, _ = problem.q.shape
    slots = min(resident * queries, _QUERIES_TO_FILL) * context.multiprocessors
    room = slots // (batch * heads * pad_up(length, queries))
    return max(1, min(room, ceil_div(problem.k.shape[2], _TILE) // _FEWEST_TILES, _MOST_PARTS))


def tiled_kernel(context: CudaContext, problem: AttentionProblem, queries: int) -> Kernel | None:
    """Describe a launch of attention_tiled.cu, if the card has the shared memory for it."""
    panels, threads = ceil_div(max(problem.q.shape[3], problem.v.shape[3]), _TILE), 2 * queries
    shared_bytes = panels * (queries + 4 * _TILE) * _PANEL_ROW_BYTES
    if shared_bytes > context.max_shared_bytes:
        return None
    registers = 128 if panels <= 2 else 256
    resident = min(context.max_shared_bytes // shared_bytes, _REGISTERS // (registers * threads))
    parts = _parts(context, problem, queries, resident)
    return _kernel(
        problem,
        queries,
        parts,
        {
            "PANELS": panels,
            "MASKS_KEYS": bool(problem.mask and not problem.mask.strides[2]),
            "WARP_GROUPS": context.capability == (9, 0),
            "RESIDENT": resident,
            "RUN": _run(problem),
        },
        file="attention_tiled",
        threads=threads,
        shared_bytes=shared_bytes,
        cluster=parts,
    )


def plain_kernel(problem: AttentionProblem) -> Kernel:
    """Describe a launch of attention_plain.cu."""
    panels = ceil_div(problem.v.shape[3], _TILE)
    return _kernel(problem, _TILE, panels, {}, file="attention_plain", threads=256)


def _heads_as_queries(problem: AttentionProblem) -> AttentionProblem:
    """With one query, the heads that share keys go in one tile, so that those are read once."""
    (batch, heads, length, _), groups = problem.q.shape, problem.k.shape[1]
    if length > 1 or problem.diagonal is not None:
        return problem

    def regrouped(spec: Any) -> Any:
        return spec and spec.reshaped((batch, groups, heads // groups, spec.shape[3]))

    return replace(
        problem, **{name: regrouped(getattr(problem, name)) for name in ("q", "mask", "y")}
    )


def _kernel(
    problem: AttentionProblem, queries: int, parts: int, settings: dict[str, Any], **launch: Any
) -> Kernel:
    """`parts` blocks share the work on that many queries."""
    (batch, heads, length, depth), (_, groups, keys, width) = problem.q.shape, problem.v.shape
    tiles, mask = ceil_div(length, queries), problem.mask
    return Kernel(
        settings={
            "T": problem.q.dtype.name,
            "MASK": stored_as(mask or problem.q),
            "HAS_MASK": mask is not None,
            **settings,
        },
        sizes={
            "shape": [length, keys, depth, width],
            "diagonal": keys if problem.diagonal is None else problem.diagonal,
            "counts": divisors((parts, tiles, heads, heads // groups)),
            "strides": [spec.strides if spec else (0,) * 4 for spec in problem.operands],
            "scale": float(problem.scale),
            "is_urgent": False,
        },
        operands=problem.operands,
        blocks=batch * heads * parts * tiles,
        **launch,
    )
