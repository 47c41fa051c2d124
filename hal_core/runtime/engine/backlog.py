"""Holding back a host that runs too far ahead of its device.

Nothing tells slow work from work that waits for this very thread, as a kernel that polls a flag
does. So a wait is given up when no work ends for a while, and each time lets twice as much through.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Submission, Timeline

_DEFAULT_LIMIT = 1 << 30
_LEAST_PATIENCE_SECONDS = 1.0
_LONGEST_NAP_SECONDS = 1e-3


class Backlog:
    """The bound on the memory that one device's queued work keeps alive."""

    def __init__(
        self, queues: Callable[[], Sequence[Timeline]], lent: Callable[[], set[int]]
    ) -> None:
        self._queues = queues
        self._lent = lent
        """Gives the ids of the device's own blocks that somebody holds."""
        self._patience = _LEAST_PATIENCE_SECONDS
        self.set_limit(_DEFAULT_LIMIT)

    def set_limit(self, nbytes: int) -> None:
        """Change the bound."""
        self.limit = nbytes
        self._room = 0
        """What may be added before the queues are looked at again."""
        self._allowance = 0
        """What the last wait that was given up let through."""

    def admit(self, nbytes: int) -> None:
        """Wait until there is room for this much new memory. Hold no lock."""
        self._room -= nbytes
        if self._room >= 0:
            return
        for queue in self._queues():
            queue.poll()
        held = self.held()

        def queued() -> int:
            return sum(size for holder, size in held.items() if not holder.done)

        # Some slack, so that not every call has to look; and the device keeps a step to run.
        target = max(self.limit - max(nbytes, self.limit // 8), max(held.values(), default=0))
        if queued() + nbytes <= self.limit or self.wait_while(lambda: queued() > target):
            self._room, self._allowance = self.limit - queued() - nbytes, 0
        else:
            self._room = self._allowance = 2 * max(self._allowance, self.limit // 16, nbytes)

    def held(self) -> dict[Submission, int]:
        """Return the bytes that each queued submission is the last to use.

        Dropped blocks count, and all memory from elsewhere, since nothing says who else holds that.
        """
        last_users: dict[AccessRecord, Submission] = {}
        with ORDER_LOCK:
            lent = self._lent()
            for queue in self._queues():
                for submission in queue.pending:
                    _, _, reads, *writes = submission.keep or (None, None, ())
                    last_users.update(dict.fromkeys((*reads, *writes), submission))
        held: dict[Submission, int] = {}
        for record, submission in last_users.items():
            if id(record) not in lent:
                held[submission] = held.get(submission, 0) + record.size
        return held

    def wait_while(self, is_behind: Callable[[], bool]) -> bool:
        """Wait for the device to catch up (True), unless it seems to have stopped."""
        queues, progressed, nap = self._queues(), time.monotonic(), 20e-6
        ended = sum(queue.count - len(queue.pending) for queue in queues)
        while is_behind():
            time.sleep(nap := min(2 * nap, _LONGEST_NAP_SECONDS))
            for queue in queues:
                queue.poll()
            before, ended = ended, sum(queue.count - len(queue.pending) for queue in queues)
            waited = time.monotonic() - progressed
            if ended > before:
                progressed += waited
                self._patience = max(_LEAST_PATIENCE_SECONDS, 4 * waited, 0.9 * self._patience)
            elif waited > self._patience:
                return False
        return True
