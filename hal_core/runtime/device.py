"""A device, which makes the other objects."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hal_core.contract import (
    ArgumentError,
    BoundedCache,
    DeviceInfo,
    DeviceUsage,
    LaunchConfig,
    LaunchLimits,
    NativeStream,
    PriorityRange,
)
from hal_core.discovery import lookup
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import DLPACK_CPU, Registry, registry
from hal_core.runtime import foreign, host, host_copies, process, transfer
from hal_core.runtime.capturing import forbid_during_capture
from hal_core.runtime.dtypes import as_dtype
from hal_core.runtime.event import deadline_after, wait_for_lanes
from hal_core.runtime.kernels import Kernel
from hal_core.runtime.layout import as_flag, as_shape, dense_layout
from hal_core.runtime.opened import OpenDevice
from hal_core.runtime.ordering import ORDER
from hal_core.runtime.pool import lift_quarantine
from hal_core.runtime.stream import LaneGroup, Stream
from hal_core.runtime.stream_settings import StreamKind, resolve_kind, resolve_priority
from hal_core.runtime.tensor import Tensor, new_tensor

_DLPACK_CUDA = 2


@dataclass(frozen=True, kw_only=True)
class MemoryStats:
    """The bytes that this process holds through hal on one device."""

    in_use: int
    """By tensors, graphs and workspaces."""
    cached: int
    """Kept for reuse; `empty_cache` gives it back."""
    reserved: int
    """Taken from the driver: the sum of those two."""
    peak_in_use: int
    peak_reserved: int
    workspace: int
    """The streams' share of `in_use`."""
    pinned: int
    """Pinned host memory, in use or cached."""


class Device:
    """One device, from `hal.device` or `hal.devices`. Its context is made at its first use."""

    def __init__(self, info: DeviceInfo, plugin: Plugin) -> None:
        self.info = info
        self._plugin = plugin
        self._opened: OpenDevice | None = None
        self._default_stream: Stream | None = None
        self._own_stream: Stream | None = None
        self._borrowed: BoundedCache[int, LaneGroup] = BoundedCache(64)
        self._current: ContextVar[tuple[Stream, Any] | None] = ContextVar(str(info), default=None)
        """The innermost `with stream:`, and what was current before it."""
        self._is_host = plugin.info.dlpack_device_type == DLPACK_CPU
        self._speaks_cuda_protocols = plugin.info.dlpack_device_type == _DLPACK_CUDA

    def __str__(self) -> str:
        return str(self.info)

    def __repr__(self) -> str:
        return f"<Device {self.info}: {self.info.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.info.uuid,)

    def usage(self) -> DeviceUsage:
        """Measure its load now. What is unknown is None."""
        return self._plugin.usage(self.info)

    @property
    def libraries(self) -> dict[str, str | None]:
        """The versions of its vendor libraries; None for one that is absent."""
        return {library.name: library.version for library in self._plugin.libraries()}

    @property
    def priority_range(self) -> PriorityRange:
        """Its stream priorities. A smaller number is more urgent."""
        return self._open().priority_range

    @property
    def default_stream(self) -> Stream:
        """The vendor's own default stream. On the CPU it runs work in the calling thread."""
        if self._default_stream is None:
            opened = self._open()
            priority = opened.priority_range.default

            def create() -> NativeStream:
                with opened.active():
                    return opened.context.default_stream() or opened.create_stream(priority)

            with process.SETUP:
                self._default_stream = self._default_stream or Stream(
                    self, LaneGroup(opened, create, shared=True), priority, StreamKind.IN_ORDER
                )
        return self._default_stream

    @property
    def current_stream(self) -> Stream:
        """The stream of the innermost `with stream:` in this thread or task, else the default."""
        return self._stream_or_current(None)

    def stream(
        self, *, priority: str | int = "default", kind: str = "default", profiling: bool = False
    ) -> Stream:
        """Create an asynchronous stream."""
        resolved_kind = resolve_kind(kind)
        opened = self._open()
        number = resolve_priority(priority, opened.priority_range, self)
        opened.close_dropped_lanes()
        create = functools.partial(opened.create_stream, number)
        return Stream(
            self,
            LaneGroup(opened, create, profiling=as_flag(profiling, "profiling")),
            number,
            resolved_kind,
        )

    def borrow_stream(self, obj: object) -> Stream:
        """Use another library's stream, or a native handle that the caller keeps valid."""
        if isinstance(obj, Stream):
            return self._stream_or_current(obj)
        opened = self._open()
        with opened.active():
            handle = opened.context.stream_handle(obj)
        if handle == self.default_stream.handle:
            return self.default_stream
        group = self._borrowed.get(handle)
        if group is None:

            def create(owner: object = obj) -> NativeStream:  # Holding it keeps the handle valid.
                with opened.active():
                    return opened.context.borrow_stream(handle)

            opened.close_dropped_lanes()
            group = self._borrowed.put(handle, LaneGroup(opened, create, shared=True))
        priority = group.lanes[0].native.priority
        priority = opened.priority_range.default if priority is None else priority
        return Stream(self, group, priority, StreamKind.IN_ORDER)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for every stream. Without a time-out, wait for other libraries' work too."""
        deadline = deadline_after(timeout)
        forbid_during_capture("Waiting for a device")
        opened = self._open()
        wait_for_lanes(opened, opened.all_lanes(), deadline)
        if deadline is None:
            lift_quarantine(opened, [opened.pool, opened.pinned_pool])
        opened.close_dropped_lanes()

    def tensor(self, array: Any, dtype: Any = None, *, stream: Stream | None = None) -> Tensor:
        """Copy an array from the host, keeping the order of its axes in memory.

        The source may be reused on return.
        """
        return transfer.tensor_from(self, array, dtype, self._stream_or_current(stream))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
        """Allocate a contiguous tensor with undefined contents."""
        layout = dense_layout(self, as_shape(shape), as_dtype(dtype))
        self._open().check()
        # An idle block, since nothing says which stream will use it first.
        return new_tensor(layout, None)

    def zeros(
        self, shape: int | Sequence[int], dtype: Any = "float32", *, stream: Stream | None = None
    ) -> Tensor:
        """Allocate a contiguous tensor of zeros."""
        layout = dense_layout(self, as_shape(shape), as_dtype(dtype))
        return transfer.zeros(layout, self._stream_or_current(stream))

    def pinned(self, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
        """Allocate a tensor on the CPU that this device can copy asynchronously."""
        return host_copies.pinned(self, dense_layout(self._host, as_shape(shape), as_dtype(dtype)))

    def wrap(
        self,
        pointer: int,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> Tensor:
        """Use memory at an address as a tensor. `owner` lives until the work on it has ended."""
        return foreign.wrap_pointer(self, pointer, shape, dtype, strides, owner)

    def memory_stats(self) -> MemoryStats:
        """Count what this process holds here."""
        opened = self._open()
        pool = opened.pool
        with ORDER:
            pool.collect()
            workspaces = [lane.workspace for lane in opened.lanes]
            return MemoryStats(
                in_use=pool.in_use,
                cached=pool.reserved - pool.in_use,
                reserved=pool.reserved,
                peak_in_use=pool.peak_in_use,
                peak_reserved=pool.peak_reserved,
                workspace=sum(workspace.block.size for workspace in workspaces if workspace),
                pinned=opened.pinned_pool.reserved,
            )

    def empty_cache(self) -> None:
        """Give idle cached memory, and idle workspaces, back to the driver."""
        opened = self._open()
        opened.close_dropped_lanes()
        for lane in opened.all_lanes():
            lane.release_workspace()
        opened.pool.empty()
        opened.pinned_pool.empty()

    @property
    def launch_limits(self) -> LaunchLimits:
        """What a kernel launch may ask for now."""
        return self._open().launcher.limits()

    def launch_config(
        self, items: int, *, kernel: Kernel | None = None, cooperative: bool = False
    ) -> LaunchConfig:
        """Size a launch that is legal here and covers every item."""
        if kernel is not None and not (isinstance(kernel, Kernel) and kernel.device is self):
            raise ArgumentError(f"launch_config: {kernel!r} is not a kernel of {self}.")
        native = None if kernel is None else kernel._native
        return self._open().launcher.launch_config(items, native, cooperative)

    def kernel(self, code: object, name: str) -> Kernel:
        """Load a kernel from the vendor's own form of code."""
        return Kernel(self, name, self._open().launcher.load_kernel(code, name))

    @property
    def _host(self) -> Device:
        return host_device(registry())

    def _open(self) -> OpenDevice:
        if self._opened is None:
            with process.SETUP:
                self._opened = self._opened or process.open_device(self.info, self._plugin)
        return self._opened

    def _stream_or_current(self, stream: object) -> Stream:
        if stream is None:
            entered = self._current.get()
            return (self._default_stream or self.default_stream) if entered is None else entered[0]
        if not isinstance(stream, Stream):
            raise ArgumentError(
                f"The stream is {stream!r}, but must be from `device.stream()`. For another "
                "library's stream, use `device.borrow_stream`."
            )
        if stream._device is not self:
            raise ArgumentError(f"The stream is on {stream.device}, but the work is on {self}.")
        return stream

    def _transfer_stream(self) -> Stream:
        """Return the stream for copies that must not queue behind the user's other work."""
        if self._own_stream is None:
            self._own_stream = self.stream(priority="max")
        return self._own_stream


_devices: dict[tuple[Plugin, DeviceInfo], Device] = {}


def device_for(info: DeviceInfo) -> Device:
    """Return the one Device of an enumerated device."""
    key = (host.PLUGIN if info is host.HOST_INFO else registry().owner(info), info)
    return _devices.get(key) or _devices.setdefault(key, Device(info, key[0]))


@functools.lru_cache(maxsize=8)
def host_device(plugins: Registry) -> Device:
    """Return the device that NumPy arrays are on: the CPU plugin's, if that is installed."""
    return device_for((*plugins.dlpack_devices(DLPACK_CPU), host.HOST_INFO)[0])


def device(spec: Device | DeviceInfo | str | int = "auto") -> Device:
    """Return a device by name ("cuda:1"), backend, index or UUID. It takes no lease."""
    if isinstance(spec, Device):
        return spec
    info = lookup.find_device(spec)
    process.check_validity(info)
    return device_for(info)


def devices(backend: str | None = None) -> list[Device]:
    """List the devices, accelerators first. No context is made, so the process may still fork."""
    return [device_for(info) for info in lookup.list_devices(backend)]
