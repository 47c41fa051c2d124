"""How much of the machine this process may use."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from hal_core.contract import ArgumentError

MOST_THREADS = 1024
_ROOT = Path("/")
_ASSUMED_L2_BYTES = 512 << 10


def thread_count() -> int:
    """Return how many threads compute at once: HAL_NUM_THREADS, or else the usable cores."""
    setting = os.environ.get("HAL_NUM_THREADS", "").strip()
    if not setting:
        return min(usable_cores(), MOST_THREADS)
    if not (setting.isdecimal() and len(setting) < 10 and 1 <= int(setting) <= MOST_THREADS):
        raise ArgumentError(
            f"HAL_NUM_THREADS is {setting!r}, but must be a whole number from 1 to {MOST_THREADS}."
            " Unset it to use every core that this process may."
        )
    return int(setting)


def usable_cores(root: Path = _ROOT) -> int:
    """Return the lower of the affinity mask's size and the cgroups' quota, and at least 1."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for folder in _cgroups("cpu", root):
        words = read_text(folder / "cpu.max").split() or [
            read_text(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            # Rounded down: a thread too many gets all of them throttled.
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def physical_cores(root: Path = _ROOT) -> int | None:
    """Count the machine's cores. Linux is asked directly, since psutil is slow to import."""
    lists = root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/core_cpus_list")
    if cores := set(map(read_text, lists)):
        return len(cores)
    import psutil

    return psutil.cpu_count(logical=False)


def memory_limit(root: Path = _ROOT) -> int | None:
    """Return the tightest memory limit of this process's cgroups, in bytes."""
    texts = (
        read_text(folder / name)
        for folder in _cgroups("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(text) for text in texts if text.isdecimal()), default=None)


def l2_bytes() -> int:
    """Return the size of one core's second-level cache."""
    size = read_text(Path("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    if size.endswith("K") and size[:-1].isdecimal() and int(size[:-1]):
        return int(size[:-1]) << 10
    return _ASSUMED_L2_BYTES


def read_text(path: Path) -> str:
    """Return a system file's text, or "" if this system has no such file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, v1 or v2, and of their ancestors.

    A container sees its own group at the mount point, which the ancestors include.
    """
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        parts = [part for part in group.split("/") if part]
        for mount in {controllers, controller} if controllers else {"", "unified"}:
            for depth in range(len(parts) + 1):
                yield root.joinpath("sys/fs/cgroup", mount, *parts[:depth])
