"""A device as users hold it. It makes the other objects, and the floors below do the work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hal_core import contract
from hal_core.contract import DeviceInfo, DeviceUsage, PriorityRange
from hal_core.contract._arguments import as_flag, as_shape
from hal_core.contract._arrays import as_dtype
from hal_core.contract._recovery import recovering
from hal_core.contract.sizes import parse_size
from hal_core.discovery import lookup
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import registry
from hal_core.runtime.copies import assigning, on_device, with_host
from hal_core.runtime.engine import process
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.launching import Launcher
from hal_core.runtime.engine.memory_stats import MemoryStats
from hal_core.runtime.engine.ordering import ORDER_LOCK
from hal_core.runtime.engine.pool import lift_quarantine
from hal_core.runtime.interop.importing import as_array
from hal_core.runtime.kernel import Kernel, native_kernel
from hal_core.runtime.stream import Stream, stream_state
from hal_core.runtime.streams.recording import forbid_during_capture
from hal_core.runtime.streams.settings import resolve_kind, resolve_priority
from hal_core.runtime.streams.state import STREAMS, StreamState, new_stream, stream_for
from hal_core.runtime.streams.tracing import TRACE
from hal_core.runtime.streams.waiting import deadline_after, wait_for_device
from hal_core.runtime.tensors.foreign import wrap_pointer
from hal_core.runtime.tensors.layout import dense_layout
from hal_core.runtime.tensors.tensor import Tensor, above
from hal_core.runtime.tensors.view import new_view


@recovering
class Device:
    """One device, from `hal.device`, `hal.devices` or a lease.

    Its context is made at its first use. If a fault kills that, every method that needs it raises
    DeviceLostError from then on.

    Attributes:
        info: Its name, UUID and sizes.
    """

    def __init__(self, info: DeviceInfo, plugin: Plugin) -> None:
        self.info = info
        self._plugin = plugin
        self._state: DeviceState | None = None
        self._default_stream: Stream | None = None

    def __str__(self) -> str:
        return str(self.info)

    def __repr__(self) -> str:
        return f"<Device {self.info}: {self.info.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.info.uuid,)

    def usage(self) -> DeviceUsage:
        """Measure its load now, without making a context.

        Returns:
            Its free memory, utilization and processes. What is unknown is None.
        """
        return self._plugin.usage(self.info)

    @property
    def libraries(self) -> dict[str, str | None]:
        """The versions of its vendor libraries; None for one that is absent."""
        return {library.name: library.version for library in self._plugin.libraries()}

    @property
    def priority_range(self) -> PriorityRange:
        """Its stream priorities. A smaller number is more urgent."""
        return device_state(self).priority_range

    @property
    def default_stream(self) -> Stream:
        """The vendor's own default stream. On the CPU it runs work in the calling thread."""
        self._default_stream = self._default_stream or Stream(STREAMS[device_state(self)].default)
        return self._default_stream

    @property
    def current_stream(self) -> Stream:
        """The stream of the innermost `with stream:` in this thread or task, else the default."""
        entered = STREAMS[device_state(self)].entered.get()
        return self.default_stream if entered is None else entered[1]

    def stream(
        self, *, priority: str | int = "default", kind: str = "default", profiling: bool = False
    ) -> Stream:
        """Create an asynchronous stream.

        Args:
            priority: "min", "default", "max", or a number within `priority_range`.
            kind: "default" or "in_order"; or "out_of_order", on which independent work overlaps.
            profiling: Keep each operation's time, for `Stream.profile`.

        Returns:
            The stream. It is released when it is closed, or dropped and idle.

        Raises:
            ArgumentError: The priority or the kind is none of those.
        """
        resolved_kind, state = resolve_kind(kind), device_state(self)
        number = resolve_priority(priority, state.priority_range, self)
        return Stream(new_stream(state, number, resolved_kind, as_flag(profiling, "profiling")))

    def borrow_stream(self, obj: object) -> Stream:
        """Queue work on another library's stream.

        Args:
            obj: A PyTorch, CuPy or cuda.core stream, or a native handle that you keep valid.

        Returns:
            A stream for it. Closing that leaves the library's own alive.

        Raises:
            ArgumentError: It is no stream of this device.
            UnsupportedError: The backend cannot borrow streams.
        """
        if isinstance(obj, Stream):
            self._stream(obj)
            return obj
        streams = STREAMS[device_state(self)]
        borrowed = streams.borrow(obj)
        return self.default_stream if borrowed is streams.made_default else Stream(borrowed)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for every stream.

        Args:
            timeout: The most seconds to wait. With None it waits for other libraries' work too.

        Raises:
            WaitTimeoutError: The time ran out. The work goes on.
            BackendError: Some of the work failed. Each failure is raised once.
            CaptureError: The caller is capturing a graph.
        """
        deadline, state = deadline_after(timeout), device_state(self)
        forbid_during_capture("Waiting for a device")
        wait_for_device(state, deadline)
        if deadline is None:
            lift_quarantine(state, [state.pool, state.pinned_pool])
        state.close_dropped_queues()

    def tensor(self, array: Any, dtype: Any = None, *, stream: Stream | None = None) -> Tensor:
        """Copy an array to this device, keeping the order of its axes in memory.

        Args:
            array: Anything that NumPy can read, or a tensor. It may be reused on return.
            dtype: The tensor's type; by default the array's.
            stream: Where the copy is queued; by default the current stream.

        Returns:
            A new tensor.

        Raises:
            ArgumentError: It holds no real numbers, or some that an integer `dtype` cannot.
            OutOfMemoryError: It does not fit.

        Example:
            >>> hal.device("cpu").tensor([1, 2], "float16")
            Tensor(shape=(2,), dtype=float16, device=cpu:0)
        """
        state = self._stream(stream)
        if tracer := TRACE.get():
            return tracer.from_array(state.device, array, dtype)
        forbid_during_capture("A copy from the host")
        return Tensor(assigning.from_array(as_array(array, "tensor: the array"), dtype, state))

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
        """Allocate a tensor with undefined contents.

        Args:
            shape: Its sizes.
            dtype: bool, an integer type, float16, bfloat16, float32 or float64.

        Returns:
            A contiguous tensor.

        Raises:
            ArgumentError: The shape or the type is invalid.
            OutOfMemoryError: It does not fit.
        """
        layout = dense_layout(device_state(self), as_shape(shape), as_dtype(dtype))
        layout.device.check()
        if tracer := TRACE.get():
            return tracer.blank(layout, zeroed=False)
        # An idle block, since nothing says which stream will use it first.
        return Tensor(new_view(layout, None))

    def zeros(
        self, shape: int | Sequence[int], dtype: Any = "float32", *, stream: Stream | None = None
    ) -> Tensor:
        """Allocate a tensor of zeros.

        Args:
            shape: Its sizes.
            dtype: bool, an integer type, float16, bfloat16, float32 or float64.
            stream: Where the filling is queued; by default the current stream.

        Returns:
            A contiguous tensor.

        Raises:
            ArgumentError: The shape or the type is invalid.
            OutOfMemoryError: It does not fit.
        """
        layout = dense_layout(device_state(self), as_shape(shape), as_dtype(dtype))
        if tracer := TRACE.get():
            return tracer.blank(layout, zeroed=True)
        return Tensor(on_device.zeros(layout, self._stream(stream)))

    def ones(
        self, shape: int | Sequence[int], dtype: Any = "float32", *, stream: Stream | None = None
    ) -> Tensor:
        """Allocate a tensor of ones.

        Args:
            shape: Its sizes.
            dtype: Its type.
            stream: Where the filling is queued; by default the current stream.

        Returns:
            A contiguous tensor.

        Raises:
            ArgumentError: The shape or the type is invalid, or cannot hold a value.
        """
        return self.full(shape, 1, dtype, stream=stream)

    def full(
        self,
        shape: int | Sequence[int],
        value: float,
        dtype: Any = None,
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        """Allocate a tensor of one number.

        Args:
            shape: Its sizes.
            value: The number.
            dtype: By default bool, int64 or float32, as the number is.
            stream: Where the filling is queued; by default the current stream.

        Returns:
            A contiguous tensor.

        Raises:
            ArgumentError: The shape or the type is invalid, or cannot hold a value.
        """
        return above.filling.full(self, shape, value, dtype, stream)

    def arange(
        self,
        start: float,
        stop: float | None = None,
        step: float = 1,
        dtype: Any = None,
        *,
        stream: Stream | None = None,
    ) -> Tensor:
        """Allocate evenly spaced numbers, as `range` gives them.

        Args:
            start: The first number; without `stop`, it is that, and the first is 0.
            stop: The end, which is left out.
            step: The spacing.
            dtype: By default int64, or float32 if any of those is a float.
            stream: Where the filling is queued; by default the current stream.

        Returns:
            A contiguous tensor.

        Raises:
            ArgumentError: The shape or the type is invalid, or cannot hold a value.
        """
        return above.filling.arange(self, (start, stop, step), dtype, stream)

    def pinned(self, shape: int | Sequence[int], dtype: Any = "float32") -> Tensor:
        """Allocate host memory that this device can copy while it does other work.

        Args:
            shape: Its sizes.
            dtype: Its type.

        Returns:
            A contiguous tensor on the CPU, with undefined contents. `numpy(copy=False)` shares it.

        Raises:
            ArgumentError: The shape or the type is invalid.
            OutOfMemoryError: No more memory can be pinned.
        """
        layout = dense_layout(process.host_device(registry()), as_shape(shape), as_dtype(dtype))
        return Tensor(with_host.pinned(device_state(self), layout))

    def wrap(
        self,
        pointer: int,
        shape: int | Sequence[int],
        dtype: Any,
        *,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> Tensor:
        """Use memory at an address as a tensor. That the address is valid is your promise.

        Args:
            pointer: The address of the first element, on this device.
            shape: The sizes.
            dtype: The elements' type.
            strides: In bytes; by default contiguous.
            owner: Kept alive until the tensor is dropped and the work on it has ended.

        Returns:
            A tensor that shares the memory.

        Raises:
            ArgumentError: The range is misaligned, or can be seen not to be this device's.
            UnsupportedError: The backend's memory has no addresses.
        """
        return Tensor(wrap_pointer(device_state(self), pointer, shape, dtype, strides, owner))

    def memory_stats(self) -> MemoryStats:
        """Count what this process holds here.

        Returns:
            The bytes in use, cached and reserved, with their peaks.
        """
        state = device_state(self)
        pool = state.pool
        for queue in state.all_queues():
            queue.poll()
        with ORDER_LOCK:
            pool.recount()
            workspaces = [queue.workspace for queue in state.queues]
            return MemoryStats(
                in_use=pool.in_use,
                cached=pool.reserved - pool.in_use,
                reserved=pool.reserved,
                peak_in_use=pool.peak_in_use,
                peak_reserved=pool.peak_reserved,
                workspace=sum(workspace.block.size for workspace in workspaces if workspace),
                pinned=state.pinned_pool.reserved,
                queued=sum(state.backlog.held().values()),
            )

    @property
    def queue_limit(self) -> int:
        """The bytes that queued work may keep alive before a call that needs more memory waits.

        It is 1 GiB until you set it, to bytes or to a text such as "256MiB".
        """
        return device_state(self).backlog.limit

    @queue_limit.setter
    def queue_limit(self, size: int | str) -> None:
        device_state(self).backlog.set_limit(parse_size(size, "queue_limit"))

    def empty_cache(self) -> None:
        """Give idle cached memory, and idle workspaces, back to the driver."""
        state = device_state(self)
        state.close_dropped_queues()
        for queue in state.all_queues():
            queue.release_workspace()
        state.pool.empty()
        state.pinned_pool.empty()

    @property
    def launch_limits(self) -> contract.LaunchLimits:
        """What a kernel launch may ask for now. UnsupportedError if it launches no kernels."""
        return Launcher(device_state(self)).limits()

    def launch_config(
        self, items: int, *, kernel: Kernel | None = None, cooperative: bool = False
    ) -> contract.LaunchConfig:
        """Size a launch.

        Args:
            items: How many pieces of work there are, from 0 to 2**63 - 1.
            kernel: The kernel to be launched, whose own needs are then allowed for.
            cooperative: All workers must run at the same time.

        Returns:
            A configuration that is legal here and covers every item.

        Raises:
            ArgumentError: `items` is out of range, or the kernel is another device's.
            UnsupportedError: The backend launches no kernels.
        """
        native = None if kernel is None else native_kernel(kernel, self)
        return Launcher(device_state(self)).launch_config(items, native, cooperative)

    def kernel(self, code: object, name: str) -> Kernel:
        """Load a kernel of your own.

        Args:
            code: In the vendor's own form, such as CUDA C++, OpenCL C or, for the CPU, LLVM IR.
            name: The function in it.

        Returns:
            The kernel, which a call launches.

        Raises:
            ArgumentError: The code does not compile, or lacks the name.
            UnsupportedError: The backend cannot load kernels.
        """
        return Kernel(self, device_state(self), code, name)

    def _stream(self, stream: Stream | None) -> StreamState:
        return stream_for(device_state(self), stream_state(stream))


_devices: dict[tuple[Plugin, DeviceInfo], Device] = {}


def device_state(device: Device) -> DeviceState:
    """Return the state behind a device, opening it if need be."""
    device._state = device._state or process.open_device(device._plugin, device.info)
    return device._state


def facade(state: DeviceState) -> Device:
    """Return the Device in front of a state."""
    found: Device = state.facade or _device_for(state.plugin, state.info)
    state.facade = found
    return found


def _device_for(plugin: Plugin, info: DeviceInfo) -> Device:
    return _devices.get((plugin, info)) or _devices.setdefault((plugin, info), Device(info, plugin))


def device(spec: Device | DeviceInfo | str | int = "auto") -> Device:
    """Return a device. It takes no lease, and makes no context yet.

    Args:
        spec: A name such as "cuda:1", a backend such as "cpu", an index among the best backend's
            devices (-1 is the CPU), a UUID, or "auto". That is `select_device`'s choice, else
            HAL_DEVICE, else this process's first lease, else the best device.

    Returns:
        The same object for the same device, every time.

    Raises:
        DeviceNotFoundError: It is absent or unusable. The message says why, and what to do.
        ArgumentError: `spec` is none of those forms.

    Example:
        >>> print(hal.device("cpu"))
        cpu:0
    """
    if isinstance(spec, Device):
        return spec
    info = lookup.find_device(spec)
    process.check_validity(info)
    return _device_for(registry().owner(info), info)


def devices(backend: str | None = None) -> list[Device]:
    """List the devices. No context is made, so the process may still fork.

    Args:
        backend: The name of one backend, such as "cuda"; by default all.

    Returns:
        The devices, accelerators first.

    Raises:
        DeviceNotFoundError: There is no such backend, or its plugin is broken.
    """
    return [_device_for(registry().owner(info), info) for info in lookup.list_devices(backend)]
