"""What was chosen for a call, and why."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hal_core.contract import BoundedCache, Packing, Problem
from hal_core.runtime.engine.ordering import Submission
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.tensors.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An entry that was considered. Pass its name to `hal.options(entry=...)` to force it.

    Attributes:
        name: `plugin:entry`, with a `+` part for each step that the core adds round it.
        rank: Higher is preferred, unless tuning says otherwise.
        workspace_bytes: The scratch memory that it needs.
        deterministic: It gives the same bits on every run.
        reduced_precision: It rounds float32 operands, as TF32 does.
        transform: It uses Winograd or FFT.
        excluded: Why it may not be used, if so.
        seconds: Its time, if this process tuned it.
    """

    name: str
    rank: int
    workspace_bytes: int
    deterministic: bool
    reduced_precision: bool
    transform: bool
    excluded: str | None = None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """The entry that a call runs, from `hal.plan` or `Conv.plan`. Print it for a table.

    Attributes:
        entry: The chosen candidate's name.
        workspace_bytes: The scratch memory that it needs.
        reason: Why it was chosen.
        candidates: All that were considered.
        problem: What the plugins were asked; None if the call needs none of them.
    """

    entry: str
    workspace_bytes: int
    reason: str
    candidates: tuple[Candidate, ...]
    problem: Problem | None = field(repr=False)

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


class Packer(NamedTuple):
    """Packs a layer's constant. Equal keys mean equal results."""

    step: Step
    packing: Packing
    key: object


@dataclass
class Prepared:
    """A plan, with all that running it takes."""

    plan: Plan
    step: Any
    """A Step; None if the outputs are empty."""
    outputs: list[Layout]
    packer: Packer | None = None
    constants: tuple[Any, ...] = ()
    """A layer's own inputs, which follow the first."""
    packing: Submission | None = None
    """The work that packed one of them."""
    sequences: Sequence[tuple[int, Any]] = ()
    """The parameters that are tuples, with their places."""
    all_candidates: Callable[[], tuple[Candidate, ...]] | None = None
    """Lists the plan's candidates and those that a plugin deferred, if there are any."""

    def __post_init__(self) -> None:
        self.only_output = self.outputs[0] if self.step and len(self.outputs) == 1 else None

    def whole_plan(self) -> Plan:
        """Return the plan as users see it."""
        listed = self.all_candidates
        return replace(self.plan, candidates=listed()) if listed else self.plan


class PlanCache(BoundedCache[tuple[Any, ...], Prepared]):
    """Plans by call. A new tuning result reaches all such caches."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        _caches[id(self)] = self


_caches: weakref.WeakValueDictionary[int, PlanCache] = weakref.WeakValueDictionary()


def forget_guesses(problem: Problem) -> None:
    """Drop the plans that were made without tuning for a problem that has now been tuned."""
    untuned = replace(problem, options=replace(problem.options, tune=False))
    for reference in _caches.valuerefs():
        cache: dict[Any, Any] = reference() or {}
        for key, value in cache.copy().items():
            if value.plan.problem == untuned:
                cache.pop(key, None)
