"""From a call's form to its plan."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from hal_core.contract import Form, Options, UnsupportedError
from hal_core.discovery.lookup import INSTALL_ADVICE
from hal_core.planning import fallback, store
from hal_core.planning.plans import Packer, Plan, Prepared, forget_guesses
from hal_core.planning.search import EntryCandidate, Search
from hal_core.runtime.engine.host import HOST_INFO
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.tensors.layout import Layout

_REASONS_SHOWN = 6
_NOTHING = Plan(
    entry="core:nothing",
    workspace_bytes=0,
    reason="the output is empty",
    candidates=(),
    problem=None,
)


def prepare(
    name: str,
    form: Form,
    outputs: list[Layout],
    options: Options,
    *,
    once: bool = False,
    shown: bool = True,
) -> Prepared:
    """Choose and build the entry for the operation `name`.

    Work that is done `once`, on constants, may fall back to the host without a word. A plan that
    is never `shown` is made faster, with less in its list of candidates.
    """
    if not form.given:
        return Prepared(_NOTHING, None, outputs)
    search = Search(outputs[0].device, form, options)
    search.forecasts = shown
    chosen, reason = _choose(search)
    on_host = []
    if chosen is None and (options.host_fallback or once) and options.entry is None:
        chosen = Search(search.device, form, options, on_host=True).best()
        reason = "no entry can do it, and host_fallback is on"
        if not once:
            fallback.warn_once(search.device, name)
        if chosen is not None:
            chosen.entry = replace(chosen.entry, name=fallback.NAME)
            on_host.append(chosen)
    if chosen is None or chosen.run is None:
        raise _refusal(name, search)
    entry, packer = chosen.entry, None
    if entry.packing is not None and chosen.pack is not None:
        plugin = entry.name.partition(":")[0]
        key = object() if entry.packing.key is None else (plugin, entry.packing.key)
        packer = Packer(Step("pack", entry.name, chosen.pack), entry.packing, key)
    plan = Plan(
        entry=entry.name,
        workspace_bytes=entry.workspace_bytes,
        reason=reason,
        candidates=tuple(candidate.describe() for candidate in search.seen + on_host),
        problem=search.problem,
    )
    step = Step(name, entry.name, chosen.run, entry.workspace_bytes)
    all_candidates = None
    if search.has_deferred:
        all_candidates = cache(lambda: tuple(one.describe() for one in search.seen_and_deferred()))
    return Prepared(plan, step, outputs, packer, all_candidates=all_candidates)


def check_offered(name: str, form: Form, outputs: list[Layout], options: Options) -> None:
    """Raise as `prepare` would where nothing is on offer, but build no entry."""
    if form.given and not options.host_fallback:
        search = Search(outputs[0].device, form, replace(options, entry=None))
        if search.best(lambda candidate: candidate.excluded is None) is None:
            raise _refusal(name, search)


def _choose(search: Search) -> tuple[EntryCandidate | None, str]:
    problem, options = search.problem, search.options
    if problem is None:
        return search.best(), "it needs no entry of its own"
    if options.entry is not None:
        return search.named(options.entry), "it was forced by the entry option"
    stored = store.winner(search.device, problem) if problem.tunable else None
    chosen = search.named(stored) if stored else None
    if chosen is not None:
        return chosen, "it was the fastest in an earlier tuning, which the store remembers"
    if options.tune and problem.tunable:
        from hal_core.planning import tuning

        # The copies that make a call's operands legal are the same for every candidate.
        bare, copies = (
            Form(problem, given=problem.operands),
            search.form.given != search.form.staged,
        )
        trial = Search(search.device, bare, options) if copies else search
        winner = tuning.fastest(trial)
        if copies:
            search.excluded = {c.entry.name: c.excluded for c in trial.seen if c.excluded}
        if winner is not None:
            store.remember(search.device, problem, winner.entry.name, winner.seconds or 0.0)
            forget_guesses(problem)
            chosen = search.named(winner.entry.name) if copies else winner
        if chosen is not None:
            return chosen, "it was the fastest of those timed that gave the right result"
    return search.best(), "it has the highest rank of those that the options allow"


def _refusal(name: str, search: Search) -> UnsupportedError:
    device, forced = search.device, search.options.entry
    if device.info is HOST_INFO:
        return UnsupportedError(f"{name}: the operands are on the CPU. {INSTALL_ADVICE}")
    operands = search.problem.operands if search.problem else ()
    shapes = ", ".join(f"{spec.dtype.name}{list(spec.shape)}" for spec in operands if spec)
    relevant = [c for c in search.seen if forced is None or c.entry.name.startswith(forced)]
    reasons = dict.fromkeys(f" {c.entry.name}: {c.excluded}." for c in relevant if c.excluded)
    declined = [f" {plugin}: {why.rstrip('.')}." for plugin, why in search.declined.items()]
    why = "".join([*declined, *reasons][:_REASONS_SHOWN])
    if forced is not None:
        names = dict.fromkeys(candidate.entry.name.partition("+")[0] for candidate in search.seen)
        return UnsupportedError(
            f"{name}: the entry {forced!r} cannot do this on {device} ({shapes}).{why} "
            f"The entries on offer are: {', '.join(names) or 'none'}."
        )
    advice = "With `hal.options(host_fallback=True)` it runs on the host instead."
    if search.met_workspace_limit:
        advice = "Raise workspace_limit, or pass dense operands, which need no copies."
    return UnsupportedError(f"{name}: no entry can do this on {device} ({shapes}).{why} {advice}")
