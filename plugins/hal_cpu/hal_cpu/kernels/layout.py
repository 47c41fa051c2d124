"""The words that Python and the scheduler share. Each enum gives offsets into one structure."""

from __future__ import annotations

from enum import IntEnum

OPERANDS = 6
"""A task is `task(parameters, operands, tile, slot)`, and gets this many addresses.

`slot` is below the thread count, and no two threads in one step have the same.
"""
LINE = 8
"""Words in a cache line. Counters that different threads write have one each."""
MOST_SHARES = 16
"""A step's tiles are dealt into this many runs at most. A thread starts on its own run, so it
meets the data that it left in its cache in the step before."""


class Pool(IntEnum):
    """The threads, and the queues that have work."""

    MUTEX = 0
    WORK = 16
    """Where idle workers sleep."""
    SPARE_WORK = 32
    """Where the last worker sleeps. It stands aside for a thread that runs its own work."""
    PROGRESS = 48
    """Where threads sleep until an event is reached."""
    EPOCH = 64
    """Changes whenever there may be new work."""
    FIRST = 65
    """The queues with work, most urgent first. Changed under the mutex, but read without."""
    SLEEPERS = 66
    SPARE_SLEEPERS = 67
    HALTED = 68
    THREADS = 69
    SPIN_NANOSECONDS = 70
    TEAM_RUN = 71
    """OpenMP's `GOMP_parallel`."""
    TEAM_SLOT = 72
    """OpenMP's `omp_get_thread_num`."""
    BUSY = 80
    """How many workers may be inside a task."""
    STARTED = 88
    SIZE = 96


class Mode(IntEnum):
    """Who runs a queue's tiles."""

    WORKERS = 0
    CALLER = 1
    """The submitting thread, and all workers but the last."""
    TEAM = 2
    """The submitting thread's OpenMP team."""


class Queue(IntEnum):
    """One stream's work. It is never freed and its counts only grow, so stale readers are safe."""

    POOL = 0
    RANK = 1
    MODE = 2
    NEXT = 3
    HEAD = 4
    TAIL = 5
    WAKE_AT = 6
    """The least value of COMPLETED that a sleeping thread waits for; 0 if none does."""
    DEADLINE = 7
    SUBMITTED = 8
    COMPLETED = 9
    STEP = 16
    GATE = 17
    GATE_COUNT = 18
    CANCELLED = 19
    PUBLISHED = 20
    """Tiles ever made available; CLAIMED and FINISHED count likewise."""
    CLAIMED = 24
    FINISHED = 32
    SHARES = 40
    """For each run of tiles a line: its next tile, and its end."""
    SIZE = SHARES + MOST_SHARES * LINE


class Node(IntEnum):
    """One submission: a copy of a program's steps, with their operands resolved."""

    NEXT = 0
    END = 1
    STEPS = 2


class Step(IntEnum):
    """Tiles that may run in any order. A program is the number of its steps, then the steps."""

    TASK = 0
    PARAMETERS = 1
    TILES = 2
    GATE = 3
    """A queue that must have completed GATE_COUNT submissions first, or 0."""
    GATE_COUNT = 4
    OFFSETS = 5
    SOURCES = OFFSETS + OPERANDS
    """For each operand, which of the submission's addresses its offset is added to."""
    SIZE = SOURCES + OPERANDS
