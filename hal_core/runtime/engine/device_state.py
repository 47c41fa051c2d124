"""What the runtime keeps for a device once its context exists."""

from __future__ import annotations

import weakref
from collections import deque
from types import TracebackType
from typing import TYPE_CHECKING, Any

from hal_core.contract import Buffer, DeviceContext, DeviceInfo, DeviceLostError, NativeStream
from hal_core.contract._recovery import new_lock
from hal_core.discovery.plugin import Plugin
from hal_core.discovery.registry import DLPACK_CPU
from hal_core.runtime.engine.backlog import Backlog
from hal_core.runtime.engine.ordering import MOST_UNREPORTED, ORDER_LOCK, Failure
from hal_core.runtime.engine.pool import MemoryPool

if TYPE_CHECKING:
    from hal_core.runtime.engine.queue import Queue

_DLPACK_CUDA = 2

ABANDONED_WORK: list[object] = []
"""Work whose end can no longer be seen. What it uses is never freed."""


class DeviceState:
    """A context, its queues and its pools."""

    def __init__(self, info: DeviceInfo, plugin: Plugin, context: DeviceContext) -> None:
        self.info = info
        self.plugin = plugin
        self.context = context
        self.is_host = plugin.info.dlpack_device_type == DLPACK_CPU
        self.speaks_cuda_protocols = plugin.info.dlpack_device_type == _DLPACK_CUDA
        self.facade: Any = None
        """The Device that users hold, once one has asked."""
        self.fault: str | None = None
        """Why nothing can run here any more."""
        self.queues: set[Queue] = set()
        self.dropped_queues: set[Queue] = set()
        """Queues whose streams are gone, to be closed once they are idle."""
        self.unreported = deque[Failure](maxlen=MOST_UNREPORTED)
        """The failures of closed queues, for the next wait on the device."""
        self.backlog = Backlog(self.all_queues, lambda: self.pool.lent() | self.pinned_pool.lent())
        self.pool = MemoryPool(self, context.allocate, context.free, "memory")
        self.pinned_pool = MemoryPool(
            self, self._allocate_pinned, context.free_pinned, "pinned host memory"
        )
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()
        """Holders of memory that they can do without, and drop at their `release()`."""
        self.capture_lock = new_lock()
        """Held during the vendor's capture, and during a device-wide wait."""
        self.capture_streams: dict[int, NativeStream] = {}
        """By priority."""
        with self.active():
            self.priority_range = plugin.priority_range(context)

    def __str__(self) -> str:
        return str(self.info)

    def active(self) -> _Activation:
        """Return a context manager for native calls, which also notices the device's loss."""
        return _Activation(self)

    def check(self) -> None:
        """Raise if the device is lost."""
        if self.fault is not None:
            raise DeviceLostError(self.fault)

    def create_stream(self, priority: int) -> NativeStream:
        """Create a native stream."""
        with self.active():
            return self.plugin.create_stream(self.context, priority)

    def all_queues(self) -> list[Queue]:
        """Return the queues as they are now."""
        with ORDER_LOCK:
            return list(self.queues)

    def close_dropped_queues(self) -> None:
        """Close the dropped queues that have become idle."""
        for queue in self.dropped_queues.copy():
            if queue.close_if_idle():
                self.dropped_queues.discard(queue)

    def lose(self, error: BaseException) -> None:
        """Refuse all further work, and fail what is queued."""
        if self.fault is None:
            self.fault = f"{self.info} is lost: {error} Restart the process to use it again."
        self.abandon_work(DeviceLostError(self.fault))

    def abandon_work(self, cause: BaseException) -> None:
        """End every queued submission as failed, without asking the device."""
        with ORDER_LOCK:
            for queue in self.queues:
                queue.is_usable = False
                while queue.pending:
                    submission = queue.pending[0]
                    ABANDONED_WORK.append(submission)
                    submission.fail(cause)
                    submission.done = True
                    queue.pending.popleft()

    def _allocate_pinned(self, nbytes: int) -> Buffer:
        buffer = self.context.allocate_pinned(nbytes)
        if buffer is None:
            raise NoPinnedMemoryError
        return buffer


class NoPinnedMemoryError(Exception):
    """The backend has no such kind of memory, so ordinary host memory is to be used."""


class _Activation:
    __slots__ = ("_device", "_token")

    def __init__(self, device: DeviceState) -> None:
        self._device = device

    def __enter__(self) -> None:
        device = self._device
        device.check()
        try:
            self._token = device.context.activate()
        except DeviceLostError as error:
            device.lose(error)
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, DeviceLostError):
            self._device.lose(error)
        if self._token is not None:
            self._device.context.restore(self._token)
