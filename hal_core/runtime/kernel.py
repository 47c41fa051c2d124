"""Users' own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hal_core import contract
from hal_core.contract import ArgumentError, BoundedCache
from hal_core.contract._recovery import recovering
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.launching import Launcher, illegality
from hal_core.runtime.engine.queue import Step
from hal_core.runtime.interop.importing import as_view
from hal_core.runtime.stream import Event, Stream, stream_state
from hal_core.runtime.streams.state import StreamState, stream_for
from hal_core.runtime.streams.tracing import forbid_during_trace
from hal_core.runtime.tensors.tensor import Tensor, view_of
from hal_core.runtime.tensors.view import View

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

_NUMBERS = (int, float, np.generic)


@recovering
class Kernel:
    """A loaded kernel, from `Device.kernel`. A call launches it.

    Attributes:
        device: Where it runs.
        name: The function's name.
    """

    def __init__(self, device: Device, state: DeviceState, code: object, name: str) -> None:
        self.device = device
        self.name = name
        self._state = state
        self._launcher = Launcher(state)
        self._native = self._launcher.load_kernel(code, name)
        self._entry = f"{device.info.backend}:kernel"
        self._sized: BoundedCache[int, contract.LaunchConfig] = BoundedCache(64)
        self._legal: BoundedCache[int, contract.LaunchConfig] = BoundedCache(64)
        """By their ids, the configurations that were found to be within the device's limits."""

    def __call__(
        self,
        *args: Any,
        items: int | None = None,
        config: contract.LaunchConfig | None = None,
        reads: Sequence[Any] = (),
        stream: Stream | None = None,
    ) -> Event:
        """Queue one launch. Give either `items` or `config`.

        Args:
            *args: Numbers, and tensors, which arrive as the address of their first element.
            items: How many pieces of work to size the launch for.
            config: The launch's size, as from `Device.launch_config`.
            reads: The tensors among `args` that it only reads. The others count as written.
            stream: By default the device's current stream.

        Returns:
            The event of its end.

        Raises:
            ArgumentError: The arguments do not fit the kernel, or the launch is not legal.
        """
        forbid_during_trace("A kernel of your own")
        state = stream_for(self._state, stream_state(stream))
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
            view = view_of(arg) if type(arg) is Tensor else None
            if view is None or view.layout.device is not self._state or view.readonly:
                view = self._operand(arg, place, state, writes)
            values.append(view.buffer)
            used.append(view)
            if writes:
                written.append(view)
        native = self._native
        with self._state.active():
            try:
                native.check(launch, values)
            except ArgumentError:
                self._sized.clear()  # The limits may have shrunk since it was sized.
                launch = self._configure(items, config)
                native.check(launch, values)
        if not launch.items_per_worker:
            return Event(self._state, [])
        step = Step(self.name, self._entry, lambda s, buffers, _: native.launch(s, launch, buffers))
        return Event(self._state, state.submit(step, values, used, written))

    def __repr__(self) -> str:
        return f"<Kernel {self.name} on {self.device}>"

    def _operand(self, arg: Any, place: int, stream: StreamState, written: bool) -> View:
        what = f"{self.name}: argument {place}"
        view = as_view(arg, what, stream, written=written)
        if view.layout.device is not self._state:
            raise ArgumentError(
                f"{what} is on {view.layout.device}, but the kernel on {self.device}."
            )
        if written and view.readonly:
            raise ArgumentError(f"{what} is read-only. List it in `reads` if it is only read.")
        return view

    def _configure(
        self, items: int | None, config: contract.LaunchConfig | None
    ) -> contract.LaunchConfig:
        if (items is None) == (config is None):
            raise ArgumentError(f"{self.name}: give either `items` or `config`.")
        if items is not None:
            known = self._sized.get(items) if type(items) is int else None
            if known is None:
                known = self._launcher.launch_config(items, self._native, False)
                self._sized.put(int(items), known)
            return known
        known = self._legal.get(id(config))
        if known is None:
            if not isinstance(config, contract.LaunchConfig):
                raise ArgumentError(f"{self.name}: the config is {config!r}, not a LaunchConfig.")
            fault = illegality(config, self._launcher.limits())
            if fault:
                raise ArgumentError(f"{self.name}: {fault} on {self.device}. Use `launch_config`.")
            known = self._legal.put(id(config), config)
        return known


def native_kernel(kernel: Kernel, device: Device) -> contract.NativeKernel:
    """Return the plugin's side of a kernel that must be this device's."""
    if not (isinstance(kernel, Kernel) and kernel.device is device):
        raise ArgumentError(f"launch_config: {kernel!r} is not a kernel of {device}.")
    return kernel._native
