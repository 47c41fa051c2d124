"""PyTorch's OpenMP team. Two pools that both spin take each other's cores, so we borrow theirs."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from hal_cpu import host

_FORKED_WITHOUT_EXEC = 0x40


class Team(NamedTuple):
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`."""

    run: int
    slot: int


def team(threads: int) -> Team | None:
    """Return the team of the calling thread, if there is one and it has that many threads."""
    # Any other thread would get a team of its own, and so more threads than allowed.
    if "torch" not in sys.modules or threading.current_thread() is not threading.main_thread():
        return None
    found = _runtime()
    # OpenMP ends and starts threads whenever a team's size changes.
    return found[0] if found and found[1].omp_get_max_threads() == threads else None


@functools.cache
def _runtime() -> tuple[Team, ctypes.CDLL] | None:
    if os.environ.get("HAL_CPU_OPENMP", "").strip() == "0" or _may_be_forked():
        return None
    try:
        # Looked up through torch's own library, so it is the runtime that torch really calls.
        folder = Path(sys.modules["torch"].__file__ or "").parent
        torch = ctypes.PyDLL(str(folder / "lib/libtorch_cpu.so"), mode=os.RTLD_NOLOAD)
        functions = (torch.GOMP_parallel, torch.omp_get_thread_num)
    except (OSError, AttributeError):
        return None
    return Team(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)), torch


def _may_be_forked() -> bool:
    """GNU OpenMP hangs in a forked child, and the fork may have come before we were imported."""
    fields = host.read_text(Path("/proc/self/stat")).rpartition(")")[2].split()
    return len(fields) < 7 or bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


os.register_at_fork(after_in_child=_runtime.cache_clear)
