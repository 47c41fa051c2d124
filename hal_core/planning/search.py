"""The candidates for a call: the plugins' own first, then ever costlier compositions."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace

from hal_core import contract
from hal_core.contract import Entry, Form, Options, Problem, Rewrite, Run, UnsupportedError
from hal_core.planning import batching
from hal_core.planning.composition import Pick, compose, constant_of, packing_each_time
from hal_core.planning.fallback import host_entry
from hal_core.planning.plans import Candidate
from hal_core.runtime.copies.on_device import offered
from hal_core.runtime.engine.device_state import DeviceState

Chain = tuple[Rewrite, ...]

_COPY_COST = 1
_DEEPEST = 16  # Decompositions within decompositions.


@dataclass(eq=False)
class EntryCandidate:
    """A candidate while the choice is being made."""

    entry: Entry
    excluded: str | None = None
    failed: bool = False
    """It is excluded for a fault, which smaller parts would only repeat."""
    seconds: float | None = None
    run: Run | None = None
    pack: Run | None = None
    recompose: Callable[[], Entry] | None = None
    """Makes the entry again of parts that are known to build, where it is only a forecast."""
    find: Callable[[], list[EntryCandidate]] | None = None
    """Lists the candidates that it merely stands for."""

    def describe(self) -> Candidate:
        """Return it as users see it."""
        facts = vars(self.entry) | vars(self)
        return Candidate(**{field.name: facts[field.name] for field in fields(Candidate)})


class Search:
    """Finds candidates only as far as they are asked for, since a plugin's answer can be slow."""

    def __init__(
        self,
        device: DeviceState,
        form: Form,
        options: Options,
        on_host: bool = False,
        depth: int = 0,
    ) -> None:
        self.device = device
        self.problem = form.problem and replace(form.problem, options=options)
        self.form = replace(form, problem=self.problem)
        self.options = options
        self.excluded: dict[str, str] = {}
        """Names that are not to be used, with the reasons. Set it before the search begins."""
        self.declined: dict[str, str] = {}
        """The first reason that each plugin has given for offering nothing."""
        self.met_workspace_limit = False
        self.forecasts = True
        """Work out a decomposition that is outranked, only for the list of candidates to show."""
        self._on_host = on_host
        self._depth = depth
        self._found: list[tuple[Chain, list[EntryCandidate]]] = []
        self._chains = self._all_chains(self.problem) if self.problem else iter([()])
        self._asked: set[Problem] = set()
        self._parts: dict[object, Search] = {}

    @property
    def seen(self) -> list[EntryCandidate]:
        """The candidates that have been listed so far."""
        return [one for _, group in self._found for one in group if one.find is None]

    @property
    def has_deferred(self) -> bool:
        """Some candidates were never listed, since better ones were enough."""
        return any(one.find for _, group in self._found for one in group)

    def seen_and_deferred(self) -> list[EntryCandidate]:
        """Return both kinds. This changes nothing, so threads may ask at once."""
        return [one for _, group in self._found for one in _listing(list(group))]

    def best(self, accept: Callable[[EntryCandidate], bool] | None = None) -> EntryCandidate | None:
        """Return the default choice, built. One of negative rank is taken if no other will do."""
        accept = accept or self.build
        for _, group in self._groups():
            for candidate in _listing(group):
                if candidate.entry.rank >= 0 and accept(candidate):
                    return candidate
        return next(filter(accept, sorted(self.seen, key=lambda one: -one.entry.rank)), None)

    def named(self, name: str) -> EntryCandidate | None:
        """Return the candidate of this name, or else one composed around that entry."""
        for _, group in self._groups():
            for candidate in _listing(group):
                if f"{candidate.entry.name}+".startswith(f"{name}+") and self.build(candidate):
                    return candidate
        return None

    def worth_timing(self) -> list[EntryCandidate]:
        """Return all up to the default choice, and those that one change of layout would allow."""
        self.best()
        for chain, _ in self._groups():
            if _cost(chain) >= _COPY_COST:
                break
        return [one for _, group in self._found for one in _listing(group) if self.build(one)]

    def build(self, candidate: EntryCandidate) -> bool:
        """Build a candidate unless it is excluded, which a failure makes it."""
        if candidate.excluded is None and candidate.run is None:
            with _excluding(candidate, "building"), self.device.active():
                entry = candidate.entry = (candidate.recompose or (lambda: candidate.entry))()
                candidate.excluded = self._exclusion(entry)
                if entry.packing:
                    build = entry.packing.build
                    candidate.pack = build() if self.forecasts else _built_at_need(build)
                candidate.run = entry.build()
        return candidate.excluded is None

    def _pick(self, form: Form, build: bool = True) -> Entry:
        """Return the entry for a part of a composition: built, or else the likely one."""
        if self._depth > _DEEPEST:
            raise UnsupportedError(f"its steps are nested more than {_DEEPEST} deep")
        key = form.problem or form.steps, form.given, form.staged
        options = self.problem.step_options if self.problem else self.options
        options = replace(options, entry=None, tune=False)
        if key not in self._parts:
            self._parts[key] = Search(self.device, form, options, self._on_host, self._depth + 1)
        search = self._parts[key]
        chosen = search.best(None if build else lambda candidate: candidate.excluded is None)
        if chosen is None:
            reasons = [*(one.excluded for one in search.seen), *search.declined.values()]
            why = f" ({reasons[0]})" if reasons else ""
            label = form.problem.label if form.problem else form.name
            raise UnsupportedError(f"no entry can do its {label} step{why}")
        run = chosen.run
        return replace(chosen.entry, build=lambda: run) if run else chosen.entry

    def _groups(self) -> Iterator[tuple[Chain, list[EntryCandidate]]]:
        """Yield each chain of rewrites with its candidates, best first."""
        yield from list(self._found)
        for chain in self._chains:
            group = self._candidates(chain)
            self._found.append((chain, group))
            yield chain, group

    def _all_chains(self, problem: Problem) -> Iterator[Chain]:
        """Yield the combinations of rewrites to try, the cheapest first, beginning with none."""
        yield ()
        choices = itertools.product(*([None, *stage] for stage in problem.easier_forms))
        chains = sorted((tuple(filter(None, choice)) for choice in choices), key=_cost)
        in_host_memory = self.device.context.host_accessible
        for_cache = batching.split_for_cache(problem) if in_host_memory else None
        for chain in chains[1:]:
            copies = any(rewrite.cost >= _COPY_COST for rewrite in chain)
            yield (for_cache, *chain) if for_cache and copies else chain
        for split in batching.splits_to_fit(problem):
            yield from ((split, *chain) for chain in chains)
        if not self._has_candidate():
            for splits in batching.splits_for_size(problem):
                yield from ((*splits, *chain) for chain in chains)
                if self._has_candidate():
                    return

    def _has_candidate(self) -> bool:
        return any(candidate.excluded is None or candidate.failed for candidate in self.seen)

    def _candidates(self, chain: Chain) -> list[EntryCandidate]:
        if _cost(chain) == math.inf and self._has_candidate():
            return []
        forms, inner = [self.form], self.problem
        for rewrite in chain:
            form = rewrite.apply(inner)
            if form is None or inner is None:
                return []
            forms.append(replace(form, given=inner.operands))
            inner = form.problem
        if inner is None:
            return [self._composed(forms, None, self._pick)]
        if inner in self._asked:
            return []  # A cheaper chain led to the same problem.
        self._asked.add(inner)
        offers = (
            [host_entry(inner)] if self._on_host else offered(self.device, inner, self.declined)
        )
        taken = {one.entry.name for one in self.seen if _cost(chain) and not one.excluded}
        found = self._from_offers(offers, list(forms), taken)
        # Its steps take any layout, so only a split can help it.
        if inner.decompose and not _cost(chain) and not self._on_host:
            forms.append(
                Form(None, given=inner.operands, steps=inner.decompose, name="decomposition")
            )
            # Its parts are compiled only if it is chosen or timed.
            pick = functools.partial(self._pick, build=False)
            unseen = [Form(None, name="decomposition")]
            found.append(self._composed(forms if self.forecasts else unseen, None, pick))
            found[-1].recompose = functools.partial(self._assemble, forms, None, self._pick)
        return sorted(found, key=lambda candidate: -candidate.entry.rank)

    def _from_offers(
        self, offers: Iterable[Entry], forms: list[Form], taken: set[str]
    ) -> list[EntryCandidate]:
        def find(deferred: contract.DeferredEntries) -> list[EntryCandidate]:
            entries: list[Entry] = []
            with _excluding(EntryCandidate(deferred), "listing"), self.device.active():
                entries += deferred.find()
            return self._from_offers(entries, forms, taken)

        return [
            EntryCandidate(entry, find=functools.partial(find, entry))
            if isinstance(entry, contract.DeferredEntries)
            else self._composed(forms, entry, self._pick)
            for entry in offers
            # A last resort that already takes the problem gains nothing from copies around it.
            if entry.rank >= 0 or entry.name not in taken
        ]

    def _composed(self, forms: list[Form], entry: Entry | None, pick: Pick) -> EntryCandidate:
        candidate = EntryCandidate(entry or compose(Form(None, name=forms[-1].name), None, pick))
        with _excluding(candidate, "composing"):
            candidate.entry = self._assemble(forms, entry, pick)
            candidate.excluded = self._exclusion(candidate.entry)
        return candidate

    def _assemble(self, forms: list[Form], entry: Entry | None, pick: Pick) -> Entry:
        """Turn an entry for the last form's problem into one for the call's own operands."""
        entry = compose(forms[-1], entry, pick)
        for form in reversed(forms[:-1]):
            entry = compose(form, entry, pick)
        problem, packing = self.problem, entry.packing
        keeps = (
            problem and problem.packs_once and packing and packing.operand == constant_of(problem)
        )
        return entry if keeps else packing_each_time(entry)

    def _exclusion(self, entry: Entry) -> str | None:
        options, limit = self.options, self.options.workspace_limit
        if entry.reduced_precision and not options.allow_tf32:
            return "it rounds float32, and allow_tf32 is off"
        if options.deterministic and not entry.deterministic:
            return "it is not deterministic"
        if options.direct_only and entry.transform:
            return "it uses a transform, and direct_only is on"
        if limit is not None and entry.workspace_bytes > limit and not self._on_host:
            self.met_workspace_limit = True
            return f"its workspace of {entry.workspace_bytes} bytes is over the limit of {limit}"
        return self.excluded.get(entry.name)


def _listing(group: list[EntryCandidate]) -> Iterator[EntryCandidate]:
    """Yield a group, best first. Deferred candidates join it as they are reached."""
    place = 0
    while place < len(group):
        if find := group[place].find:
            group[place:] = sorted(find() + group[place + 1 :], key=lambda one: -one.entry.rank)
        else:
            yield group[place]
            place += 1


def _built_at_need(build: Callable[[], Run]) -> Run:
    """A new shape's weights have mostly been packed for an earlier one."""
    built = functools.cache(build)
    return lambda stream, buffers, workspace: built()(stream, buffers, workspace)


def _cost(chain: Chain) -> float:
    return sum(rewrite.cost for rewrite in chain)


@contextlib.contextmanager
def _excluding(candidate: EntryCandidate, doing: str) -> Iterator[None]:
    """Exclude the candidate if the block fails, with a warning unless it merely declined."""
    try:
        yield
    except (contract.DeviceLostError, MemoryError, contract.HalWarning):
        raise
    except UnsupportedError as error:
        candidate.excluded = str(error)
    except Exception as error:
        candidate.failed = True
        candidate.excluded = f"{doing} it failed: {type(error).__name__}: {error}"
        message = f"{candidate.entry.name} is skipped: {candidate.excluded}"
        warnings.warn(message, contract.HalWarning, stacklevel=2)
