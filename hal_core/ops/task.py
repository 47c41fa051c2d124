"""What a call asks for, once its arguments are checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hal_core.contract import Entry, Problem, TensorSpec
from hal_core.ops.recipe import Pick, Recipe, packing_each_time, places_of
from hal_core.runtime.layout import Layout


@dataclass(frozen=True)
class Task:
    """An operation's output and problem. With neither problem nor shortcut, nothing is to do."""

    output: Layout
    problem: Problem | None = None
    given: tuple[TensorSpec | None, ...] = ()
    """The operands as they lie, where some break the contract's promises to plugins."""
    staged: tuple[TensorSpec | None, ...] = ()
    """The same as the problem sees them, which takes copies."""
    shortcut: Callable[[Pick], Entry] | None = None
    """Makes the entry for a sum over nothing."""

    def adapt(self, entry: Entry, pick: Pick) -> Entry:
        """Turn an entry for the problem into one for the call's own operands."""
        if self.given != self.staged:
            recipe = Recipe(pick)
            recipe.run_staged(entry, places_of(self.given), self.staged)
            entry = recipe.finish(entry)
        packs_once = getattr(self.problem, "constant_weights", False)
        return entry if packs_once else packing_each_time(entry)
