"""Tries every candidate entry on a series of cases, and sums up who solved them."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import hal_core as hal
from hal_core.contract import (
    DeviceLostError,
    HalWarning,
    OutOfMemoryError,
    UnsupportedError,
    WaitTimeoutError,
)
from hal_core.planning import fallback
from hal_core.testing.conformance.cases import Case
from hal_core.testing.conformance.catalog import (
    ConformanceError,
    Finding,
    Status,
    core,
    native,
    require,
    unsupported,
)
from hal_core.testing.conformance.direct import DirectTrial, offered_entries
from hal_core.testing.conformance.public import PublicTrial
from hal_core.testing.conformance.rig import Rig, open_rig
from hal_core.testing.conformance.subject import Subject

_MOST_FAULTS_SHOWN = 6
_AS_THEY_ARE, _COMPOSED, _ON_HOST, _NOT_RUN = "as they are", "composed", "on the host", "not run"


def survey(
    subject: Subject, cases: Iterable[Case], *, public: bool = True, repeat: bool = True
) -> Finding:
    """Run each case with every entry by hand and, if `public`, through the public API too."""
    tally = _Tally()
    with open_rig(subject) as rig:
        for case in cases:
            tally.cases += 1
            tried = _try_entries(rig, case, tally, repeat)
            rig.recycle()
            if public:
                with tally.blame("the public API", case):
                    _try_public(subject, case, tally, tried)
            else:
                tally.solved[_AS_THEY_ARE if tried else _NOT_RUN] += 1
    return tally.finding()


@contextlib.contextmanager
def quiet_fallback() -> Iterator[None]:
    """Hide the warning that work runs on the host, and raise a broken decomposition's."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*host", HalWarning)
        warnings.filterwarnings("error", "core:decomposition.* is skipped", HalWarning)
        yield


class Calls:
    """Notes which public calls a device has no entry for, so that the core gets no credit."""

    def __init__(self) -> None:
        self._lacking: set[str] = set()

    def note(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        """Plan a call without running it."""
        try:
            with hal.options(host_fallback=False):
                hal.plan(function, *args, **keywords)
        except UnsupportedError:
            self._lacking.add(getattr(function, "__name__", type(function).__name__))

    def run(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Note a call, and make it."""
        self.note(function, *args, **keywords)
        return function(*args, **keywords)

    def finding(self, detail: str = "") -> Finding:
        """Return the status of a check whose results were all right."""
        if not self._lacking:
            return core(detail)
        names = ", ".join(sorted(self._lacking))
        return unsupported(f"no entry for some calls of {names}; they are right through the host")


class _Tally:
    def __init__(self) -> None:
        self.cases = 0
        self.entries: Counter[str] = Counter()
        self.solved: Counter[str] = Counter()
        self.faults: dict[str, str] = {}
        self.fault_counts: Counter[str] = Counter()
        self.cause: Exception | None = None

    @contextlib.contextmanager
    def blame(self, culprit: str, case: Case) -> Iterator[None]:
        """Note a fault and go on, so that one run shows every entry that is wrong."""
        try:
            yield
        except (DeviceLostError, WaitTimeoutError) as error:
            raise type(error)(f"{culprit}: {error} The problem: {case}") from error
        except Exception as error:
            found = isinstance(error, ConformanceError)
            what = str(error) if found else f"{type(error).__name__}: {error}"
            self.faults.setdefault(culprit, f"{what}\n    problem: {case}")
            self.fault_counts[culprit] += 1
            self.cause = self.cause or (None if found else error)

    def finding(self) -> Finding:
        if self.faults:
            lines = [
                f"{culprit} (wrong in {self.fault_counts[culprit]} of {self.cases}): {fault}"
                for culprit, fault in self.faults.items()
            ]
            if len(lines) > _MOST_FAULTS_SHOWN:
                others = ", ".join(list(self.faults)[_MOST_FAULTS_SHOWN:])
                lines[_MOST_FAULTS_SHOWN:] = [f"also wrong: {others}"]
            raise ConformanceError("\n".join(lines)) from self.cause
        counts = ", ".join(f"{count} {how}" for how, count in self.solved.items())
        detail = f"{self.cases} problems: {counts}"
        if self.entries:
            detail += f"; {', '.join(sorted(self.entries))}"
        if not (self.entries or self.solved[_COMPOSED]):
            if self.solved[_ON_HOST]:
                return unsupported(f"no entry; {self.cases} problems are right with host_fallback")
            return unsupported("no entry takes these problems as they are")
        if self.solved[_ON_HOST] or self.solved[_NOT_RUN]:
            return Finding(Status.UNSUPPORTED, f"only in part; {detail}", bool(self.entries))
        return native(detail) if self.entries else core(detail)


def _try_entries(rig: Rig, case: Case, tally: _Tally, repeat: bool) -> set[str]:
    """Return the names of the entries that take the case as it is."""
    problem = case.problem(rig.context.alignment)
    entries = []
    if problem is not None:
        with tally.blame("the entries hook", case):
            entries = offered_entries(rig, problem)
    if not entries:
        return set()
    trial, tried = DirectTrial(rig, case), set()
    for entry in entries:
        with tally.blame(entry.name, case):
            try:
                run = entry.build()
                pack = entry.packing.build() if entry.packing else None
            except UnsupportedError:
                continue
            tried.add(entry.name)
            try:
                trial.verify(entry, run, pack, repeat=repeat)
            except OutOfMemoryError:
                # The core, too, passes over an entry whose workspace does not fit.
                require(entry.workspace_bytes, "it ran out of memory, but asks for no workspace")
                tried.remove(entry.name)
    tally.entries.update(tried)
    return tried


def _try_public(subject: Subject, case: Case, tally: _Tally, tried: set[str]) -> None:
    with quiet_fallback():
        trial = PublicTrial(subject, case)
        plan = trial.plan()
        allowed = {one.name: one for one in plan.candidates if one.excluded is None}
        chosen = allowed.pop(plan.entry, None)
        how = _AS_THEY_ARE if tried else _COMPOSED
        tally.solved[_ON_HOST if plan.entry == fallback.NAME else how] += 1
        with tally.blame(plan.entry, case):
            trial.verify(None, reduced_precision=bool(chosen and chosen.reduced_precision))
        for name, candidate in allowed.items():
            if name not in tried and (subject.thorough or "+" not in name):
                # Forcing an entry fails if its build declines, which the contract allows.
                with tally.blame(name, case), contextlib.suppress(UnsupportedError):
                    trial.verify(name, reduced_precision=candidate.reduced_precision)
