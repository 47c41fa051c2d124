"""The process that runs checks for the runner: a line of JSON in, a line of JSON out."""

from __future__ import annotations

import faulthandler
import json
import os
import sys
import traceback
from typing import Any, TextIO

from hal_core.contract import DeviceLostError, HalError, WaitTimeoutError
from hal_core.discovery.registry import registry
from hal_core.testing.conformance.catalog import Check, ConformanceError, Status, checks
from hal_core.testing.conformance.subject import Subject, usable_device


def serve(
    replies: TextIO, device: str, only: list[str], thorough: bool, seed: int, timeout: float
) -> None:
    """Describe the device and list the checks, then run those whose names arrive as input."""

    def reply(message: dict[str, Any]) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(message), file=replies, flush=True)

    by_name: dict[str, Check] = {}
    try:
        by_name = {check.name: check for check in checks(only)}
        info = usable_device(device)
    except HalError as error:
        reply({"error": str(error), "checks": list(by_name)})
        return
    simulated = registry().owner(info).info.simulated
    reply({"device": str(info), "name": info.name, "simulated": simulated, "checks": list(by_name)})
    for line in sys.stdin:
        # A watchdog in C, which works even while the backend holds the GIL.
        faulthandler.dump_traceback_later(timeout, exit=True)
        check = by_name[line.strip()]
        reply(_outcome(check, Subject(info, check.name, thorough=thorough, seed=seed)))


def _outcome(check: Check, subject: Subject) -> dict[str, Any]:
    try:
        finding = check.function(subject)
    except ConformanceError as error:
        return {"status": Status.FAILED, "detail": str(error)}
    except Exception as error:
        frames = "".join(
            f"\n    {frame.filename}:{frame.lineno} in {frame.name}"
            for frame in traceback.extract_tb((error.__cause__ or error).__traceback__)[-4:]
        )
        return {
            "status": Status.FAILED,
            "detail": f"{type(error).__name__}: {error}{frames}",
            "spoilt": isinstance(error, DeviceLostError | WaitTimeoutError),
        }
    return {"status": finding.status, "detail": finding.detail}


if __name__ == "__main__":
    # What a backend prints must not be taken for a reply.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        serve(channel, **json.loads(sys.argv[1]))
