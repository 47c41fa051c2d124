"""`hal run`: lease devices for any program, and stand in for it until it ends."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator

from hal_core.cli.enumeration import TYPED_SIGNALS, start_backends
from hal_core.cli.output import note
from hal_core.contract import ArgumentError, DeviceBusyError, DeviceNotFoundError
from hal_core.contract.sizes import parse_size
from hal_core.selection.leasing import Lease, fall_back, take
from hal_core.selection.ranking import PREFERENCES
from hal_core.selection.request import Request, check_request

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_POLL_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hal run [OPTIONS] -- COMMAND..."
    add = parser.add_argument
    add("--count", type=int, default=1, metavar="N", help="how many devices (default 1)")
    add("--backend", metavar="B", help="take devices of this backend only")
    add("--min-memory", metavar="SIZE", help="free memory that each must have, such as 8GiB")
    add("--prefer", default="balanced", metavar="P", help=f"one of {', '.join(PREFERENCES)}")
    add("--exclude", action="append", default=[], metavar="D", help="devices not to take")
    add("--timeout", default="0", metavar="S|inf", help="seconds to wait in line (default 0)")
    add("--cpu-fallback", action="store_true", help="run without devices rather than fail")
    add(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    pipes = _inherited_pipes()  # before any vendor's library opens its own
    start_backends(args.backend)
    request = check_request(
        args.count,
        backend=args.backend,
        min_memory=None if args.min_memory is None else parse_size(args.min_memory, "--min-memory"),
        prefer=args.prefer,
        exclude=",".join(args.exclude),
        timeout=_seconds(args.timeout),
        command=command,
    )
    _check_command(command)  # now, and not after hours in line
    with _lease(request, args.cpu_fallback) as lease:
        status = _supervise(lease, command, pipes)
    return status if status >= 0 else 128 - status


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ArgumentError(f"--timeout is {text!r}, but must be 0 or more seconds, or inf.")
    return seconds


def _check_command(command: list[str]) -> None:
    if not command:
        raise ArgumentError("There is no command to run. Try `hal run -- python train.py`.")
    if shutil.which(command[0]) is None:
        if not os.path.exists(command[0]):
            raise ArgumentError(f"The command {command[0]!r} was not found.")
        raise ArgumentError(
            f"{command[0]!r} cannot be run as it is. Give the path of an executable file, or put "
            "its interpreter before it."
        )


def _lease(request: Request, cpu_fallback: bool) -> Lease:
    try:
        lease = take(request, on_wait=lambda reason: note(f"waiting: {reason}."))
    except (DeviceBusyError, DeviceNotFoundError) as error:
        if not cpu_fallback:
            raise
        lease = fall_back(request, error)
        note(f"warning: Using the CPU. {error}")
        return lease
    if sys.stderr is not None and sys.stderr.isatty():
        locked = "" if lease.infos[0].is_accelerator else ", which is shared and not locked"
        note(f"running on {', '.join(map(str, lease.infos))}{locked}.")
    return lease


def _supervise(lease: Lease, command: list[str], pipes: list[int]) -> int:
    """Run the command, pass signals on to it, and return its `returncode`."""
    known = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    # What is ignored stays so, for the command too: that is how nohup works.
    numbers = [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
    with _catching(numbers) as caught:
        try:
            child = lease.popen(command, pass_fds=[n for n in _inherited_descriptors() if n > 2])
        except OSError as error:
            raise ArgumentError(f"{command[0]!r} could not be started: {error.strerror}.") from None
        _let_go(pipes)
        # Only now, or the command would inherit the mask.
        with _blocking(numbers):
            while child.poll() is None:
                while caught:
                    child.send_signal(caught.pop(0))
                caught += _wait_for_signal(child, numbers)
        return child.returncode


@contextlib.contextmanager
def _catching(numbers: list[int]) -> Iterator[list[int]]:
    caught: list[int] = []
    with contextlib.ExitStack() as undo:
        for number in numbers:
            before = signal.signal(number, lambda received, _frame: caught.append(received))
            undo.callback(signal.signal, number, before)
        if hasattr(signal, "SIGCHLD"):  # if it were ignored, the exit status would be lost
            undo.callback(
                signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            )
        yield caught


@contextlib.contextmanager
def _blocking(numbers: list[int]) -> Iterator[None]:
    """Keep signals for `sigwaitinfo`, which unlike a handler learns who sent them."""
    if not hasattr(signal, "sigwaitinfo"):
        yield
        return
    waiter, done = threading.get_ident(), threading.Event()

    # A vendor library's thread may take a signal, so the wait must end now and then. Python's
    # sigtimedwait will not do: it returns garbage if its time runs out while we are suspended.
    def nudge() -> None:
        while not done.wait(_POLL_SECONDS):
            signal.pthread_kill(waiter, signal.SIGCHLD)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, signal.SIGCHLD])
    threading.Thread(target=nudge, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait_for_signal(child: subprocess.Popen[bytes], numbers: list[int]) -> list[int]:
    """Wait a little, and return the signals that the child still has to be sent."""
    if not hasattr(signal, "sigwaitinfo"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
        return []
    received = signal.sigwaitinfo([*numbers, signal.SIGCHLD])
    if received.si_signo not in numbers:
        return []
    # The terminal sends its keys to the whole group, and many programs take a second Ctrl-C as
    # an order to skip their clean-up. A positive code means that the kernel is the sender.
    typed = received.si_signo in TYPED_SIGNALS and received.si_code > 0
    return [] if typed and os.getpgid(child.pid) == os.getpgrp() else [received.si_signo]


def _inherited_descriptors() -> list[int]:
    """List what our own parent left open, such as the pipes of a shell's `<(...)`."""
    found = []
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(int(name)):
                found.append(int(name))
    return found


def _inherited_pipes() -> list[int]:
    """List the descriptors whose other end waits for every holder to close them."""
    kinds = {number: stat.S_IFMT(os.fstat(number).st_mode) for number in _inherited_descriptors()}
    return [number for number, kind in kinds.items() if kind in (stat.S_IFIFO, stat.S_IFSOCK)]


def _let_go(pipes: list[int]) -> None:
    """Leave them to the command. The numbers stay taken, since `sys.stdout` still has one."""
    with open(os.devnull, "r+b") as null:
        for number in pipes:
            os.dup2(null.fileno(), number)
