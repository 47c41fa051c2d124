"""One way to solve a problem."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from hal_core.contract.errors import UnsupportedError

Run: TypeAlias = Callable[[Any, Sequence[Any], Any], None]
"""`run(stream, buffers, workspace)` queues the work on a NativeStream of the problem's device.

`buffers` holds a Buffer (or None) for each of `problem.operands`. `workspace` is a Buffer of at
least the size asked for, with undefined contents, or None if that was 0. Threads may call one
`run` at the same time on different streams. It may be captured, so it must not wait, allocate
device memory or compile. The core keeps it alive until its work has ended.
"""

DECOMPOSED = -50
"""The rank of a problem's decomposition, which a plugin's own entry should outrank."""

LAST_RESORT = -100
"""The rank of a slow entry that takes anything.

Below rank 0, the core first tries to compose a better one, by changing the layout for instance.
"""


@dataclass(frozen=True, kw_only=True)
class Packing:
    """A rearrangement of one input, such as the weights, whose result the entry gets in its place.

    A layer packs its constant once. Other calls pack each time, into their workspace.
    """

    nbytes: int
    build: Callable[[], Run]
    """Makes a `run` whose buffers are (input, packed), and which gets no workspace."""
    key: str | None = None
    """Names the packed form. A layer shares one copy between packings of one plugin and key."""
    operand: int = 1
    """The input's place among the problem's operands."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A candidate for one problem. Making it should be cheap: the cost belongs in `build`."""

    name: str
    """The same in every process, since tuning stores it. The core puts `plugin:` before it."""
    build: Callable[[], Run]
    """Called if the entry is chosen or timed. After UnsupportedError the next one is tried."""
    rank: int = 0
    """Higher is tried first. A vendor library's first choice has 50."""
    workspace_bytes: int = 0
    packing: Packing | None = None
    deterministic: bool = True
    """It gives the same bits on every run."""
    reduced_precision: bool = False
    """It rounds float32 operands to fewer bits, as TF32 does."""
    transform: bool = False
    """It uses Winograd or FFT, so errors and NaN spread beyond their windows."""


def _unlisted() -> Run:
    raise UnsupportedError("Deferred entries must be listed before one of them is built.")


@dataclass(frozen=True, kw_only=True)
class DeferredEntries(Entry):
    """Stands for entries that are slow to list, such as a library's. None may outrank it.

    They are listed only if no entry above will do, or for tuning and `hal.plan`.
    """

    find: Callable[[], Iterable[Entry]]
    """Lists them, with the device active, and may be called again. It may defer some in turn."""
    name: str = "deferred"
    build: Callable[[], Run] = _unlisted


def undeferred(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Yield the entries, and in the place of deferred ones those that they stand for."""
    for entry in entries:
        yield from undeferred(entry.find()) if isinstance(entry, DeferredEntries) else [entry]
