"""Users' kernels, and the sizing of their launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hal_core.contract.errors import ArgumentError
from hal_core.contract.streams import NativeStream


def ceil_div(value: int, divisor: int) -> int:
    """Divide, rounding up.

    Args:
        value: Any integer.
        divisor: An integer from 1.

    Returns:
        The least integer that is not below `value / divisor`.

    Raises:
        ArgumentError: `divisor` is below 1.
    """
    return -(-value // _positive(divisor))


def pad_up(value: int, multiple: int) -> int:
    """Round up to a multiple.

    Args:
        value: Any integer.
        multiple: An integer from 1.

    Returns:
        The least multiple that is not below `value`.

    Raises:
        ArgumentError: `multiple` is below 1.
    """
    return ceil_div(value, multiple) * multiple


def pad_down(value: int, multiple: int) -> int:
    """Round down to a multiple.

    Args:
        value: Any integer.
        multiple: An integer from 1.

    Returns:
        The greatest multiple that is not above `value`.

    Raises:
        ArgumentError: `multiple` is below 1.
    """
    return value // _positive(multiple) * multiple


def _positive(divisor: int) -> int:
    if divisor <= 0:
        raise ArgumentError(f"The divisor is {divisor}, but must be at least 1.")
    return divisor


@dataclass(frozen=True, kw_only=True)
class LaunchLimits:
    """What a launch may ask of a device.

    Attributes:
        max_grid: The most blocks along each of three axes.
        max_block: The most workers along each axis of a block.
        max_block_workers: The greatest product of a block's three sizes.
        alignment: In bytes: what the device's widest accesses need.
        max_cooperative_workers: The most workers that are sure to run at the same time.
        extra: Limits that only this vendor has.
    """

    max_grid: tuple[int, int, int]
    max_block: tuple[int, int, int]
    max_block_workers: int
    alignment: int
    max_cooperative_workers: int
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """The size of one launch: `workers * items_per_worker` is at least the number of items.

    Worker `i` takes either the run that starts at `i * items_per_worker` or every `workers`-th
    item from `i`, and stops at the number of items.

    Attributes:
        grid: The blocks along each of three axes.
        block: The workers along each axis of a block.
        items_per_worker: With 0 nothing is launched.
        cooperative: All workers run at the same time, so they may wait for each other.
        extra: Settings that only this vendor has.
    """

    grid: tuple[int, int, int]
    block: tuple[int, int, int] = (1, 1, 1)
    items_per_worker: int = 1
    cooperative: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def workers(self) -> int:
        """The product of the grid's and the block's sizes."""
        grid, block = self.grid, self.block
        return grid[0] * grid[1] * grid[2] * block[0] * block[1] * block[2]


class NativeKernel(ABC):
    """A loaded kernel. The core keeps it alive until its launches have ended."""

    def check(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        """Raise ArgumentError if this kernel cannot take these. Called before `launch`.

        The core checks a configuration against the device's `LaunchLimits` at its first use only,
        so check here those limits that can shrink.
        """
        return None

    @abstractmethod
    def launch(self, stream: NativeStream, config: LaunchConfig, args: Sequence[Any]) -> None:
        """Queue one launch. An argument is a Buffer, a NumPy scalar, an int or a float."""


@dataclass(frozen=True, kw_only=True)
class LaunchRequest:
    """Work to be sized."""

    items: int
    """From 1 to 2**63 - 1."""
    kernel: NativeKernel | None = None
    cooperative: bool = False
