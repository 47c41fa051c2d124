"""Files that say who holds and who waits. One counts only while its author has it locked."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from hal_core.selection.lockfiles import LockDirectory, LockFile, UnusableFileError

FORMAT_VERSION = 1
SILENCE_SECONDS = 5.0
"""A waiter that has not touched its record for this long is taken to be frozen."""

_MOST_BYTES = 1 << 16
_MOST_COMMAND_CHARACTERS = 200


class Kind(StrEnum):
    """What a record says of its author; also the end of its name."""

    HOLD = ".hold"
    WAIT = ".wait"
    ADOPT = ".adopt"


@dataclass(frozen=True, kw_only=True)
class Record:
    """A live record. Anybody may have written it, so its text is made inert when it is read."""

    name: str
    groups: tuple[tuple[str, ...], ...]
    """Device keys: those held, or for each backend those that would do."""
    count: int
    min_memory: int
    pid: int
    pid_namespace: int
    children: tuple[int, ...]
    command: str
    since: float
    uid: int
    touched: float

    @property
    def keys(self) -> list[str]:
        """The keys of all groups, each once."""
        return list(dict.fromkeys(key for group in self.groups for key in group))

    @property
    def user(self) -> str:
        """The file's owner, which unlike its content cannot be forged."""
        import pwd

        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return str(self.uid)

    def is_stopped(self) -> bool:
        """Say whether a waiter is in no state to take its turn."""
        if abs(time.time() - self.touched) > SILENCE_SECONDS:
            return True
        if not self.pid_namespace or self.pid_namespace != _pid_namespace():
            return False
        try:
            with open(f"/proc/{self.pid}/stat", "rb") as status:
                return status.read().rpartition(b")")[2][1:2] in (b"T", b"t")
        except OSError:
            return False

    def __str__(self) -> str:
        if (self.pid, self.pid_namespace) == (os.getpid(), _pid_namespace()):
            return "this process"
        return f"{self.user} (pid {self.pid}: {self.command})"


def new_ticket() -> str:
    """Return the start of a record's name. Tickets sort by age, whatever the wall clock does."""
    return f"{time.clock_gettime_ns(time.CLOCK_MONOTONIC):020}"


def publish(
    directory: LockDirectory,
    kind: Kind,
    groups: Iterable[Sequence[str]],
    *,
    count: int,
    min_memory: int = 0,
    command: Sequence[str] = (),
    ticket: str | None = None,
) -> LockFile:
    """Write a record, which is live until the file that is returned is closed."""
    content = {
        "version": FORMAT_VERSION,
        "groups": list(groups),
        "count": count,
        "min_memory": min_memory,
        "pid": os.getpid(),
        "pid_namespace": _pid_namespace(),
        "command": _shorten(command or sys.orig_argv),
        "since": time.time(),
    }
    while True:
        file = directory.create(f"{ticket or new_ticket()}-{os.urandom(6).hex()}{kind}", 0o644)
        try:
            # Written before it is locked, so a live record is whole. Till then it may be swept.
            _append(file, content)
            if file.try_lock() and file.is_in_place():
                return file
        except BaseException:
            withdraw(file)
            raise
        withdraw(file)


def add_child(file: LockFile, pid: int) -> None:
    """Note a process that shares the lease, and may outlive its author."""
    with contextlib.suppress(OSError):
        if os.fstat(file.fd).st_size < _MOST_BYTES // 2:
            _append(file, {"child": pid})


def withdraw(file: LockFile) -> None:
    """Remove a record of this process's. In a forked child this does nothing."""
    if file.fd >= 0:
        with contextlib.suppress(OSError):
            os.unlink(file.path)
        file.close()


def live(directory: LockDirectory, kind: Kind) -> Iterator[Record]:
    """Yield the live records, oldest first, sweeping away the dead ones that this user may."""
    for name in directory.names(kind):
        record = read(directory, name)
        if record is not None:
            yield record


def read(directory: LockDirectory, name: str) -> Record | None:
    """Return a record, or None if it is absent, dead, damaged or of another version."""
    try:
        file = directory.open(name)
    except UnusableFileError:
        return None
    if file is None:
        return None
    with contextlib.closing(file):
        # The shared lock is kept while sweeping, so that an author who is just about to lock
        # the file either fails to, or finds it gone.
        if file.try_lock(shared=True):
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=directory.fd)
            return None
        try:
            return _parse(name, os.read(file.fd, _MOST_BYTES), os.fstat(file.fd))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return None


def printable(text: str) -> str:
    """Escape all that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _parse(name: str, data: bytes, status: os.stat_result) -> Record | None:
    content, *additions = (json.loads(line) for line in data.split(b"\n")[:-1])
    if content["version"] != FORMAT_VERSION or not 0 <= content["since"] < 2**35:
        return None
    return Record(
        name=name,
        groups=tuple(tuple(printable(str(key)) for key in group) for group in content["groups"]),
        count=max(int(content["count"]), 1),
        min_memory=int(content["min_memory"]),
        pid=int(content["pid"]),
        pid_namespace=int(content["pid_namespace"]),
        children=tuple(int(addition["child"]) for addition in additions),
        command=printable(str(content["command"])[:_MOST_COMMAND_CHARACTERS]),
        since=float(content["since"]),
        uid=status.st_uid,
        touched=status.st_mtime,
    )


def _append(file: LockFile, content: dict[str, Any]) -> None:
    data = json.dumps(content).encode() + b"\n"
    while data:
        data = data[os.write(file.fd, data) :]


def _shorten(command: Sequence[str]) -> str:
    text = shlex.join([*map(os.path.basename, command[:1]), *command[1:]])
    if len(text) <= _MOST_COMMAND_CHARACTERS:
        return text
    return text[: _MOST_COMMAND_CHARACTERS - 3] + "..."


def _pid_namespace() -> int:
    """A pid from another container names some other process here. 0 if there is no telling."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0
