"""Who holds and who waits."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hal_core.discovery.registry import registry
from hal_core.selection import records
from hal_core.selection.lockfiles import LockDirectory, device_key, directory_path
from hal_core.selection.records import Kind, Record

State = Literal["holding", "waiting", "stopped"]


@dataclass(frozen=True, kw_only=True)
class LeaseInfo:
    """A holder or a waiter, from `hal.leases`. Its text is safe to print; what is unknown is None.

    Attributes:
        state: "holding", "waiting" or "stopped". A stopped waiter keeps its place, but others pass
            it.
        devices: Those held, or those that would do: as this process names them, else by UUID.
        uuids: The same devices' UUIDs.
        count: How many devices it holds or wants.
        pid: Its process.
        children: The pids of the processes that it started with a share in the lease.
        user: Who runs it.
        command: Its command line, shortened.
        since: When it began to hold or wait, as `time.time()` counts.
    """

    state: State
    devices: tuple[str, ...]
    uuids: tuple[str, ...]
    count: int
    pid: int | None = None
    children: tuple[int, ...] = ()
    user: str | None = None
    command: str | None = None
    since: float | None = None


def leases() -> list[LeaseInfo]:
    """List who holds the machine's devices, and who waits.

    Returns:
        The holders, then the waiters in the order in which they will be served.

    Raises:
        HalError: The lock directory cannot be read.
    """
    path = directory_path()
    if sys.platform == "win32" or not os.path.lexists(path):
        return []
    with LockDirectory(path, create=False) as directory:
        holds = list(records.live(directory, Kind.HOLD))
        nameless = directory.locked_devices(but={key for hold in holds for key in hold.keys})
        waits = list(records.live(directory, Kind.WAIT))
    return [
        *(_describe("holding", hold.keys, hold) for hold in holds),
        *(_describe("holding", [records.printable(key)], None) for key in nameless),
        *(_describe("stopped" if w.is_stopped() else "waiting", w.keys, w) for w in waits),
    ]


def _describe(state: State, keys: Sequence[str], record: Record | None) -> LeaseInfo:
    # Reversed, so that a card seen through two backends gets the name of the first.
    known = {device_key(info): info for info in reversed(registry().devices())}
    devices = tuple(str(known.get(key, key)) for key in keys)
    uuids = tuple(known[key].uuid if key in known else key for key in keys)
    if record is None:
        return LeaseInfo(state=state, devices=devices, uuids=uuids, count=len(keys))
    return LeaseInfo(
        state=state,
        devices=devices,
        uuids=uuids,
        count=record.count,
        pid=record.pid,
        children=record.children,
        user=record.user,
        command=record.command,
        since=record.since,
    )
