"""An open device, and its memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, final

from hal_core.contract.errors import UnsupportedError

if TYPE_CHECKING:
    from hal_core.contract.devices import DeviceInfo
    from hal_core.contract.launch import LaunchConfig, NativeKernel
    from hal_core.contract.streams import NativeStream


class Buffer:
    """A place in memory: the plugin's handle for an allocation, and a byte offset into it.

    `address` is that of the place itself (the offset is included), or None where the vendor has
    no addresses. `owner` only keeps borrowed memory alive. A buffer never changes.
    """

    __slots__ = ("address", "handle", "offset", "owner")

    def __init__(
        self, *, handle: Any, offset: int = 0, address: int | None = None, owner: object = None
    ) -> None:
        self.handle = handle
        self.offset = offset
        self.address = address
        self.owner = owner

    def at(self, offset: int) -> Buffer:
        """Return the place `offset` bytes further on."""
        address = None if self.address is None else self.address + offset
        return Buffer(
            handle=self.handle, offset=self.offset + offset, address=address, owner=self.owner
        )

    def __repr__(self) -> str:
        return f"Buffer(handle={self.handle!r}, offset={self.offset}, address={self.address})"


class KernelServices(Protocol):
    """The core's side of `DeviceContext.load_kernel` and `launch_config`."""

    def load_kernel(self, code: object, name: str) -> NativeKernel: ...

    def launch_config(
        self, items: int, kernel: NativeKernel | None, cooperative: bool
    ) -> LaunchConfig: ...


class DeviceContext(ABC):
    """An open device. There is one for each device and process, and it is never closed.

    Any thread may call it. The core brackets every call to a context, to its streams, events,
    kernels and entries, and to the hooks that receive it, with `activate` and `restore`.
    """

    alignment: int = 256
    """Every allocation starts at a multiple of this power of two."""
    host_accessible: bool = False
    """Addresses are ordinary host memory, which the core may read and write by itself."""
    survives_fork: bool = False
    """A forked child may go on using this context and its memory, with new streams."""

    _services: KernelServices  # Set by the core when it opens the device.

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self._discarded: deque[tuple[Callable[[Any], object], Any]] = deque()

    def activate(self) -> object:
        """Make this device current in the calling thread; called often, so keep it cheap.

        Return None if there is nothing to undo, else a token for `restore`.
        """
        return None

    def restore(self, token: Any) -> None:
        """Give the thread back the device that it had before `activate` returned `token`."""
        return None

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Take `nbytes` (> 0) from the driver, or raise OutOfMemoryError.

        The core pools allocations, but never splits one between tensors that it orders apart.
        """

    @abstractmethod
    def free(self, buffer: Buffer) -> None:
        """Give back what `allocate` returned. No work of the core's still uses it."""

    def allocate_pinned(self, nbytes: int) -> Buffer | None:
        """Take addressed host memory that copies asynchronously; None if there is no such kind."""
        return None

    def free_pinned(self, buffer: Buffer) -> None:
        """Give back what `allocate_pinned` returned."""
        return None

    def wrap(self, address: int, nbytes: int) -> Buffer:
        """Describe memory that another library owns.

        Raise ArgumentError if the range can be seen not to be this device's.
        """
        raise UnsupportedError(f"{self.info} cannot use memory that another library owns.")

    def synchronize(self) -> None:
        """Wait for work that other libraries queued on this device, with the GIL released."""
        return None

    @final
    def discard(self, destroy: Callable[[Any], object], handle: object) -> None:
        """Put `destroy(handle)` off until `release_discarded`.

        It is for finalisers, which may run in any thread, in a forked child or at exit.
        """
        self._discarded.append((destroy, handle))

    @final
    def release_discarded(self) -> None:
        """Destroy what finalisers have left. Call it wherever the vendor's library is safe."""
        while True:
            try:
                destroy, handle = self._discarded.popleft()
            except IndexError:
                return
            destroy(handle)

    @final
    def load_kernel(self, code: object, name: str) -> NativeKernel:
        """Load a kernel through this device's own plugin, for another plugin's entry."""
        return self._services.load_kernel(code, name)

    @final
    def launch_config(
        self, items: int, *, kernel: NativeKernel | None = None, cooperative: bool = False
    ) -> LaunchConfig:
        """Size a launch of such a kernel, as `Device.launch_config` does."""
        return self._services.launch_config(items, kernel, cooperative)

    def default_stream(self) -> NativeStream | None:
        """Return the vendor's own default stream; with None the core creates one."""
        return None

    def stream_handle(self, stream: object) -> int:
        """Return the native handle of another library's stream, or raise ArgumentError."""
        raise UnsupportedError(f"{self.info} cannot borrow another library's streams.")

    def borrow_stream(self, handle: int) -> NativeStream:
        """Wrap a handle from `stream_handle`. Closing the result leaves the stream itself alive."""
        raise UnsupportedError(f"{self.info} cannot borrow another library's streams.")

    def dlpack_stream_handle(self, stream: int | None) -> int | None:
        """Turn the `stream` (never -1) of a consumer's `__dlpack__` call into a native handle.

        With None the host waits for the tensor instead. Raise ArgumentError for a forbidden value.
        """
        return None
