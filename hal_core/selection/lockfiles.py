"""The lock directory, and the kernel's locks on its files.

Other users can write there, so no link is followed, nothing but a regular file is used, and no
file is written to or given a mode unless this process has just created it.

The locks are `flock`s, which belong to an open file and not to a process: threads exclude each
other, a read-only file will do, and a child can inherit one. The filelock package offers no way
to look at a lock without taking it, nor to hand one to a child.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self
from urllib.parse import quote, unquote

from hal_core.contract import DeviceInfo, HalError, UnsupportedError
from hal_core.contract._recovery import new_lock

if sys.platform != "win32":
    import fcntl

DIRECTORY_VARIABLE = "HAL_LOCK_DIR"
# Not TMPDIR, which differs between users, nor /run/lock, which some of them cannot write.
DEFAULT_DIRECTORY = "/tmp/hal-locks"
LOCK_SUFFIX = ".lock"

_TURN_FILE = "turn"
_PATIENCE_SECONDS = 1.0
_FIRST_INHERITED_FD = 100  # shell scripts reuse the low numbers


class UnusableFileError(HalError):
    """Something other than a readable regular file has taken a name in the lock directory."""


def device_key(info: DeviceInfo) -> str:
    """Return what a device is leased by. It is the same through every backend that sees it."""
    return info.uuid.lower()


def directory_path() -> str:
    """Return the directory that this process would use."""
    setting = os.environ.get(DIRECTORY_VARIABLE) or DEFAULT_DIRECTORY
    return os.path.abspath(os.path.expanduser(setting))


class LockFile:
    """An open file of the lock directory. A forked child finds it closed."""

    def __init__(self, directory: LockDirectory, name: str, flags: int) -> None:
        self.name = name
        self.opener = threading.current_thread()
        self.path = os.path.join(directory.path, name)
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        with _fork_guard:
            self.fd = os.open(name, flags, 0o600, dir_fd=directory.fd)
            _open_files.add(self)

    def try_lock(self, *, shared: bool = False) -> bool:
        """Take the lock if that needs no wait. Holders lock exclusively, onlookers shared."""
        try:
            fcntl.flock(self.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_held(self) -> bool:
        """Say whether another open file has the exclusive lock."""
        if not self.try_lock(shared=True):
            return True
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        return False

    def is_in_place(self) -> bool:
        """Say whether its path still names it."""
        try:
            return os.path.samestat(os.fstat(self.fd), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def duplicate(self) -> int:
        """Return a descriptor that shares the lock, for a child to inherit."""
        try:
            return fcntl.fcntl(self.fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_INHERITED_FD)
        except OSError:  # the limit on open files is below that number
            return os.dup(self.fd)

    def close(self, *, unlock: bool = True) -> None:
        """Close it. Without `unlock`, the lock lasts while a child has the file open."""
        with _fork_guard:
            if unlock and self.fd >= 0:
                with contextlib.suppress(OSError):
                    fcntl.flock(self.fd, fcntl.LOCK_UN)
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)
            _open_files.discard(self)


def opened_by_caller() -> list[LockFile]:
    """List the open files that this thread opened."""
    return [file for file in _open_files.copy() if file.opener is threading.current_thread()]


class LockDirectory:
    """The open directory. Inside a `with` block, any OSError becomes an error that names it."""

    def __init__(self, path: str, *, create: bool) -> None:
        if sys.platform == "win32":
            raise UnsupportedError("Leases need the file locks of Linux or macOS.")
        self.path = path
        # A link that the user chose is theirs to trust; one at the default path is anybody's.
        flags = os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if path == DEFAULT_DIRECTORY else 0)
        try:
            if create and not os.path.lexists(path):
                _make_shared_directory(path)
            self.fd = os.open(path, flags)
        except OSError as error:
            raise _unusable(self.path, error.strerror) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        os.close(self.fd)
        if isinstance(error, OSError) and error.errno:
            raise _unusable(self.path, error.strerror) from error

    def names(self, suffix: str) -> list[str]:
        """List the names that end so, in order."""
        return sorted(name for name in os.listdir(self.fd) if name.endswith(suffix))

    def create(self, name: str, mode: int) -> LockFile:
        """Create a file whose mode does not depend on the umask."""
        file = LockFile(self, name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        with contextlib.suppress(PermissionError):  # a file system without modes
            os.fchmod(file.fd, mode)
        return file

    def open(self, name: str, *, writable: bool = False) -> LockFile | None:
        """Open a regular file, for writing too if that is allowed. None if there is none."""
        try:
            file = LockFile(self, name, os.O_RDWR if writable else os.O_RDONLY)
        except FileNotFoundError:
            return None
        except PermissionError:
            if writable:
                return self.open(name)
            problem = "is not readable"
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.EISDIR, errno.ENXIO, errno.EOPNOTSUPP):
                raise
            problem = "is not a regular file"
        else:
            if stat.S_ISREG(os.fstat(file.fd).st_mode):
                return file
            file.close(unlock=False)
            problem = "is not a regular file"
        raise UnusableFileError(f"{os.path.join(self.path, name)} {problem}; remove it")

    def lock_device(self, key: str) -> LockFile | None:
        """Take a device's lock, or return None if it is held."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            file = self._open_or_create(quote(key, safe="") + LOCK_SUFFIX)
            try:
                # A lock on a file that has been deleted would exclude nobody.
                if file.try_lock() and file.is_in_place():
                    return file
                held = file.is_in_place() and file.is_held()
            except BaseException:
                file.close()
                raise
            file.close()
            if held or time.monotonic() > deadline:
                return None
            time.sleep(0.001)  # only an onlooker was in the way

    def locked_devices(self, but: set[str]) -> list[str]:
        """List the keys of the devices that are locked, leaving those in `but` alone."""
        found = []
        for name in self.names(LOCK_SUFFIX):
            key = unquote(name.removesuffix(LOCK_SUFFIX))
            with contextlib.suppress(UnusableFileError):
                if key not in but and (file := self.open(name)):
                    with contextlib.closing(file):
                        found += [key] if file.is_held() else []
        return found

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Keep others from choosing devices meanwhile, so that none sees a half-taken lease.

        Exclusion does not rest on this, so one who is stopped in its turn is soon ignored.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(UnusableFileError):
                file = stack.enter_context(contextlib.closing(self._open_or_create(_TURN_FILE)))
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not file.try_lock() and time.monotonic() < deadline:
                    time.sleep(0.002)
            yield

    def _open_or_create(self, name: str) -> LockFile:
        # Linux may refuse O_CREAT on another user's file in a sticky directory, whatever its mode.
        while (file := self.open(name, writable=True)) is None:
            with contextlib.suppress(FileExistsError):
                return self.create(name, 0o666)
        return file


def check_directory(path: str) -> None:
    """Raise what a lease would if this user cannot write there. It creates nothing."""
    existing = path
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if existing == path:
        with LockDirectory(path, create=False):
            pass
    if not os.path.isdir(existing):
        raise _unusable(path, os.strerror(errno.ENOTDIR))
    if not os.access(existing, os.W_OK | os.X_OK):
        raise _unusable(path, os.strerror(errno.EACCES))


def _unusable(path: str, cause: str | None) -> HalError:
    if path == DEFAULT_DIRECTORY and os.path.islink(path):
        cause = "it is a symbolic link"
    return HalError(
        f"The lock directory {path} cannot be used: {cause}. Make it a directory that all users "
        f"can write (mode 1777), or set {DIRECTORY_VARIABLE} to one, the same for all who share "
        "the devices."
    )


def _make_shared_directory(path: str) -> None:
    """Prepare it under another name, so that no user ever meets it with its maker's umask."""
    import shutil
    import tempfile

    with contextlib.suppress(FileExistsError):  # mkdtemp has the better message for a file there
        os.makedirs(os.path.dirname(path))
    draft = tempfile.mkdtemp(prefix=".hal-locks-", dir=os.path.dirname(path))
    try:
        with LockDirectory(draft, create=False) as directory:
            # A rename replaces an empty directory, which a rival might already be using.
            directory.create(_TURN_FILE, 0o666).close()
            os.fchmod(directory.fd, 0o1777)
        os.rename(draft, path)
    except OSError:
        if not os.path.lexists(path):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _close_inherited_files() -> None:
    # Unlocking would take the lock from the parent; keeping it would outlast the parent's death.
    global _fork_guard
    _fork_guard = new_lock()
    for file in list(_open_files):
        with contextlib.suppress(OSError):
            file.close(unlock=False)


_open_files: set[LockFile] = set()
_fork_guard = new_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork_guard.acquire(),
        after_in_parent=lambda: _fork_guard.release(),
        after_in_child=_close_inherited_files,
    )
