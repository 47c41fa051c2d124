"""What was chosen for a call, and why."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hal_core.contract import BoundedCache, Problem
from hal_core.runtime.lane import Step
from hal_core.runtime.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An entry that was considered. Pass its name to `hal.options(entry=...)` to force it."""

    name: str
    rank: int
    workspace_bytes: int
    deterministic: bool
    reduced_precision: bool
    transform: bool
    excluded: str | None = None
    """Why it may not be used, if so."""
    seconds: float | None = None
    """Its time, if this process tuned it."""


@dataclass(frozen=True)
class Packer:
    """Packs a layer's weights. Equal keys mean equal results."""

    step: Step
    nbytes: int
    key: object


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """The entry that a call runs, from `hal.plan` or `Conv.plan`."""

    entry: str
    workspace_bytes: int
    reason: str
    candidates: tuple[Candidate, ...]
    problem: Problem | None = field(repr=False)
    """What the plugins were asked; None if the call needs none of them."""
    _step: Step | None = field(repr=False)
    _output: Layout = field(repr=False)
    _packer: Packer | None = field(default=None, repr=False)

    def __str__(self) -> str:
        lines = [f"{self.entry}: {self.reason}"]
        for candidate in self.candidates:
            facts = [f"rank {candidate.rank}", f"workspace {candidate.workspace_bytes} B"]
            if candidate.seconds is not None:
                facts.append(f"{candidate.seconds * 1e6:.1f} us")
            if candidate.excluded:
                facts.append(f"excluded: {candidate.excluded}")
            lines.append(f"  {candidate.name} ({', '.join(facts)})")
        return "\n".join(lines)


_Value = TypeVar("_Value", bound="Plan | tuple[Plan, Any]")


class PlanCache(BoundedCache[tuple[Any, ...], _Value]):
    """Plans by call, each alone or first in a pair. A new tuning result reaches all such caches."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _caches[id(self)] = self


_caches: weakref.WeakValueDictionary[int, PlanCache[Any]] = weakref.WeakValueDictionary()


def forget_guesses(problem: Problem) -> None:
    """Drop the plans that were made without tuning for a problem that has now been tuned."""
    untuned = replace(problem, options=replace(problem.options, tune=False))
    for reference in _caches.valuerefs():
        cache: dict[Any, Any] = reference() or {}
        for key, value in cache.copy().items():
            if (value[0] if isinstance(value, tuple) else value).problem == untuned:
                cache.pop(key, None)
