"""Asking a driver in another process, so that this one can still fork and cannot crash."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

# Drivers print, so the answer gets the pipe to itself. Their exit handlers can be slow, or crash.
_PROGRAM = """
import json, os, sys
path, name, arguments = sys.argv[1:]
with os.fdopen(os.dup(1), "w") as answer:
    os.dup2(2, 1)
    with open(path, "rb") as source:
        exec(compile(source.read(), path, "exec"), scope := {"__name__": __name__})
    json.dump(scope[name](*json.loads(arguments)), answer)
os._exit(0)
"""


class Helper:
    """A function that runs in a new process. Use it in a `with` block, whose end stops it.

    It starts at once, so several can run side by side.

    Args:
        function: A top-level function, whose file imports the standard library only.
        *arguments: Its arguments. They and its result travel as JSON.
        seconds: How long it may take.
        variables: What to add to the process's environment.

    Raises:
        OSError: No process could be started.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *arguments: object,
        seconds: float = 120,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        import subprocess  # Slow to import, and most enumerations need no helper.

        self._seconds, self._began = seconds, time.monotonic()
        self._timed_out = subprocess.TimeoutExpired
        call = function.__code__.co_filename, function.__name__, json.dumps(arguments)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _PROGRAM, *call],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(variables or {})},
        )

    def answer(self) -> Any:
        """Wait for the function.

        Returns:
            Its result.

        Raises:
            OSError: It raised, crashed or hung. The message has its last line of output.
        """
        # After one that hung, the others' answers are waiting, but still take a moment to read.
        left = max(self._began + self._seconds - time.monotonic(), 1)
        try:
            answer, complaints = self._process.communicate(timeout=left)
        except self._timed_out:
            raise OSError(f"it did not answer within {self._seconds:g} s") from None
        with contextlib.suppress(ValueError):
            return json.loads(answer)
        status = self._process.returncode
        problem = f"it crashed with signal {-status}" if status < 0 else "it failed"
        last_words = complaints.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise OSError(f"{problem}: {last_words}" if last_words else problem)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        with contextlib.suppress(self._timed_out):  # One stuck in the kernel's driver never ends.
            self._process.communicate(timeout=1)
