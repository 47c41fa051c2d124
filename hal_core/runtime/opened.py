"""What the runtime keeps for a device once its context exists."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING

from hal_core.contract import Buffer, DeviceContext, DeviceInfo, DeviceLostError, NativeStream
from hal_core.discovery.plugin import Plugin
from hal_core.runtime.launching import Launcher
from hal_core.runtime.ordering import ORDER, Operation
from hal_core.runtime.pool import MemoryPool

if TYPE_CHECKING:
    from hal_core.runtime.lane import Lane

OPENED: list[OpenDevice] = []
"""Every device that this process has opened."""

ABANDONED_WORK: list[object] = []
"""Work whose end can no longer be seen. What it uses is never freed."""


class OpenDevice:
    """A context, its lanes and its pools."""

    def __init__(self, info: DeviceInfo, plugin: Plugin, context: DeviceContext) -> None:
        self.info = info
        self.plugin = plugin
        self.context = context
        self.fault: str | None = None
        """Why nothing can run here any more."""
        self.lanes: set[Lane] = set()
        self.dropped_lanes: deque[Lane] = deque()
        """Lanes whose streams are gone, to be closed once they are idle."""
        self.pool = MemoryPool(self, context.allocate, context.free, "memory")
        self.pinned_pool = MemoryPool(
            self, self._allocate_pinned, context.free_pinned, "pinned host memory"
        )
        self.launcher = context._services = Launcher(self)
        self.large_upload: Sequence[Operation] = ()
        self.capture_lock = threading.Lock()
        self.capture_stream: NativeStream | None = None
        with self.active():
            self.priority_range = plugin.priority_range(context)
        OPENED.append(self)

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

    def all_lanes(self) -> list[Lane]:
        """Return the lanes as they are now."""
        with ORDER:
            return list(self.lanes)

    def close_dropped_lanes(self) -> None:
        """Close the dropped lanes that have become idle."""
        for _ in range(len(self.dropped_lanes)):
            try:
                lane = self.dropped_lanes.popleft()
            except IndexError:
                return
            if not lane.close_if_idle():
                self.dropped_lanes.append(lane)

    def lose(self, error: BaseException) -> None:
        """Refuse all further work, and fail what is queued."""
        if self.fault is None:
            self.fault = f"{self.info} is lost: {error} Restart the process to use it again."
        self.abandon_work(DeviceLostError(self.fault))

    def abandon_work(self, cause: BaseException) -> None:
        """End every queued operation as failed, without asking the device."""
        with ORDER:
            for lane in self.lanes:
                lane.is_usable = False
                while lane.pending:
                    operation = lane.pending.popleft()
                    ABANDONED_WORK.append(operation)
                    operation.fail(cause)
                    operation.done = True

    def _allocate_pinned(self, nbytes: int) -> Buffer:
        buffer = self.context.allocate_pinned(nbytes)
        if buffer is None:
            raise NoPinnedMemoryError
        return buffer


class NoPinnedMemoryError(Exception):
    """The backend has no such kind of memory, so ordinary host memory is to be used."""


class _Activation:
    __slots__ = ("_opened", "_token")

    def __init__(self, opened: OpenDevice) -> None:
        self._opened = opened

    def __enter__(self) -> None:
        opened = self._opened
        opened.check()
        try:
            self._token = opened.context.activate()
        except DeviceLostError as error:
            opened.lose(error)
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, DeviceLostError):
            self._opened.lose(error)
        if self._token is not None:
            self._opened.context.restore(self._token)
