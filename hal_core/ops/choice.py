"""From a task to a plan."""

from __future__ import annotations

from dataclasses import replace

from hal_core.contract import Options, UnsupportedError
from hal_core.discovery.lookup import INSTALL_ADVICE
from hal_core.ops import fallback, store
from hal_core.ops.plans import Packer, Plan, forget_guesses
from hal_core.ops.search import Contender, Search
from hal_core.ops.task import Task
from hal_core.runtime.host import HOST_INFO
from hal_core.runtime.lane import Step

_REASONS_SHOWN = 6


def make_plan(name: str, task: Task, options: Options) -> Plan:
    """Choose and build the entry for the operation `name`."""
    search = Search(task.output.device, task, options)
    if task.problem is None and task.shortcut is None:
        return Plan(
            entry="core:nothing",
            workspace_bytes=0,
            reason="the output is empty",
            candidates=(),
            problem=None,
            _step=None,
            _output=task.output,
        )
    chosen, reason = _choose(search)
    if chosen is None and options.host_fallback and options.entry is None:
        chosen, reason = _on_host(search), "no entry can do it, and host_fallback is on"
        fallback.warn_once(search.device, name)
    if chosen is None or chosen.run is None:
        raise _refusal(name, search)
    entry = chosen.entry
    packer = None
    if entry.packing is not None and chosen.pack is not None:
        plugin = entry.name.partition(":")[0]
        key = object() if entry.packing.key is None else (plugin, entry.packing.key)
        packer = Packer(Step("pack", entry.name, chosen.pack), entry.packing.nbytes, key)
    return Plan(
        entry=entry.name,
        workspace_bytes=entry.workspace_bytes,
        reason=reason,
        candidates=tuple(contender.describe() for contender in search.seen),
        problem=task.problem,
        _step=Step(name, entry.name, chosen.run, entry.workspace_bytes),
        _output=task.output,
        _packer=packer,
    )


def _choose(search: Search) -> tuple[Contender | None, str]:
    task, options = search.task, search.options
    if task.shortcut is not None:
        try:
            contender = Contender(task.shortcut(search.pick))
        except UnsupportedError:
            return None, ""
        return contender if search.build(contender) else None, "the sum has no terms"
    assert task.problem is not None
    if options.entry is not None:
        return search.named(options.entry), "it was forced by the entry option"
    stored = store.winner(search.device, task.problem)
    chosen = search.named(stored) if stored else None
    if chosen is not None:
        return chosen, "it was the fastest in an earlier tuning, which the store remembers"
    if options.tune:
        from hal_core.ops import tuning

        # The copies that make a call's operands legal are the same for every candidate.
        bare = replace(task, given=(), staged=())
        trial = search if task.given == task.staged else Search(search.device, bare, options)
        winner = tuning.fastest(trial)
        if trial is not search:
            search.excluded = {c.entry.name: c.excluded for c in trial.seen if c.excluded}
        if winner is not None:
            store.remember(search.device, task.problem, winner.entry.name, winner.seconds or 0.0)
            forget_guesses(task.problem)
            chosen = winner if trial is search else search.named(winner.entry.name)
        if chosen is not None:
            return chosen, "it was the fastest of those timed that gave the right result"
    return search.first_buildable(), "it has the highest rank of those that the options allow"


def _on_host(search: Search) -> Contender | None:
    task = search.task
    if task.shortcut is not None:
        entry = replace(task.shortcut(fallback.host_entry), name=fallback.NAME)
    else:
        assert task.problem is not None
        entry = task.adapt(fallback.host_entry(task.problem), fallback.host_entry)
    contender = Contender(entry)
    search.seen.append(contender)
    return contender if search.build(contender) else None


def _refusal(name: str, search: Search) -> UnsupportedError:
    device, forced = search.device, search.options.entry
    if device.info is HOST_INFO:
        return UnsupportedError(f"{name}: the operands are on the CPU. {INSTALL_ADVICE}")
    operands = search.task.problem.operands if search.task.problem else ()
    shapes = ", ".join(f"{spec.dtype.name}{list(spec.shape)}" for spec in operands if spec)
    relevant = [c for c in search.seen if forced is None or c.entry.name.startswith(forced)]
    reasons = dict.fromkeys(f" {c.entry.name}: {c.excluded}." for c in relevant if c.excluded)
    why = "".join(list(reasons)[:_REASONS_SHOWN])
    if forced is not None:
        names = dict.fromkeys(contender.entry.name.partition("+")[0] for contender in search.seen)
        return UnsupportedError(
            f"{name}: the entry {forced!r} cannot do this on {device} ({shapes}).{why} "
            f"The entries on offer are: {', '.join(names) or 'none'}."
        )
    advice = "With `hal.options(host_fallback=True)` it runs on the host instead."
    if search.met_workspace_limit:
        advice = "Raise workspace_limit, or pass dense operands, which need no copies."
    return UnsupportedError(f"{name}: no entry can do this on {device} ({shapes}).{why} {advice}")
