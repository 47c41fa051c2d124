"""Runs the checks in another process, so that a crash or a hang is one failure among results."""

from __future__ import annotations

import contextlib
import json
import queue
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from hal_core.contract import ArgumentError, DeviceNotFoundError
from hal_core.testing.conformance.catalog import Status
from hal_core.testing.conformance.processes import (
    child_environment,
    describe_death,
    python_command,
    telling_lines,
)
from hal_core.testing.conformance.report import Report, Result

_QUICK_TIMEOUT_SECONDS = 180.0
_THOROUGH_TIMEOUT_SECONDS = 1800.0
_LONGEST_TIMEOUT_SECONDS = 1e6
_GRACE_SECONDS = 30.0
"""Time on top of a check's own, for the worker to start, or to report its own hang."""


def run_conformance(
    device: str,
    *,
    only: Sequence[str] = (),
    thorough: bool = False,
    seed: int = 0,
    timeout: float | None = None,
    on_result: Callable[[Result], None] | None = None,
) -> Report:
    """Run the checks that match `only`, or all, each for at most `timeout` seconds.

    No plugin is loaded in this process. An absent device raises DeviceNotFoundError.
    """
    if timeout is None:
        timeout = _THOROUGH_TIMEOUT_SECONDS if thorough else _QUICK_TIMEOUT_SECONDS
    if not timeout > 0:
        raise ArgumentError(f"The time-out is {timeout}, but must be a number of seconds above 0.")
    if seed < 0:
        raise ArgumentError(f"The seed is {seed}, but must be 0 or more.")
    timeout = min(timeout, _LONGEST_TIMEOUT_SECONDS)
    report = Report(device=str(device), thorough=thorough, seed=seed)
    waiting: list[str] | None = None  # The worker lists them, since plugins define some.

    def note(name: str, reply: dict[str, Any], began: float) -> None:
        seconds = round(time.monotonic() - began, 3)
        status, detail = Status(reply["status"]), reply["detail"]
        report.results.append(Result(name=name, status=status, detail=detail, seconds=seconds))
        if on_result is not None:
            on_result(report.results[-1])

    while waiting != []:
        began = time.monotonic()
        with contextlib.closing(_Worker(report, only, timeout)) as worker:
            reply = worker.receive()
            if "error" in reply and not report.results:
                raise (DeviceNotFoundError if reply["checks"] else ArgumentError)(reply["error"])
            if "device" not in reply:
                detail = f"no further check can run: {reply.get('error') or reply['detail']}"
                note("enumeration", {"status": Status.FAILED, "detail": detail}, began)
                break
            report.device, report.name = reply["device"], reply["name"]
            report.simulated = reply["simulated"]
            waiting = reply["checks"] if waiting is None else waiting
            while waiting and not reply.get("spoilt"):
                name, began = waiting.pop(0), time.monotonic()
                reply = worker.run(name)
                note(name, reply, began)
    return report


class _Worker:
    def __init__(self, report: Report, only: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        settings = {name: getattr(report, name) for name in ("device", "thorough", "seed")}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            python_command(
                "-m",
                f"{__package__}.worker",
                json.dumps(settings | {"only": list(only), "timeout": timeout}),
            ),
            env=child_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
        )
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def run(self, name: str) -> dict[str, Any]:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `receive` says how it died
            self._process.stdin.write(f"{name}\n".encode())
        return self.receive()

    def receive(self) -> dict[str, Any]:
        """Return the next reply, or a failure if the process died or hung."""
        try:
            line = self._replies.get(timeout=self._timeout + _GRACE_SECONDS)
        except queue.Empty:
            line = None
        if line:
            return dict(json.loads(line))
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if line is None else _GRACE_SECONDS)
        self._log.seek(0)
        output, status = self._log.read().decode(errors="replace"), self._process.poll()
        if status is None or "Timeout (" in output:
            detail = f"it hung: no result in {self._timeout:g} s{telling_lines(output)}"
        else:
            detail = f"it crashed: {describe_death(status, output)}"
        return {"status": Status.FAILED, "detail": detail, "spoilt": True}

    def close(self) -> None:
        # Whether a process ends cleanly has a check of its own, so this one need not be awaited.
        assert self._process.stdin is not None
        self._process.kill()
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._log.close()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")
