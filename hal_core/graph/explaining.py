"""What a compiled function does, for people to read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from hal_core.contract._tables import table


@dataclass(frozen=True, kw_only=True)
class ExplainedStep:
    """One step of an `Explanation`.

    Attributes:
        operations: What the function called, of which this step is made.
        labels: Their names, from `hal.label`.
        entry: The entry that runs it.
        device: Where it runs.
        nbytes: The size of what it reads and writes.
    """

    operations: tuple[str, ...]
    labels: tuple[str, ...]
    entry: str
    device: str
    nbytes: int


@dataclass(frozen=True)
class Explanation:
    """The steps of a call, from `explain`. It is a sequence of them, and prints as a table.

    Attributes:
        steps: In the order in which they run.
    """

    steps: tuple[ExplainedStep, ...]

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[ExplainedStep]:
        return iter(self.steps)

    def __getitem__(self, index: int) -> ExplainedStep:
        return self.steps[index]

    def __str__(self) -> str:
        rows = (
            (n, ", ".join(s.operations), s.entry, s.device, s.nbytes, (*s.labels, None)[0])
            for n, s in enumerate(self.steps, 1)
        )
        return table(("STEP", "OPERATIONS", "ENTRY", "DEVICE", "BYTES", "LABEL"), rows)
