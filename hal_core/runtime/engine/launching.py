"""Loading kernels and sizing their launches, through a device's plugin."""

from __future__ import annotations

import math
from dataclasses import replace

from hal_core import contract
from hal_core.contract import ArgumentError, PluginError, UnsupportedError, ceil_div
from hal_core.contract._arguments import as_integer
from hal_core.runtime.engine.device_state import DeviceState

_USUAL_BLOCK = 256


class Launcher:
    """Serves users' kernels, and the entries that one plugin brings for another's device."""

    def __init__(self, device: DeviceState) -> None:
        self._device = device

    def load_kernel(self, code: object, name: str) -> contract.NativeKernel:
        """Load a kernel from the vendor's own form of code."""
        if not isinstance(name, str) or not name or "\0" in name:
            raise ArgumentError(f"kernel: the name is {name!r}, but must be that of a function.")
        device = self._device
        with device.active():
            native = device.plugin.load_kernel(device.context, code, name)
        if native is None:
            raise UnsupportedError(f"The backend of {device.info} cannot load kernels.")
        return native

    def limits(self) -> contract.LaunchLimits:
        """Read the device's limits."""
        device = self._device
        with device.active():
            limits = device.plugin.launch_limits(device.context)
        if limits is None:
            raise UnsupportedError(f"The backend of {device.info} launches no kernels.")
        return limits

    def launch_config(
        self, items: int, kernel: contract.NativeKernel | None, cooperative: bool
    ) -> contract.LaunchConfig:
        """Have the plugin size a launch, or size it from the limits, and check the result."""
        items = as_integer(items, "launch_config: the number of items")
        if not 0 <= items < 2**63:
            raise ArgumentError(f"launch_config: {items} items; there must be 0 to 2**63 - 1.")
        device, limits = self._device, self.limits()
        request = contract.LaunchRequest(
            items=max(items, 1), kernel=kernel, cooperative=bool(cooperative)
        )
        with device.active():
            config = device.plugin.launch_config(device.context, request)
        config = config or _size_from_limits(request, limits)
        if config.cooperative != request.cooperative:
            config = replace(config, cooperative=request.cooperative)
        fault = illegality(config, limits)
        if not fault and config.workers * config.items_per_worker < items:
            fault = "it leaves items uncovered"
        if fault:
            name = device.plugin.name
            raise PluginError(f"Plugin {name} sized {items} items as {config}: {fault}.")
        return config if items else replace(config, items_per_worker=0)


def _size_from_limits(
    request: contract.LaunchRequest, limits: contract.LaunchLimits
) -> contract.LaunchConfig:
    most_workers = limits.max_cooperative_workers if request.cooperative else request.items
    block = min(_USUAL_BLOCK, limits.max_block[0], limits.max_block_workers, most_workers)
    blocks = min(ceil_div(request.items, block), limits.max_grid[0])
    if request.cooperative:
        blocks = min(blocks, most_workers // block)
    return contract.LaunchConfig(
        grid=(blocks, 1, 1),
        block=(block, 1, 1),
        items_per_worker=ceil_div(request.items, blocks * block),
    )


def illegality(config: contract.LaunchConfig, limits: contract.LaunchLimits) -> str | None:
    """Say what is wrong with a configuration, if anything."""
    for name, sizes, most in (
        ("grid", config.grid, limits.max_grid),
        ("block", config.block, limits.max_block),
    ):
        triple = isinstance(sizes, tuple) and [type(size) for size in sizes] == [int] * 3
        if not triple or any(not 1 <= n <= top for n, top in zip(sizes, most, strict=True)):
            return f"the {name} is {sizes!r}, but must be three integers from 1 to {most}"
    if math.prod(config.block) > limits.max_block_workers:
        return f"the block {config.block} has more than {limits.max_block_workers} workers"
    if config.cooperative and config.workers > limits.max_cooperative_workers:
        return f"at most {limits.max_cooperative_workers} workers can cooperate"
    if type(config.items_per_worker) is not int or not 0 <= config.items_per_worker < 2**63:
        return f"items_per_worker is {config.items_per_worker!r}, but must be an integer from 0"
    return None
