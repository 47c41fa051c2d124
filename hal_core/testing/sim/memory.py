"""Device memory that the host cannot address, and that notices misuse."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import BackendError, Buffer, OutOfMemoryError
from hal_core.contract.sizes import format_size
from hal_core.testing.sim.devices import Card

Bytes: TypeAlias = NDArray[np.uint8]

ALIGNMENT = 256
POISON = 0xFF
"""Fresh memory reads as NaN in every floating-point type, and as -1 in the signed ones."""


def poisoned(nbytes: int) -> Bytes:
    """Return aligned host memory that nobody could mistake for zeros."""
    try:
        padded = np.full(nbytes + ALIGNMENT, POISON, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"The host has no room to simulate {format_size(nbytes)}.") from None
    start = -padded.ctypes.data % ALIGNMENT
    return padded[start : start + nbytes]


class Allocation:
    """The opaque handle of a Buffer."""

    __slots__ = ("_data", "card", "nbytes")

    def __init__(self, card: Card, nbytes: int) -> None:
        card.reserve(nbytes)
        try:
            self._data: Bytes | None = poisoned(nbytes)
        except BaseException:
            card.give_back(nbytes)
            raise
        self.card = card
        self.nbytes = nbytes

    @property
    def data(self) -> Bytes:
        """Its bytes. Work asks when it runs, not when it is queued, to catch an early free."""
        data = self._data
        if data is None:
            raise BackendError("Simulated memory was used after it had been freed.")
        return data

    def free(self) -> None:
        """Give the memory back to its card."""
        if self._data is None:
            raise BackendError("Simulated memory was freed twice.")
        self._data = None
        self.card.give_back(self.nbytes)


def check_range(card: Card, buffer: Buffer, start: int, stop: int) -> None:
    """Raise unless the bytes from `start` to `stop`, counted from `buffer`, are this card's."""
    allocation = buffer.handle
    if not isinstance(allocation, Allocation) or allocation.card is not card:
        raise BackendError(f"{buffer} is not memory of this simulated device.")
    start, stop = buffer.offset + start, buffer.offset + stop
    if not 0 <= start <= stop <= allocation.nbytes:
        raise BackendError(
            f"Bytes {start} to {stop} lie outside an allocation of {allocation.nbytes} bytes."
        )


def bytes_at(buffer: Buffer, nbytes: int | None = None) -> Bytes:
    """Return a view of `nbytes`, or of the rest of the allocation."""
    data: Bytes = buffer.handle.data
    return data[buffer.offset : None if nbytes is None else buffer.offset + nbytes]
