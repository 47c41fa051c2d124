"""Launches of one kernel object, from any thread."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from hal_opencl.context import OpenCLContext
from hal_opencl.streams import OpenCLStream

SMALL_GRID = 65534
"""PoCL compiles a kernel anew for each block, and again for more workers than this on an axis."""

_COMPILE_SECONDS = 20.0
_QUEUED_SECONDS = 1.0
_PROCESS = os.getpid()

_first_launches: list[cl.Event] = []
_first_launches_lock = threading.Lock()


class Launcher:
    """Sets a kernel's arguments and queues it in one step: they are state of the kernel object."""

    def __init__(self, context: OpenCLContext, kernel: cl.Kernel) -> None:
        self._kernel = kernel
        self._lock = threading.Lock()
        self._compiles_late = context.info.extra["platform"] == "Portable Computing Language"
        self._compiled: set[tuple[tuple[int, ...], bool]] = set()

    def __call__(
        self,
        stream: OpenCLStream,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: Sequence[Any],
    ) -> None:
        with self._lock:
            for index, argument in enumerate(arguments):
                self._kernel.set_arg(index, argument)
            command = stream.launch(self._kernel, grid, block)
        if self._compiles_late:
            variant = block, max(g * b for g, b in zip(grid, block, strict=True)) > SMALL_GRID
            if variant not in self._compiled:
                self._compiled.add(variant)
                with _first_launches_lock:
                    _first_launches[:] = [*filter(_has_not_begun, _first_launches), command]


def _has_not_begun(command: cl.Event) -> bool:
    return command.command_execution_status > cl.command_execution_status.RUNNING


@atexit.register
def _let_compiling_end() -> None:
    """Keep the process from crashing as it exits.

    PoCL compiles on a thread of its own at a kernel's first launch, and exit handlers destroy
    LLVM under that thread. Work that is merely running, or queued behind such work, is left.
    """
    if os.getpid() != _PROCESS:
        return
    began = last_compiling = time.monotonic()
    while waiting := list(filter(_has_not_begun, _first_launches)):
        now = time.monotonic()
        submitted = cl.command_execution_status.SUBMITTED
        if any(command.command_execution_status == submitted for command in waiting):
            last_compiling = now
        if now - began > _COMPILE_SECONDS or now - last_compiling > _QUEUED_SECONDS:
            return
        time.sleep(0.01)
