"""Users' kernels, which here are Python callables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hal_core.contract import (
    ArgumentError,
    Buffer,
    LaunchConfig,
    LaunchLimits,
    NativeKernel,
    NativeStream,
)
from hal_core.testing.sim.devices import CORES
from hal_core.testing.sim.memory import bytes_at, check_range
from hal_core.testing.sim.streams import SimStream

LIMITS = LaunchLimits(
    max_grid=(65535, 65535, 65535),
    max_block=(256, 256, 64),
    max_block_workers=256,
    alignment=16,
    max_cooperative_workers=CORES,
)


class SimKernel(NativeKernel):
    """Calls `function(config, *args)` once a launch, on the stream's thread.

    A tensor arrives as a uint8 array that starts at its first element.
    """

    def __init__(self, function: object, name: str) -> None:
        if not callable(function):
            raise ArgumentError(
                f"The code of kernel {name!r} is a {type(function).__name__}, but a simulated "
                "device takes a Python callable: function(config, *args)."
            )
        self._function = function

    def launch(self, stream: NativeStream, config: LaunchConfig, args: Sequence[Any]) -> None:
        assert isinstance(stream, SimStream)
        for argument in args:
            if isinstance(argument, Buffer):
                check_range(stream.card, argument, 0, 0)
        stream.worker.submit(self._call, config, tuple(args))

    def _call(self, config: LaunchConfig, args: Sequence[Any]) -> None:
        self._function(config, *(bytes_at(a) if isinstance(a, Buffer) else a for a in args))
