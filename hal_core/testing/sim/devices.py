"""The simulated cards, and which of them this process sees."""

from __future__ import annotations

import os
import threading
from dataclasses import replace
from typing import Any

from hal_core.contract import (
    BackendUnavailableError,
    DeviceInfo,
    DeviceLostError,
    DeviceUsage,
    OutOfMemoryError,
    PriorityRange,
)
from hal_core.contract.sizes import format_size

BACKEND = "sim"
COUNT_VARIABLE = "HAL_SIM_DEVICES"
VISIBILITY_VARIABLE = "HAL_SIM_VISIBLE_DEVICES"
MOST_DEVICES = 256
DEFAULT_MEMORY = 4 << 30
COMPUTE_UNITS = 8
CORES = 1024
# The default lies strictly inside, so code that mistakes it for either end shows up.
PRIORITIES = PriorityRange(least=2, greatest=-3, default=0)


class Card:
    """The state of one simulated device in this process."""

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.capacity = memory
        self.allocated = 0
        self.lost = False
        self.load: dict[str, Any] = {}
        """Fields of DeviceUsage that a test has set."""
        self._lock = threading.RLock()

    def usage(self) -> DeviceUsage:
        """Return its load: idle, but for this process's memory and what a test has set."""
        free = max(self.capacity - self.allocated, 0)
        return replace(DeviceUsage(free_memory=free, utilization=0.0, processes=()), **self.load)

    def check_alive(self) -> None:
        """Raise if a test has killed the context."""
        if self.lost:
            raise DeviceLostError("The simulated device was lost, as the test asked.")

    def reserve(self, nbytes: int) -> None:
        """Count `nbytes` as taken, if there is room."""
        with self._lock:
            if self.allocated + nbytes > self.capacity:
                raise OutOfMemoryError(
                    f"The simulated device has no room for {format_size(nbytes)}: "
                    f"{format_size(self.allocated)} of {format_size(self.capacity)} is taken."
                )
            self.allocated += nbytes

    def give_back(self, nbytes: int) -> None:
        """Undo `reserve`."""
        with self._lock:
            self.allocated -= nbytes


cards: dict[str, Card] = {}
"""By UUID. The fixture swaps in fresh ones."""


def card(uuid: str) -> Card:
    """Return the card of an enumerated device."""
    return cards.setdefault(uuid, Card())


def card_uuid(slot: int) -> str:
    """Return the UUID of the card in this slot, which is the same in every process."""
    return f"SIM-00000000-0000-4000-8000-{slot:012x}"


def enumerate_devices() -> list[DeviceInfo]:
    """List the visible cards."""
    return [
        DeviceInfo(
            backend=BACKEND,
            index=index,
            uuid=card_uuid(slot),
            name="Simulated accelerator",
            capability=(1, 0),
            compute_units=COMPUTE_UNITS,
            cores=CORES,
            clock_mhz=1000,
            total_memory=card(card_uuid(slot)).capacity,
            visibility_token=str(slot),
        )
        for index, slot in enumerate(_visible_slots(_count()))
    ]


def _count() -> int:
    setting = os.environ.get(COUNT_VARIABLE, "0").strip() or "0"
    if not (setting.isdecimal() and len(setting) < 9 and int(setting) <= MOST_DEVICES):
        raise BackendUnavailableError(
            f"{COUNT_VARIABLE} is {setting!r}, but must be a number from 0 to {MOST_DEVICES}",
            fix=f"Set {COUNT_VARIABLE}=2, say, or unset it.",
            hardware_present=True,  # devices were asked for, so a lease must not give the CPU
        )
    return int(setting)


def _visible_slots(count: int) -> list[int]:
    """Read a list of slots or UUIDs, which ends at its first bad or repeated entry."""
    setting = os.environ.get(VISIBILITY_VARIABLE)
    if setting is None:
        return list(range(count))
    names = {name: slot for slot in range(count) for name in (str(slot), card_uuid(slot).lower())}
    visible: list[int] = []
    for token in setting.lower().split(","):
        slot = names.get(token.strip())
        if slot is None or slot in visible:
            break
        visible.append(slot)
    return visible
