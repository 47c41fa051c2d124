"""What a run of the suite found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from hal_core.testing.conformance.catalog import Status

_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one check."""

    name: str
    status: Status
    detail: str
    """What was used, why it is unsupported, or what is wrong."""
    seconds: float


@dataclass(kw_only=True)
class Report:
    """The results for one device, in the order in which they were run."""

    device: str
    name: str | None = None
    simulated: bool = False
    thorough: bool = False
    seed: int = 0
    results: list[Result] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """No check failed."""
        return not self.counts[Status.FAILED]

    @property
    def counts(self) -> dict[Status, int]:
        """The number of results of each status."""
        return {status: sum(one.status is status for one in self.results) for status in Status}

    def as_json(self) -> dict[str, Any]:
        """Return it as `hal conformance --json` prints it."""
        summary = {"version": _FORMAT_VERSION, "passed": self.passed, "counts": self.counts}
        return summary | asdict(self)
