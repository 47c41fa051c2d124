"""Users' kernels, and the sizing of their launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hal_core.contract._rounding import ceil_div as ceil_div, pad_down as pad_down, pad_up as pad_up
from hal_core.contract.streams import NativeStream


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
