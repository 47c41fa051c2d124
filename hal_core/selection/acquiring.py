"""Taking devices: all or nothing, and in the order of asking."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from hal_core.contract import DeviceBusyError, DeviceInfo, DeviceUsage
from hal_core.contract.sizes import format_size
from hal_core.discovery.registry import registry
from hal_core.selection import records
from hal_core.selection.lockfiles import (
    LockDirectory,
    LockFile,
    UnusableFileError,
    device_key,
    directory_path,
)
from hal_core.selection.ranking import rank
from hal_core.selection.records import Kind, Record
from hal_core.selection.request import Request, describe_count

# A blocking flock would wait for one device only, in no order, and take no time-out.
_NAP_SECONDS = 0.02
_LONGEST_NAP_SECONDS = 0.25

Groups = Sequence[Sequence[DeviceInfo]]


@dataclass(kw_only=True)
class Grant:
    """Devices, and the open files that make them this process's."""

    infos: list[DeviceInfo]
    locks: list[LockFile] = field(default_factory=list)
    record: LockFile | None = None
    hold_path: str | None = None
    """The record that children adopt: this grant's own, or the one that it was adopted from."""

    @property
    def files(self) -> list[LockFile]:
        """The locks, and the record."""
        return [*self.locks, self.record] if self.record else self.locks

    def give_up(self) -> None:
        """Free the devices, whoever else has the files open."""
        for lock in self.locks:
            lock.close()
        if self.record is not None:
            records.withdraw(self.record)

    def leave(self) -> None:
        """Close the files, so that the lease ends with the last child that has them open."""
        for file in self.files:
            file.close(unlock=False)


def acquire(
    request: Request,
    groups: Groups,
    held_by_caller: Collection[str],
    on_wait: Callable[[str], None] | None = None,
) -> Grant:
    """Lock the best devices of the first group that has enough, waiting in line if allowed."""
    deadline = time.monotonic() + request.timeout
    path, ticket = directory_path(), records.new_ticket()
    place: LockFile | None = None
    try:
        while True:
            last_try = time.monotonic() >= deadline
            # Opened anew each time, in case somebody has cleaned the directory away.
            with LockDirectory(path, create=True) as directory:
                attempt = _Attempt(directory, request, groups, ticket, held_by_caller)
                # Looking needs no turn, and does the slow measuring before others must wait.
                if attempt.choose() or last_try:
                    with directory.turn():
                        grant = attempt.take()
                        if grant is not None:
                            if place is not None:
                                records.withdraw(place)
                            return grant
                if last_try:
                    raise _busy(request, attempt.explain())
                place = _stand_in_line(directory, request, groups, ticket, place)
                ahead = sum(name < ticket for name in directory.names(Kind.WAIT))
            if on_wait is not None:
                on_wait(attempt.explain())
                on_wait = None
            nap = min(_NAP_SECONDS * (1 + ahead), _LONGEST_NAP_SECONDS)
            time.sleep(max(min(nap, deadline - time.monotonic()), 0))
    finally:
        if place is not None:
            records.withdraw(place)


def adopt(request: Request, groups: Groups, hold_path: str) -> Grant:
    """Take devices of a parent's lease. Its children spread over them, but never wait."""
    ranked = rank_unlocked(request, groups[0])
    with LockDirectory(os.path.dirname(hold_path), create=True) as directory, directory.turn():
        users = Counter(key for one in records.live(directory, Kind.ADOPT) for key in one.keys)
        chosen = sorted(ranked, key=lambda info: users[device_key(info)])[: request.count]
        record = _publish(directory, Kind.ADOPT, request, [chosen])
    return Grant(infos=chosen, record=record, hold_path=hold_path)


def rank_unlocked(request: Request, group: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Return the devices that have the memory, best first, whoever holds them."""
    usage_of = functools.cache(_usage)
    roomy = [info for info in group if _has_room(usage_of, info, request.min_memory)]
    if len(roomy) < request.count:
        short = "; ".join(
            f"{info} is {_lack_of_room(usage_of, info, request.min_memory)}"
            for info in group
            if info not in roomy
        )
        raise DeviceBusyError(f"Cannot lease {describe_count(request.count)}: {short}.")
    return rank(roomy, usage_of, request.prefer)


class _Attempt:
    """One look at the directory, and one try for the locks."""

    def __init__(
        self,
        directory: LockDirectory,
        request: Request,
        groups: Groups,
        ticket: str,
        held_by_caller: Collection[str],
    ) -> None:
        self._directory = directory
        self._request = request
        self._groups = groups
        self._ticket = ticket
        self._held_by_caller = held_by_caller
        self._infos: dict[str, DeviceInfo] = {}
        for group in groups:
            for info in group:
                self._infos.setdefault(device_key(info), info)
        self._usage = functools.cache(_usage)
        self._refused: dict[str, str] = {}
        """Locks that could not be had, although no record says who has them."""
        self._holders: dict[str, Record] = {}
        self._kept: dict[str, Record] = {}

    def choose(self) -> list[DeviceInfo]:
        """Return the devices to take, or none if too few are free and owed to no earlier waiter."""
        holds = records.live(self._directory, Kind.HOLD)
        self._holders = {key: record for record in holds for key in record.keys}
        self._kept = {}
        if self._first_group_with_enough():
            for waiter in records.live(self._directory, Kind.WAIT):
                if waiter.name >= self._ticket:
                    break
                self._kept.update(dict.fromkeys(self._owed_to(waiter), waiter))
                if not self._first_group_with_enough():
                    break
        free = self._first_group_with_enough()
        return rank(free, self._usage, self._request.prefer)[: self._request.count]

    def take(self) -> Grant | None:
        """Lock all of the chosen devices or none, choosing again if one proves to be taken."""
        while chosen := self.choose():
            grant = Grant(infos=chosen)
            with contextlib.ExitStack() as undo:
                undo.callback(grant.give_up)
                if all(self._lock(key, grant) for key in sorted(map(device_key, chosen))):
                    grant.record = _publish(self._directory, Kind.HOLD, self._request, [chosen])
                    grant.hold_path = grant.record.path
                    undo.pop_all()
                    return grant
        return None

    def explain(self) -> str:
        """Say what stood in the way at the last look."""
        by_cause: dict[str, list[str]] = {}
        for key, info in self._infos.items():
            if key in self._holders:
                cause = f"held by {self._holders[key]}"
            elif key in self._kept:
                cause = f"kept for an earlier waiter, {self._kept[key]}"
            elif not _has_room(self._usage, info, self._request.min_memory):
                cause = _lack_of_room(self._usage, info, self._request.min_memory)
            else:
                cause = self._refused.get(key, "free")
            by_cause.setdefault(cause, []).append(str(info))
        return "; ".join(
            f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} {cause}"
            for cause, names in by_cause.items()
        )

    def _lock(self, key: str, grant: Grant) -> bool:
        try:
            lock = self._directory.lock_device(key)
        except UnusableFileError as error:
            self._refused[key] = f"out of reach, as {error}"
            return False
        if lock is None:
            self._refused[key] = "held by an unknown process"
            return False
        grant.locks.append(lock)
        return True

    def _first_group_with_enough(self) -> list[DeviceInfo]:
        for group in self._groups:
            free = [i for i in group if self._is_free(device_key(i), self._request.min_memory)]
            if len(free) >= self._request.count:
                return free
        return []

    def _is_free(self, key: str, min_memory: int) -> bool:
        if key in self._holders or key in self._kept or key in self._refused:
            return False
        return key not in self._infos or _has_room(self._usage, self._infos[key], min_memory)

    def _owed_to(self, waiter: Record) -> list[str]:
        """Return what a waiter is about to take, or else all that it is saving up."""
        # If it cannot start before the caller lets go of something, yielding would deadlock both.
        hopeful = [
            group
            for group in waiter.groups
            if sum(key not in self._held_by_caller for key in group) >= waiter.count
        ]
        if not hopeful or waiter.is_stopped():
            return []
        free = [[k for k in group if self._is_free(k, waiter.min_memory)] for group in hopeful]
        for keys in free:
            if len(keys) >= waiter.count:
                return sorted(keys, key=lambda key: key in self._infos)[: waiter.count]
        return [key for keys in free for key in keys]


def _stand_in_line(
    directory: LockDirectory, request: Request, groups: Groups, ticket: str, place: LockFile | None
) -> LockFile:
    if place is not None:
        if place.is_in_place():
            os.utime(place.fd)
            return place
        place.close()
    return _publish(directory, Kind.WAIT, request, groups, ticket)


def _publish(
    directory: LockDirectory,
    kind: Kind,
    request: Request,
    groups: Groups,
    ticket: str | None = None,
) -> LockFile:
    return records.publish(
        directory,
        kind,
        ([device_key(info) for info in group] for group in groups),
        count=request.count,
        min_memory=request.min_memory,
        command=request.command,
        ticket=ticket,
    )


def _usage(info: DeviceInfo) -> DeviceUsage:
    return registry().owner(info).usage(info)


def _has_room(usage_of: Callable[[DeviceInfo], DeviceUsage], info: DeviceInfo, nbytes: int) -> bool:
    """A device whose free memory is unknown stays selectable."""
    free = usage_of(info).free_memory if nbytes else None
    return free is None or free >= nbytes


def _lack_of_room(
    usage_of: Callable[[DeviceInfo], DeviceUsage], info: DeviceInfo, nbytes: int
) -> str:
    free = format_size(usage_of(info).free_memory or 0)
    return f"short of memory ({free} free, {format_size(nbytes)} wanted)"


def _busy(request: Request, explanation: str) -> DeviceBusyError:
    waited = f" within {request.timeout:g} s" if request.timeout else ""
    advice = "Give a longer timeout" if request.timeout else "Give a timeout to wait in line"
    return DeviceBusyError(
        f"Cannot lease {describe_count(request.count)}{waited}: {explanation}. {advice}."
    )
