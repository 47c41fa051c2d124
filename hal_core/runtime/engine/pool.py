"""A stream-ordered cache of device allocations.

A block keeps its ordering record from one tensor to the next, so reuse is always safe. Skipping
the blocks that another queue still uses only saves the new owner a wait.
"""

from __future__ import annotations

import bisect
import functools
import gc
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from hal_core.contract import Buffer, OutOfMemoryError, pad_up
from hal_core.contract.sizes import format_size
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Timeline, wait_for_all

if TYPE_CHECKING:
    from hal_core.runtime.engine.device_state import DeviceState

_SMALLEST_BLOCK = 256
_SMALLEST_CACHE_BYTES = 256 << 20
_QUARANTINE_BYTES = 256 << 20
_QUARANTINE_BLOCKS = 512
_BACKLOG_BYTES = 1 << 30
_BACKLOG_BLOCKS = 8


def block_size(nbytes: int) -> int:
    """Round up to one of eight sizes in each doubling, so that blocks serve similar requests."""
    return pad_up(nbytes, max(_SMALLEST_BLOCK, 1 << max(nbytes.bit_length() - 4, 0)))


class Block(AccessRecord):
    """One allocation from the driver."""

    __slots__ = ("buffer", "exported", "give_back", "needs_quarantine", "size")

    def __init__(
        self, buffer: Buffer, size: int, needs_quarantine: bool, returned: deque[Block]
    ) -> None:
        super().__init__()
        self.give_back = functools.partial(returned.append, self)
        self.buffer = buffer
        self.size = size
        self.needs_quarantine = needs_quarantine
        """Libraries that see it can queue work on it, and let go of it before that ends."""
        self.exported = False


class Allocation:
    """The right to use a block. Dropping this calls its `__del__`, which gives the block back.

    The collector may do that anywhere, even inside the pool, so it only enqueues. It is no Python
    function, since Ctrl-C would be lost in one.
    """

    __slots__ = ("__del__", "block", "lender")

    __del__: Callable[[], None]
    block: Block
    lender: Allocation


def allocation_of(block: Block) -> Allocation:
    """Return the right to use a block that the pool has lent."""
    allocation = Allocation()
    allocation.block = block
    allocation.__del__ = block.give_back
    return allocation


def lend_on(lender: Allocation, returned: deque[Block]) -> Allocation:
    """Return the right to use the same block, which then goes to `returned` and not to the pool."""
    loan = Allocation()
    loan.block, loan.lender = lender.block, lender
    loan.__del__ = functools.partial(returned.append, lender.block)
    return loan


class MemoryPool:
    """The blocks of one kind of memory on one device."""

    def __init__(
        self,
        device: DeviceState,
        allocate: Callable[[int], Buffer],
        free: Callable[[Buffer], None],
        kind: str,
    ) -> None:
        self.in_use = self.reserved = self.peak_in_use = self.peak_reserved = 0
        self._device = device
        self._allocate = allocate
        self._free = free
        self._kind = kind
        self.returned: deque[Block] = deque()
        """Dropped blocks that are not yet filed. Whoever takes one out has it to itself."""
        self._bins: dict[int, list[Block]] = {}
        self._sizes: list[int] = []
        self._quarantine: list[Block] = []
        """Blocks that another library has seen, and may still have work queued on."""

    def allocate(self, size: int, queue: Timeline | None, *, exact: bool = False) -> Allocation:
        """Lend a block for work on `queue`, or an idle one; with `exact`, no larger or busy one."""
        with ORDER_LOCK:
            self.collect()
            blocks = self._bins.get(size)
            if blocks and blocks[-1].is_ready_for(queue):
                return self._lend(blocks.pop())
        found = self._reuse(size, queue, exact) or (None if exact else self._reuse_busy(size))
        if found is not None:
            return found
        waiting = self._quarantine
        if len(waiting) > _QUARANTINE_BLOCKS or sum(b.size for b in waiting) > _QUARANTINE_BYTES:
            lift_quarantine(self._device, [self])
            found = self._reuse(size, queue, exact)
            if found is not None:
                return found
        self._trim(max(self.peak_in_use, _SMALLEST_CACHE_BYTES))
        try:
            return self._grow(size)
        except OutOfMemoryError:
            return self._allocate_under_pressure(size, queue, exact)

    def collect(self) -> None:
        """File the blocks that have come back. Hold ORDER_LOCK."""
        while self.returned:
            try:
                block = self.returned.popleft()
            except IndexError:
                return  # `compute` takes blocks without the lock.
            self.in_use -= block.size
            if block.exported:
                self._quarantine.append(block)
            else:
                self._file(block)

    def quarantined(self) -> set[Block]:
        """Return the dropped blocks on which other libraries may still have work queued."""
        with ORDER_LOCK:
            self.collect()
            return set(self._quarantine)

    def release_from_quarantine(self, blocks: set[Block]) -> None:
        """Use these blocks again."""
        with ORDER_LOCK:
            for block in blocks.intersection(self._quarantine):
                block.exported = False
                self._file(block)
            self._quarantine = [block for block in self._quarantine if block.exported]

    def empty(self) -> None:
        """Give every idle block back to the driver."""
        if self.quarantined():
            lift_quarantine(self._device, [self])
        for queue in self._device.all_queues():
            queue.poll()
        self._trim(0)

    def discard(self, block: Block) -> None:
        """Give one dropped block back to the driver, if it is idle."""
        with ORDER_LOCK:
            self.collect()
            if block not in self._bins.get(block.size, ()) or not block.is_ready_for(None):
                return
            self._bins[block.size].remove(block)
            self.reserved -= block.size
        self._release([block])

    def _file(self, block: Block) -> None:
        blocks = self._bins.get(block.size)
        if blocks is None:
            blocks = self._bins[block.size] = []
            bisect.insort(self._sizes, block.size)
        blocks.append(block)
        block.shared = False

    def _lend(self, block: Block) -> Allocation:
        block.stale_writer = block.writer
        self.in_use = in_use = self.in_use + block.size
        if in_use > self.peak_in_use:
            self.peak_in_use = in_use
        return allocation_of(block)

    def _reuse(self, size: int, queue: Timeline | None, exact: bool) -> Allocation | None:
        largest = size if exact else size + size // 2
        for polled in (False, True):
            with ORDER_LOCK:
                self.collect()
                first = bisect.bisect_left(self._sizes, size)
                bins = self._sizes[first : bisect.bisect_right(self._sizes, largest)]
                busy: set[Timeline] = set()
                for blocks in (self._bins[fitting] for fitting in bins):
                    # The oldest are the likeliest to be idle, the newest to be this queue's.
                    for block in blocks if len(blocks) <= 32 else blocks[:16] + blocks[-16:]:
                        if block.is_ready_for(queue):
                            blocks.remove(block)
                            return self._lend(block)
                        busy.update(user.queue for user in block.users())
            if polled or not busy:
                break
            for other in busy:
                other.poll()
        return None

    def _reuse_busy(self, size: int) -> Allocation | None:
        """Keep a host that runs far ahead of its streams from taking ever more memory."""
        with ORDER_LOCK:
            blocks = self._bins.get(size, [])
            if len(blocks) >= _BACKLOG_BLOCKS and len(blocks) * size >= _BACKLOG_BYTES:
                return self._lend(blocks.pop(0))
        return None

    def _grow(self, size: int) -> Allocation:
        with self._device.active():
            needs_quarantine = not self._device.context.host_accessible
            block = Block(self._allocate(size), size, needs_quarantine, self.returned)
        with ORDER_LOCK:
            self.reserved += size
            self.peak_reserved = max(self.peak_reserved, self.reserved)
            return self._lend(block)

    def _trim(self, most_cached: int) -> None:
        """Free idle blocks, the largest first, until no more than this is cached."""
        doomed = []
        with ORDER_LOCK:
            self.collect()
            if self.reserved - self.in_use <= most_cached:
                return
            for size in reversed(self._sizes):
                kept = []
                for block in self._bins[size]:
                    if self.reserved - self.in_use > most_cached and block.is_ready_for(None):
                        self.reserved -= size
                        doomed.append(block)
                    else:
                        kept.append(block)
                self._bins[size] = kept
            self._bins = {size: blocks for size, blocks in self._bins.items() if blocks}
            self._sizes = sorted(self._bins)
        self._release(doomed)

    def _release(self, blocks: list[Block]) -> None:
        with self._device.active():
            for block in blocks:
                del block.give_back  # The cycle would keep its record on the map of addresses.
                self._free(block.buffer)

    def _allocate_under_pressure(
        self, size: int, queue: Timeline | None, exact: bool
    ) -> Allocation:
        for wait in (False, True):
            if wait:
                gc.collect()  # Tensors in reference cycles hold blocks too.
            for other in self._device.all_queues():
                other.release_workspace()
            if wait:
                with ORDER_LOCK:
                    self.collect()
                    cached = self._quarantine + [b for bin in self._bins.values() for b in bin]
                    records = [record for block in cached for record in block.with_overlaps()]
                    users = [user for record in records for user in record.users()]
                wait_for_all(users)
                found = self._reuse(size, queue, exact)
                if found is not None:
                    return found
            self.empty()
            try:
                return self._grow(size)
            except OutOfMemoryError as error:
                refusal = str(error)
        raise OutOfMemoryError(
            f"{self._device.info} has no room for {format_size(size)} of {self._kind}; this "
            f"process holds {format_size(self.in_use)} of it, and its cache is already freed. "
            f"Drop tensors or use a smaller batch. The backend said: {refusal}"
        )


def lift_quarantine(device: DeviceState, pools: list[MemoryPool]) -> None:
    """Wait for other libraries' work, after which the pools can use exported blocks again."""
    waiting = [pool.quarantined() for pool in pools]
    with device.active():
        device.context.synchronize()
    for pool, blocks in zip(pools, waiting, strict=True):
        pool.release_from_quarantine(blocks)
