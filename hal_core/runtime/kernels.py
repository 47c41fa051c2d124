"""Users' own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core.contract import (
    ArgumentError,
    BoundedCache,
    LaunchConfig,
    NativeKernel,
)
from hal_core.runtime.event import Event
from hal_core.runtime.interchange import as_tensor
from hal_core.runtime.lane import Step
from hal_core.runtime.launching import illegality
from hal_core.runtime.tensor import Tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device
    from hal_core.runtime.stream import Stream

_NUMBERS = (int, float, np.generic)


class Kernel:
    """A loaded kernel, from `Device.kernel`."""

    def __init__(self, device: Device, name: str, native: NativeKernel) -> None:
        self.device = device
        self.name = name
        self._native = native
        self._entry = f"{device.info.backend}:kernel"
        self._sized: BoundedCache[int, LaunchConfig] = BoundedCache(64)
        self._legal: BoundedCache[int, LaunchConfig] = BoundedCache(64)
        """By their ids, the configurations that were found to be within the device's limits."""

    def __call__(
        self,
        *args: Any,
        items: int | None = None,
        config: LaunchConfig | None = None,
        reads: Sequence[Any] = (),
        stream: Stream | None = None,
    ) -> Event:
        """Queue one launch, sized for `items` or by `config`.

        A tensor is passed as the address of its first element, and counts as written unless
        `reads` lists it. Other arguments are numbers.
        """
        stream = self.device._stream_or_current(stream)
        launch = self._configure(items, config)
        listed = reads if isinstance(reads, list | tuple | set | frozenset) else (reads,)
        only_read = set(map(id, listed))
        if not only_read.issubset(map(id, args)):
            raise ArgumentError(f"{self.name}: `reads` lists something that is not an argument.")
        values: list[Any] = []
        used, written = [], []
        for place, arg in enumerate(args):
            if isinstance(arg, _NUMBERS):
                values.append(arg)
                continue
            writes = id(arg) not in only_read
            tensor = arg
            if type(arg) is not Tensor or arg._layout.device is not self.device or arg._readonly:
                tensor = self._operand(arg, place, stream, writes)
            values.append(tensor._buffer)
            used.append(tensor)
            if writes:
                written.append(tensor)
        native = self._native
        with self.device._open().active():
            try:
                native.check(launch, values)
            except ArgumentError:
                self._sized.clear()  # The limits may have shrunk since it was sized.
                launch = self._configure(items, config)
                native.check(launch, values)
        if not launch.items_per_worker:
            return Event(self.device, [])
        step = Step(self.name, self._entry, lambda s, buffers, _: native.launch(s, launch, buffers))
        return stream._submit(step, values, used, written)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.device}>"

    def _operand(self, arg: Any, place: int, stream: Stream, written: bool) -> Tensor:
        what = f"{self.name}: argument {place}"
        tensor = as_tensor(arg, what, stream, written=written)
        if tensor.device is not self.device:
            raise ArgumentError(f"{what} is on {tensor.device}, but the kernel on {self.device}.")
        if written and tensor.readonly:
            raise ArgumentError(f"{what} is read-only. List it in `reads` if it is only read.")
        return tensor

    def _configure(self, items: int | None, config: LaunchConfig | None) -> LaunchConfig:
        if (items is None) == (config is None):
            raise ArgumentError(f"{self.name}: give either `items` or `config`.")
        launcher = self.device._open().launcher
        if items is not None:
            known = self._sized.get(items) if type(items) is int else None
            if known is None:
                known = launcher.launch_config(items, self._native, False)
                self._sized.put(int(items), known)
            return known
        if not isinstance(config, LaunchConfig):
            raise ArgumentError(f"{self.name}: the config is {config!r}, not a LaunchConfig.")
        if id(config) not in self._legal:
            fault = illegality(config, launcher.limits())
            if fault:
                raise ArgumentError(f"{self.name}: {fault} on {self.device}. Use `launch_config`.")
            self._legal.put(id(config), config)
        return config
