"""A problem as several over parts of its batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hal_core.contract import Form, Problem, Rewrite, Steps, TensorSpec
from hal_core.contract._arrays import is_half
from hal_core.contract.specs import alignment_of

_HOST_PART_BYTES = 1 << 20
_INDEX_LIMIT = 2**31 - 1


def batch_of(problem: Problem) -> int:
    """Return the number of its independent samples; 1 if it has no such axis."""
    return _batched(problem)[0].shape[0] if problem.batched else 1


def with_batch(problem: Problem, size: int) -> Problem:
    """Return the problem for any run of `size` samples that starts at a multiple of that."""

    def part(spec: TensorSpec) -> TensorSpec:
        alignment = alignment_of(spec.alignment | size * spec.strides[0] * spec.dtype.itemsize)
        return replace(spec, shape=(size, *spec.shape[1:]), alignment=alignment)

    named = zip(problem.roles, problem.operands, strict=True)
    return problem.with_operands([part(s) if s and n in problem.batched else s for n, s in named])


def split_for_cache(problem: Problem) -> Rewrite | None:
    """Return the split that keeps a host's temporaries in its cache, whatever the batch."""
    if not _can_split(problem):
        return None
    # Each part costs a pass over a summed output.
    budget = max([_HOST_PART_BYTES, *(spec.nbytes for spec in _summed(problem).values())])
    batch = batch_of(problem)
    size = _largest_divisor(batch, budget * batch // sum(s.nbytes for s in _batched(problem)))
    return _split(size) if size < batch else None


def splits_to_fit(problem: Problem) -> Iterator[Rewrite]:
    """Yield ever finer splits, where 32-bit indices or the workspace limit may call for one."""
    if not _can_split(problem):
        return
    size = batch = batch_of(problem)
    largest = max(spec.extent[1] for spec in _batched(problem))
    if largest > _INDEX_LIMIT:
        size = _largest_divisor(batch, _INDEX_LIMIT * batch // largest)
        yield _split(size)
    while size > 1 and problem.options.workspace_limit:
        size = _largest_divisor(batch, size // 4)
        yield _split(size)


def _batched(problem: Problem) -> list[TensorSpec]:
    return [spec for name in problem.batched if (spec := getattr(problem, name))]


def _summed(problem: Problem) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in problem.outputs.items() if name not in problem.batched}


def _can_split(problem: Problem) -> bool:
    # The parts' sums would be added in half precision.
    return batch_of(problem) > 1 and not any(is_half(s.dtype) for s in _summed(problem).values())


def _largest_divisor(number: int, most: int) -> int:
    """Equal parts need one entry, and so one packing."""
    small = [d for d in range(1, min(math.isqrt(number), 1 << 16) + 1) if not number % d]
    return max((d for d in (*small, *(number // d for d in small)) if d <= most), default=1)


def _split(size: int) -> Rewrite:
    return Rewrite(0, functools.partial(_in_parts, size=size))


def _in_parts(problem: Problem, size: int) -> Form:
    summed: dict[str, Any] = {name: s.densified() for name, s in _summed(problem).items()}
    inner = replace(with_batch(problem, size), **summed)

    def steps(steps: Steps, *operands: Any) -> None:
        whole = dict(zip(problem.roles, operands, strict=True))
        shares = {name: steps.temporary(spec) for name, spec in summed.items()}
        for first in range(0, batch_of(problem), size):
            places = whole | shares
            for name in filter(places.get, problem.batched):
                spec = getattr(inner, name)
                places[name] = whole[name].view(spec.shape, spec.strides, first * spec.strides[0])
            steps.solve(list(places.values()))
            for name, share in shares.items():
                arguments = ("add", whole[name], share) if first else ("copy", share)
                steps.call(*arguments, out=whole[name])

    return Form(inner, steps=steps, name="split")
