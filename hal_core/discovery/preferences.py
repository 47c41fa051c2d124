"""What this process has said that "auto" should mean."""

from __future__ import annotations

import weakref

from hal_core.contract import DeviceInfo
from hal_core.discovery.registry import Registry, registry


class Preferences:
    """Written by the selection of devices, and read when one is looked up."""

    def __init__(self) -> None:
        self.selected: DeviceInfo | None = None
        """What `select_device` chose."""
        self.leases: dict[object, list[DeviceInfo]] = {}

    @property
    def leased(self) -> list[DeviceInfo]:
        """The devices that this process has leased, oldest first."""
        return [info for infos in self.leases.copy().values() for info in infos]


_preferences: weakref.WeakKeyDictionary[Registry, Preferences] = weakref.WeakKeyDictionary()


def preferences() -> Preferences:
    """Return those among the devices of the plugins in force."""
    return _preferences.setdefault(registry(), Preferences())
