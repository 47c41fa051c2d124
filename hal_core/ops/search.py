"""The candidates for a task: the plugins' own first, then ever costlier compositions."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hal_core.contract import (
    ConvProblem,
    DeviceLostError,
    Entry,
    HalWarning,
    Options,
    OutOfMemoryError,
    Problem,
    Run,
    UnsupportedError,
)
from hal_core.ops import batching
from hal_core.ops.plans import Candidate
from hal_core.ops.rewrites import CHANNELS_LAST, Rewrite, apply_chain, chains
from hal_core.ops.task import Task
from hal_core.runtime.copying import offered
from hal_core.runtime.device import Device


@dataclass(eq=False)
class Contender:
    """A candidate while the choice is being made."""

    entry: Entry
    excluded: str | None = None
    seconds: float | None = None
    run: Run | None = None
    pack: Run | None = None

    def describe(self) -> Candidate:
        """Return it as users see it."""
        entry = self.entry
        return Candidate(
            name=entry.name,
            rank=entry.rank,
            workspace_bytes=entry.workspace_bytes,
            deterministic=entry.deterministic,
            reduced_precision=entry.reduced_precision,
            transform=entry.transform,
            excluded=self.excluded,
            seconds=self.seconds,
        )


class Search:
    """Finds candidates only as far as they are asked for, since a plugin's answer can be slow."""

    def __init__(self, device: Device, task: Task, options: Options) -> None:
        self.device = device
        self.task = task
        self.options = options
        self.seen: list[Contender] = []
        self.excluded: dict[str, str] = {}
        """Names that are not to be used, with the reasons. Set it before the search begins."""
        self.met_workspace_limit = False
        self._found: list[tuple[tuple[Rewrite, ...], list[Contender]]] = []
        self._chains = self._all_chains(task.problem) if task.problem else iter(())
        self._offers: dict[Problem, list[Entry]] = {}
        self._parts: dict[Problem, Entry] = {}

    def groups(self) -> Iterator[tuple[tuple[Rewrite, ...], list[Contender]]]:
        """Yield each chain of rewrites with its candidates, best first."""
        yield from list(self._found)
        for chain in self._chains:
            group = self._contenders(chain)
            self._found.append((chain, group))
            self.seen += group
            yield chain, group

    def first_buildable(self) -> Contender | None:
        """Return the default choice. One of negative rank is taken only if no other will do."""
        for _, group in self.groups():
            for contender in group:
                if contender.entry.rank >= 0 and self.build(contender):
                    return contender
        by_rank = sorted(self.seen, key=lambda contender: -contender.entry.rank)
        return next(filter(self.build, by_rank), None)

    def named(self, name: str) -> Contender | None:
        """Return the candidate of this name, or else one composed around that entry."""
        for _, group in self.groups():
            for contender in group:
                found = contender.entry.name
                if (found == name or found.startswith(name + "+")) and self.build(contender):
                    return contender
        return None

    def worth_timing(self) -> list[Contender]:
        """Return all up to the default choice, and those that a channels-last copy would allow."""
        self.first_buildable()
        for chain, _ in self.groups():
            if sum(rewrite.cost for rewrite in chain) >= CHANNELS_LAST.cost:
                break
        return [contender for contender in self.seen if self.build(contender)]

    def build(self, contender: Contender) -> bool:
        """Build a candidate unless it is excluded, which a failure makes it."""
        entry = contender.entry
        if contender.excluded is None and contender.run is None:
            try:
                with self.device._open().active():
                    contender.pack = entry.packing.build() if entry.packing else None
                    contender.run = entry.build()
            except (DeviceLostError, OutOfMemoryError):
                raise
            except UnsupportedError as error:
                contender.excluded = str(error)
            except Exception as error:
                contender.excluded = f"building it failed: {type(error).__name__}: {error}"
                warnings.warn(f"{entry.name} is skipped: {contender.excluded}", HalWarning, 2)
        return contender.excluded is None

    def pick(self, problem: Problem) -> Entry:
        """Return the built entry for a part of a composition."""
        entry = self._parts.get(problem)
        if entry is None:
            options = replace(self.options, entry=None, tune=False)
            task = Task(self.task.output, replace(problem, options=options))
            search = Search(self.device, task, options)
            chosen = search.first_buildable()
            if chosen is None or chosen.run is None:
                why = "".join(f" ({contender.excluded})" for contender in search.seen[:1])
                kind = getattr(problem, "kind", "")
                raise UnsupportedError(f"no entry can do its {kind} step{why}")
            run = chosen.run
            entry = self._parts[problem] = replace(chosen.entry, build=lambda: run)
        return entry

    def _all_chains(self, problem: Problem) -> Iterator[tuple[Rewrite, ...]]:
        if not isinstance(problem, ConvProblem):
            yield from chains(problem)
            return
        on_host = self.device._open().context.host_accessible
        for_cache = batching.split_for_cache(problem) if on_host else None
        for chain in chains(problem):
            copies_images = any(rewrite.cost >= CHANNELS_LAST.cost for rewrite in chain)
            yield (for_cache, *chain) if for_cache and copies_images else chain
        for split in batching.splits_to_fit(problem):
            yield from ((split, *chain) for chain in chains(problem))

    def _contenders(self, chain: tuple[Rewrite, ...]) -> list[Contender]:
        assert self.task.problem is not None
        rewritten = apply_chain(self.task.problem, chain)
        if rewritten is None:
            return []
        inner, assemble = rewritten
        if inner in self._offers:
            return []  # A cheaper chain led to the same problem.
        offers = self._offers[inner] = offered(self.device, inner)
        composed = any(rewrite.cost for rewrite in chain)
        taken = {contender.entry.name for contender in self.seen if not contender.excluded}
        # A last resort that already takes the problem gains nothing from copies around it.
        offers = [e for e in offers if not (composed and e.rank < 0 and e.name in taken)]
        found = []
        for entry in offers:
            try:
                whole = self.task.adapt(assemble(entry, self.pick), self.pick)
            except UnsupportedError as error:
                found.append(Contender(entry, f"composing it failed: {error}"))
            else:
                found.append(Contender(whole, self._exclusion(whole)))
        return found

    def _exclusion(self, entry: Entry) -> str | None:
        options, limit = self.options, self.options.workspace_limit
        if entry.reduced_precision and not options.allow_tf32:
            return "it rounds float32, and allow_tf32 is off"
        if options.deterministic and not entry.deterministic:
            return "it is not deterministic"
        if options.direct_only and entry.transform:
            return "it uses a transform, and direct_only is on"
        if limit is not None and entry.workspace_bytes > limit:
            self.met_workspace_limit = True
            return f"its workspace of {entry.workspace_bytes} bytes is over the limit of {limit}"
        return self.excluded.get(entry.name)
