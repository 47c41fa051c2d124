"""The user's constraints on how an operation is run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """The constraints on entries that `hal.options` sets. A plugin may read them to save work.

    Attributes:
        tune: Time the candidates, and remember the winner on disk.
        deterministic: Use only entries that give the same bits on every run.
        allow_tf32: Allow entries that round float32 operands to fewer bits.
        direct_only: Exclude Winograd and FFT entries.
        workspace_limit: The most scratch memory, in bytes, that one operation may use.
        entry: Use this entry, or fail.
        host_fallback: Run on the host what no entry can do.
    """

    tune: bool = False
    deterministic: bool = False
    allow_tf32: bool = False
    direct_only: bool = False
    workspace_limit: int | None = None
    entry: str | None = None
    host_fallback: bool = False
