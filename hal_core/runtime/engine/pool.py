"""A stream-ordered cache of device allocations.

A block keeps its ordering record from one tensor to the next, so reuse is always safe. Skipping
the blocks that another queue still uses only saves the new owner a wait.
"""

from __future__ import annotations

import bisect
import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import Buffer, OutOfMemoryError, pad_up
from hal_core.contract.sizes import format_size
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord, Timeline, wait_for_all

if TYPE_CHECKING:
    from hal_core.runtime.engine.device_state import DeviceState

_SMALLEST_BLOCK = 256
_SMALLEST_CACHE_BYTES = 256 << 20
_QUARANTINE_BYTES = 256 << 20
_QUARANTINE_BLOCKS = 512


def block_size(nbytes: int) -> int:
    """Round up to one of eight sizes in each doubling, so that blocks serve similar requests."""
    return pad_up(nbytes, max(_SMALLEST_BLOCK, 1 << max(nbytes.bit_length() - 4, 0)))


class Block(AccessRecord):
    """One allocation from the driver."""

    __slots__ = ("buffer", "exported", "give_back", "needs_quarantine", "witness")

    def __init__(
        self, buffer: Buffer, size: int, needs_quarantine: bool, returned: deque[Block]
    ) -> None:
        super().__init__(size)
        self.give_back = functools.partial(returned.append, self)
        self.buffer = buffer
        self.needs_quarantine = needs_quarantine
        """Libraries that see it can queue work on it, and let go of it before that ends."""
        self.exported = False
        # The collector clears a weak reference to a block that a finaliser then gives back. It does
        # not track arrays, so one to this lasts until the block is truly gone.
        self.witness = np.empty(0)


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
        """The bins' keys, in order, and perhaps more."""
        self._quarantine: list[Block] = []
        """Blocks that another library has seen, and may still have work queued on."""
        self._ledger: dict[Buffer, tuple[weakref.ref[Any], int, int]] = {}
        """Each block's witness, id and size, so that one which an interrupt drops is not lost."""

    def allocate(
        self, size: int, queue: Timeline | None, least: int = 0, *, exact: bool = False
    ) -> Allocation:
        """Lend a block for work on `queue`, or an idle one.

        It has `size` bytes, or `least` if only that fits. With `exact` it is no larger, and the
        backlog is not waited for.
        """
        with ORDER_LOCK:
            self.collect()
            blocks = self._bins.get(size)
            if blocks and blocks[-1].is_ready_for(queue):
                return self._lend(blocks.pop())
        sizes = range(least or size, (size if exact else size + size // 2) + 1)
        found = self._reuse(sizes, queue)
        if found is not None:
            return found
        if not exact:
            self._device.backlog.admit(size)
        waiting = self._quarantine
        if len(waiting) > _QUARANTINE_BLOCKS or sum(b.size for b in waiting) > _QUARANTINE_BYTES:
            lift_quarantine(self._device, [self])
        found = self._reuse(sizes, queue)
        if found is not None:
            return found
        self._trim(max(self.peak_in_use, _SMALLEST_CACHE_BYTES))
        try:
            return self._grow(size)
        except OutOfMemoryError:
            return self._allocate_under_pressure(size, sizes, queue)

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
            freed = blocks.intersection(self._quarantine)
            self._quarantine = [block for block in self._quarantine if block not in freed]
            for block in freed:
                block.exported = False
                self._file(block)

    def lent(self) -> set[int]:
        """Return the ids of the blocks that somebody holds. Hold ORDER_LOCK."""
        self.collect()
        alive = {
            identity for witness, identity, _ in self._ledger.values() if witness() is not None
        }
        return alive.difference(map(id, self._cached()))

    def recount(self) -> None:
        """Take back the blocks that interrupts have dropped, and make the counts exact."""
        with ORDER_LOCK:
            for buffer, (witness, _, size) in self._ledger.copy().items():
                if witness() is None:
                    block = self._enter(buffer, size)
                    block.exported = block.needs_quarantine
                    block.readers = {q: q.pending[-1] for q in self._device.queues if q.pending}
                    block.give_back()
            self.collect()
            self.reserved = sum(size for _, _, size in self._ledger.values())
            self.in_use = self.reserved - sum(block.size for block in self._cached())

    def empty(self) -> None:
        """Give every idle block back to the driver."""
        self._release_caches()
        self.recount()
        if self.quarantined():
            lift_quarantine(self._device, [self])
        for queue in self._device.all_queues():
            queue.poll()
        self._trim(0)

    def discard(self, block: Block) -> None:
        """Give one dropped block back to the driver, if it is idle."""
        with self._device.active():
            with ORDER_LOCK:
                self.collect()
                if block not in self._bins.get(block.size, ()) or not block.is_ready_for(None):
                    return
                self._bins[block.size].remove(block)
                self.reserved -= block.size
                del block.give_back  # The cycle would keep its record on the map of addresses.
                del self._ledger[block.buffer]
            self._free(block.buffer)

    def _release_caches(self) -> None:
        with ORDER_LOCK:
            caches = list(self._device.caches)
        for cache in caches:
            cache.release()

    def _cached(self) -> list[Block]:
        return self._quarantine + [block for blocks in self._bins.values() for block in blocks]

    def _file(self, block: Block) -> None:
        blocks = self._bins.get(block.size)
        if blocks is None:
            bisect.insort(self._sizes, block.size)
            blocks = self._bins[block.size] = []
        block.shared = False
        blocks.append(block)

    def _lend(self, block: Block) -> Allocation:
        block.stale_writer = block.writer
        self.in_use = in_use = self.in_use + block.size
        if in_use > self.peak_in_use:
            self.peak_in_use = in_use
        return allocation_of(block)

    def _reuse(self, sizes: range, queue: Timeline | None) -> Allocation | None:
        for polled in (False, True):
            with ORDER_LOCK:
                self.collect()
                first = bisect.bisect_left(self._sizes, sizes.start)
                bins = self._sizes[first : bisect.bisect_left(self._sizes, sizes.stop)]
                busy: set[Timeline] = set()
                for blocks in (self._bins.get(fitting, []) for fitting in bins):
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

    def _grow(self, size: int) -> Allocation:
        with self._device.active():
            block = self._enter(self._allocate(size), size)
        self.peak_in_use = max(self.peak_in_use, self.in_use)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return allocation_of(block)

    def _enter(self, buffer: Buffer, size: int) -> Block:
        """Return a new block, which counts as in use."""
        block = Block(buffer, size, not self._device.context.host_accessible, self.returned)
        with ORDER_LOCK:
            self._ledger[buffer] = weakref.ref(block.witness), id(block), size
            self.reserved += size
            self.in_use += size
        return block

    def _trim(self, most_cached: int) -> None:
        """Free idle blocks, the largest first, until no more than this is cached."""
        with ORDER_LOCK:
            self.collect()
            if self.reserved - self.in_use <= most_cached:
                return
            idle = [block for block in self._cached() if block.is_ready_for(None)]
        for block in sorted(idle, key=lambda block: -block.size):
            if self.reserved - self.in_use > most_cached:
                self.discard(block)
        with ORDER_LOCK:
            self._bins = {size: blocks for size, blocks in self._bins.items() if blocks}
            self._sizes = sorted(self._bins)

    def _allocate_under_pressure(
        self, size: int, sizes: range, queue: Timeline | None
    ) -> Allocation:
        for wait in (False, True):
            self._release_caches()
            if wait:
                gc.collect()  # Tensors in reference cycles hold blocks too.
            for other in self._device.all_queues():
                other.release_workspace()
            if wait:
                with ORDER_LOCK:
                    self.collect()
                    cached = self._cached()
                    records = [record for block in cached for record in block.with_overlaps()]
                    users = [user for record in records for user in record.users()]
                wait_for_all(users)
                found = self._reuse(sizes, queue)
                if found is not None:
                    return found
            self.empty()
            for attempt in dict.fromkeys((size, sizes.start)):
                try:
                    return self._grow(attempt)
                except OutOfMemoryError as error:
                    refusal = str(error)
        raise OutOfMemoryError(
            f"{self._device.info} has no room for {format_size(sizes.start)} of {self._kind}; "
            f"this process holds {format_size(self.in_use)} of it, and its cache is already freed. "
            f"Drop tensors or use a smaller batch. The backend said: {refusal}"
        )


def lift_quarantine(device: DeviceState, pools: list[MemoryPool]) -> None:
    """Wait for other libraries' work, after which the pools can use exported blocks again."""
    waiting = [pool.quarantined() for pool in pools]
    # CUDA forbids a device-wide wait while any thread captures, and spoils that capture.
    with device.capture_lock, device.active():
        device.context.synchronize()
    for pool, blocks in zip(pools, waiting, strict=True):
        pool.release_from_quarantine(blocks)
