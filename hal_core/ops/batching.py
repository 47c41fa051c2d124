"""A convolution as several over parts of its batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from hal_core.contract import ConvProblem, Direction, ElementwiseKind, Entry, TensorSpec
from hal_core.ops.recipe import Pick, Place, Recipe, densified, packing_each_time, places_of
from hal_core.ops.rewrites import Rewrite, Rewritten, operand_names, with_operands
from hal_core.runtime.dtypes import is_half
from hal_core.runtime.layout import alignment_of

BATCHED = ("x", "y", "residual")
_HOST_PART_BYTES = 1 << 20
_INDEX_LIMIT = 2**31 - 1


def with_batch(problem: ConvProblem, size: int) -> ConvProblem:
    """Return the problem for any run of `size` samples that starts at a multiple of that."""

    def part(spec: TensorSpec) -> TensorSpec:
        alignment = alignment_of(spec.alignment | size * spec.strides[0] * spec.dtype.itemsize)
        return replace(spec, shape=(size, *spec.shape[1:]), alignment=alignment)

    named = zip(operand_names(problem), problem.operands, strict=True)
    specs = [part(spec) if spec and name in BATCHED else spec for name, spec in named]
    result: ConvProblem = with_operands(problem, specs)
    return result


def split_for_cache(problem: ConvProblem) -> Rewrite | None:
    """Return the split that keeps a host's temporaries in its cache, whatever the batch."""
    batch = problem.x.shape[0]
    budget = _HOST_PART_BYTES
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        budget = max(budget, problem.w.nbytes)  # Each part costs a pass over the weights.
    size = _largest_divisor(batch, budget * batch // (problem.x.nbytes + problem.y.nbytes))
    return _split(size) if size < batch and _can_split(problem) else None


def splits_to_fit(problem: ConvProblem) -> Iterator[Rewrite]:
    """Yield ever finer splits, where 32-bit indices or the workspace limit may call for one."""
    size = batch = problem.x.shape[0]
    largest = max(spec.extent[1] for spec in (problem.x, problem.y))
    if not _can_split(problem):
        return
    if largest > _INDEX_LIMIT and batch > 1:
        size = _largest_divisor(batch, _INDEX_LIMIT * batch // largest)
        yield _split(size)
    while size > 1 and problem.options.workspace_limit:
        size = _largest_divisor(batch, size // 4)
        yield _split(size)


def _can_split(problem: ConvProblem) -> bool:
    # The parts' gradients would be summed in half precision.
    return problem.direction is not Direction.BACKWARD_WEIGHTS or not is_half(problem.w.dtype)


def _largest_divisor(number: int, most: int) -> int:
    """Equal parts need one entry, and so one packing."""
    small = [d for d in range(1, min(math.isqrt(number), 1 << 16) + 1) if not number % d]
    return max((d for d in (*small, *(number // d for d in small)) if d <= most), default=1)


def _split(size: int) -> Rewrite:
    def apply(problem: ConvProblem) -> Rewritten:
        inner = with_batch(problem, size)
        summed = problem.direction is Direction.BACKWARD_WEIGHTS
        if summed:
            inner = replace(inner, w=densified(inner.w))

        def assemble(entry: Entry, pick: Pick) -> Entry:
            recipe = Recipe(pick)
            share = recipe.temporary(inner.w) if summed else None
            entry = packing_each_time(entry) if summed else entry
            for first in range(0, problem.x.shape[0], size):
                places = [
                    place.view(place.spec.shape, place.spec.strides, first * place.spec.strides[0])
                    if place and name in BATCHED
                    else place
                    for name, place in zip(
                        operand_names(inner), places_of(inner.operands), strict=True
                    )
                ]
                if share is None:
                    recipe.run(entry, places)
                    continue
                recipe.run(entry, [*places[:2], share])
                total = Place(2, problem.w)
                if first:
                    recipe.elementwise(ElementwiseKind.ADD, total, share, total)
                else:
                    recipe.copy(share, total)
            return recipe.finish(entry, "split")

        return inner, assemble

    return Rewrite(0, apply)
