"""A card's load, from CNDev."""

from __future__ import annotations

from hal_core.contract import DeviceInfo, DeviceUsage, ProcessInfo
from hal_mlu.bindings import cndev


def measure(info: DeviceInfo) -> DeviceUsage:
    """Return the load of the card with this UUID."""
    card = next((card for card in cndev.cards() if card.uuid() == info.uuid), None)
    if card is None:
        return DeviceUsage()
    memory, users = card.memory(), card.processes()
    percent = card.number("cndevGetDeviceUtilizationInfo")
    processes = [ProcessInfo(pid=pid, memory=nbytes) for pid, nbytes in users or ()]
    return DeviceUsage(
        free_memory=memory[0] - memory[1] if memory else None,
        utilization=percent / 100 if percent is not None and 0 <= percent <= 100 else None,
        processes=None if users is None else tuple(processes),
    )
