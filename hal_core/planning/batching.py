"""A problem as several, over parts of an axis along which its work is independent."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from hal_core.contract import Form, Problem, Rewrite, TensorSpec, ceil_div, pad_up
from hal_core.contract._arrays import is_half
from hal_core.contract.specs import MAX_ALIGNMENT, alignment_of
from hal_core.planning.composition import Composition

Axes: TypeAlias = Mapping[str, int]
"""One of `Problem.divisible`."""

_HOST_PART_BYTES = 1 << 20
_INDEX_LIMIT = 2**31 - 1
_MOST_PARTS = 4096
_LEAST_PART = 256  # In elements. What is declined below this is not declined for its size.


def batch_of(problem: Problem) -> int:
    """Return the number of its independent samples; 1 if it has no such axis."""
    return _length(problem, _batch(problem)) if problem.batched else 1


def with_batch(problem: Problem, size: int) -> Problem:
    """Return the problem for any run of `size` samples that starts at a multiple of that."""
    return _part(problem, _batch(problem), size, size)


def split_for_cache(problem: Problem) -> Rewrite | None:
    """Return the split that keeps a host's temporaries in its cache, whatever the batch."""
    axes, batch = _batch(problem), batch_of(problem)
    if not _can_split(problem, axes):
        return None
    # Each part costs a pass over a summed output.
    budget = max([_HOST_PART_BYTES, *(spec.nbytes for spec in _summed(problem, axes).values())])
    nbytes = sum(spec.nbytes for spec in _cut(problem, axes).values())
    size = _largest_divisor(batch, budget * batch // nbytes)
    return _split(axes, size) if size < batch else None


def splits_to_fit(problem: Problem) -> Iterator[Rewrite]:
    """Yield ever finer splits of the batch, where 32-bit indices or the workspace call for one."""
    axes = _batch(problem)
    if not _can_split(problem, axes):
        return
    size = batch = batch_of(problem)
    largest = max(spec.extent[1] for spec in _cut(problem, axes).values())
    if largest > _INDEX_LIMIT:
        size = _largest_divisor(batch, _INDEX_LIMIT * batch // largest)
        yield _split(axes, size)
    while size > 1 and problem.options.workspace_limit:
        size = _largest_divisor(batch, size // 4)
        yield _split(axes, size)


def splits_for_size(problem: Problem) -> Iterator[tuple[Rewrite, ...]]:
    """Yield ever finer splits of a problem that no entry takes, halving the longest axis."""
    ways = [axes for axes in problem.divisible if _can_split(problem, axes)]
    lengths = [_length(problem, axes) for axes in ways]
    sizes, part = list(lengths), problem
    while max(sizes, default=1) > 1:
        way = sizes.index(max(sizes))
        most = ceil_div(sizes[way], 2)
        sizes[way] = _largest_divisor(lengths[way], most)
        if sizes[way] * 4 <= most:  # With a shorter last part, then.
            sizes[way] = pad_up(most, MAX_ALIGNMENT if most > 4 * MAX_ALIGNMENT else 1)
        part = _part(part, ways[way], sizes[way], sizes[way])
        elements = max(spec.size for spec in _cut(part, ways[way]).values())
        if elements < _LEAST_PART or math.prod(map(ceil_div, lengths, sizes)) > _MOST_PARTS:
            return
        yield tuple(
            _split(a, n) for a, n, all_ in zip(ways, sizes, lengths, strict=True) if n < all_
        )


def _batch(problem: Problem) -> Axes:
    return dict.fromkeys(problem.batched, 0)


def _cut(problem: Problem, axes: Axes) -> dict[str, TensorSpec]:
    return {name: spec for name in axes if (spec := getattr(problem, name))}


def _length(problem: Problem, axes: Axes) -> int:
    return max(spec.shape[axes[name]] for name, spec in _cut(problem, axes).items())


def _summed(problem: Problem, axes: Axes) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in problem.outputs.items() if name not in axes}


def _can_split(problem: Problem, axes: Axes) -> bool:
    # The parts' sums would be added in half precision.
    rounds = any(is_half(spec.dtype) for spec in _summed(problem, axes).values())
    return bool(axes) and _length(problem, axes) > 1 and not rounds


def _part(problem: Problem, axes: Axes, size: int, step: int) -> Problem:
    """Return the problem for a run of `size` that starts at any multiple of `step`."""
    changes: dict[str, Any] = {}
    for name, spec in _cut(problem, axes).items():
        axis = axes[name]
        changes[name] = replace(
            spec,
            shape=(*spec.shape[:axis], size, *spec.shape[axis + 1 :]),
            alignment=alignment_of(spec.alignment | step * spec.byte_strides[axis]),
        )
    return _with(problem, changes)


def _with(problem: Problem, specs: Mapping[str, TensorSpec]) -> Problem:
    named = zip(problem.roles, problem.operands, strict=True)
    return problem.with_operands([specs.get(name, spec) for name, spec in named])


def _largest_divisor(number: int, most: int) -> int:
    """Equal parts need one entry, and so one packing."""
    small = [d for d in range(1, min(math.isqrt(number), 1 << 16) + 1) if not number % d]
    return max((d for d in (*small, *(number // d for d in small)) if d <= most), default=1)


def _split(axes: Axes, size: int) -> Rewrite:
    return Rewrite(0, functools.partial(_in_parts, axes=axes, size=size))


def _in_parts(problem: Problem, axes: Axes, size: int) -> Form:
    summed: dict[str, Any] = {name: s.densified() for name, s in _summed(problem, axes).items()}
    length = _length(problem, axes)
    inner, last = (
        _with(_part(problem, axes, count, size), summed) for count in (size, length % size)
    )

    def steps(steps: Composition, *operands: Any) -> None:
        whole = dict(zip(problem.roles, operands, strict=True))
        shares = {name: steps.temporary(spec) for name, spec in summed.items()}
        for first in range(0, length, size):
            places, part = whole | shares, inner if first + size <= length else last
            for name, spec in _cut(part, axes).items():
                start = first * spec.strides[axes[name]]
                places[name] = whole[name].view(spec.shape, spec.strides, start)
            if length % size:
                steps.solve_alone(list(places.values()), None if part is inner else part)
            else:
                steps.solve(list(places.values()))
            for name, share in shares.items():
                arguments = ("add", whole[name], share) if first else ("copy", share)
                steps.call(*arguments, out=whole[name])

    return Form(inner, steps=steps, name="split")
