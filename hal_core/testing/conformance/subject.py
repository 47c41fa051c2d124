"""The device under test, as one check sees it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

import hal_core as hal
from hal_core.contract import Activation, DeviceContext, DeviceInfo, DeviceNotFoundError, Validity
from hal_core.contract.operations._epilogue import version_with
from hal_core.discovery.lookup import find_device
from hal_core.discovery.registry import registry
from hal_core.runtime.device import device_state

if TYPE_CHECKING:
    from hal_core import Device

_PATIENCE_SECONDS = 60.0
_THOROUGH_FACTOR = 8

_Choice = TypeVar("_Choice")


def usable_device(spec: object) -> DeviceInfo:
    """Find the device without opening it; an absent or invalid one is an error."""
    info = find_device(spec)
    if info.validity is not Validity.VALID:
        raise DeviceNotFoundError(f"{info} cannot be checked: its validity is {info.validity}.")
    return info


class Subject:
    """A device, the depth to check it to, and random numbers that depend on the check alone."""

    def __init__(self, device: object, check: str, *, thorough: bool, seed: int) -> None:
        self.info = usable_device(device)
        self.plugin = registry().owner(self.info)
        self.thorough = thorough
        self.patience = _PATIENCE_SECONDS * (_THOROUGH_FACTOR if thorough else 1)
        """The seconds that any one wait may take before the backend is said to hang."""
        self.random = np.random.default_rng([seed, zlib.crc32(check.encode())])

    @cached_property
    def device(self) -> Device:
        """The device as users have it."""
        return hal.device(self.info)

    @cached_property
    def context(self) -> DeviceContext:
        """The device as its plugin has it."""
        return device_state(self.device).context

    @property
    def activations(self) -> list[Activation]:
        """Those that its plugin's contract has."""
        return [one for one in Activation if version_with(one) <= self.plugin.info.contract_version]

    def rounds(self, quick: int = 1) -> range:
        """Count to `quick`, or to several times that at the thorough depth."""
        return range(quick * (_THOROUGH_FACTOR if self.thorough else 1))

    def pick(self, choices: Sequence[_Choice]) -> _Choice:
        """Draw one of the choices."""
        return choices[self.between(0, len(choices) - 1)]

    def between(self, least: int, most: int) -> int:
        """Draw an integer, both ends included."""
        return int(self.random.integers(least, most + 1))

    def chance(self, probability: float = 0.5) -> bool:
        """Draw True with this probability."""
        return bool(self.random.random() < probability)
