"""What the entries that call NVIDIA's libraries share."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator

from hal_core.contract import BackendUnavailableError, DeferredEntries, Entry, HalWarning

FIRST_CHOICE = 50
"""The rank of a library's own first choice."""
UNFUSED = 38
"""The same, where our own pass over the result has to follow."""
ALTERNATIVE = 25
"""The rank of a kernel of ours that only tuning should choose."""


def deferred(rank: int, entries: Callable[[], Iterable[Entry]]) -> Entry:
    """Stand for a library's entries, so that it is not even loaded where ours outrank them."""
    return DeferredEntries(rank=rank, find=lambda: if_installed(entries()))


def if_installed(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Pass on a library's entries. Without the library our own still work, only slower."""
    try:
        yield from entries
    except BackendUnavailableError as error:
        warnings.warn(f"{error}, so slower kernels are used. {error.fix}", HalWarning, stacklevel=1)
