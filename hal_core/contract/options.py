"""The user's constraints on how an operation is run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """The core drops the entries that these exclude; a plugin may read them to save work."""

    tune: bool = False
    """Time the candidates, and remember the winner on disk."""
    deterministic: bool = False
    """Use only entries that give the same bits on every run."""
    allow_tf32: bool = False
    """Allow entries that round float32 operands to fewer bits."""
    direct_only: bool = False
    """Exclude Winograd and FFT entries."""
    workspace_limit: int | None = None
    """The most scratch memory, in bytes, that one operation may use."""
    entry: str | None = None
    """Use this entry, or fail."""
    host_fallback: bool = False
    """Run on the host what no entry can do."""
