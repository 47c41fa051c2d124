"""An open simulated device."""

from __future__ import annotations

from hal_core.contract import (
    ArgumentError,
    BackendError,
    Buffer,
    DeviceContext,
    DeviceInfo,
    NativeStream,
)
from hal_core.testing.sim import memory, worker
from hal_core.testing.sim.devices import PRIORITIES, Card
from hal_core.testing.sim.streams import SimStream


class SimContext(DeviceContext):
    """Like a GPU's: its memory has no host address, and it does not survive a fork."""

    alignment = memory.ALIGNMENT

    def __init__(self, info: DeviceInfo, card: Card) -> None:
        card.check_alive()
        super().__init__(info)
        self.card = card
        self._pinned: dict[int, memory.Bytes] = {}

    def allocate(self, nbytes: int) -> Buffer:
        self.card.check_alive()
        return Buffer(handle=memory.Allocation(self.card, nbytes))

    def free(self, buffer: Buffer) -> None:
        memory.check_range(self.card, buffer, 0, 0)
        buffer.handle.free()

    def allocate_pinned(self, nbytes: int) -> Buffer:
        self.card.check_alive()
        data = memory.poisoned(nbytes)
        address = data.ctypes.data
        self._pinned[address] = data
        return Buffer(handle=address, address=address)

    def free_pinned(self, buffer: Buffer) -> None:
        if self._pinned.pop(buffer.handle, None) is None:
            raise BackendError(f"{buffer} is not pinned memory of {self.info}.")

    def synchronize(self) -> None:
        self.card.check_alive()

    def create_stream(self, priority: int) -> SimStream:
        """Create a stream. Its priority is checked, but the host's scheduler runs its work."""
        self.card.check_alive()
        if not PRIORITIES.greatest <= priority <= PRIORITIES.least:
            raise BackendError(f"The priority {priority} is outside {PRIORITIES}.")
        return SimStream(worker.Worker(self.card), owned=True)

    def stream_handle(self, stream: object) -> int:
        return self._worker(stream).handle

    def borrow_stream(self, handle: int) -> NativeStream:
        return SimStream(self._worker(handle), owned=False)

    def _worker(self, handle: object) -> worker.Worker:
        found = worker.find(handle)
        if found is None or found.card is not self.card:
            raise ArgumentError(f"{handle!r} is not the handle of an open stream of {self.info}.")
        return found
