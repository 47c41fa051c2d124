"""Waiting for work, and raising its failures."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Sequence
from typing import Any

from hal_core.contract import ArgumentError, WaitTimeoutError
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import (
    ORDER_LOCK,
    Submission,
    failed_result,
    raise_failures,
    wait_for_all,
)
from hal_core.runtime.engine.queue import Queue


def deadline_after(timeout: object) -> float | None:
    """Return the `time.monotonic` at which a wait of `timeout` seconds ends."""
    if timeout is None:
        return None
    seconds: Any = timeout
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not seconds >= 0:
        raise ArgumentError(f"The timeout is {timeout!r}, but must be seconds from 0, or None.")
    return time.monotonic() + float(min(seconds, 1e12))


def wait_for_queues(device: DeviceState, queues: Sequence[Queue], deadline: float | None) -> None:
    """Block until these queues' work so far has ended, and raise, once, if any of it failed."""
    _wait(device, [last for last in map(Queue.last, queues) if last is not None], deadline)
    raise_failures([(queue, math.inf) for queue in queues])


def wait_for_device(device: DeviceState, deadline: float | None) -> None:
    """Do the same for all its queues, and raise the untold failures of those that are closed."""
    queues = device.all_queues()
    _wait(device, [last for last in map(Queue.last, queues) if last is not None], deadline)
    with ORDER_LOCK:
        orphans = list(device.unreported)
        device.unreported.clear()
    raise_failures([(queue, math.inf) for queue in queues], orphans)


def wait_for_results(
    device: DeviceState, submissions: Sequence[Submission], deadline: float | None
) -> None:
    """Block until these have ended, and raise if they, or earlier work on their queues, failed."""
    _wait(device, submissions, deadline)
    raise_failures([(submission.queue, submission.number) for submission in submissions])
    for submission in submissions:
        if submission.failure is not None:
            raise failed_result(submission.failure)


def _wait(device: DeviceState, submissions: Sequence[Submission], deadline: float | None) -> None:
    if not wait_for_all(submissions, deadline):
        raise WaitTimeoutError(
            f"The work on {device.info} has not ended in the time given. It goes on running."
        )
    device.check()
