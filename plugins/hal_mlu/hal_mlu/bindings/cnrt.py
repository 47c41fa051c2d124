"""CNRT 5 and later: the current device, queues, notifiers, memory and copies."""

from __future__ import annotations

from enum import IntEnum

from hal_core.contract import HalError
from hal_mlu.bindings import status
from hal_mlu.bindings.library import INT, POINTER, SIZE, UINT, Library

OLDEST_MAJOR = 5
COPY_ASYNC = ("cnrtMemcpyAsync_V3", "cnrtMemcpyAsync_V2", "cnrtMemcpyAsync")
_QUEUE = _NOTIFIER = POINTER


class CopyKind(IntEnum):
    """Not CUDA's numbers."""

    HOST_TO_DEVICE = 0
    DEVICE_TO_DEVICE = 1
    DEVICE_TO_HOST = 2


class NotifierFlag(IntEnum):
    """There is a cheaper untimed kind, 4, but CNRT 6.0 lacks it."""

    TIMED = 0
    UNTIMED = 2


def clear_last_error() -> None:
    """CNRT keeps a thread's last code, which another library would take for its own."""
    cnrt.function("cnrtGetLastError")()


def _error(function: str, code: int) -> HalError:
    clear_last_error()
    return status.error(function, code, cnrt.text("cnrtGetErrorStr", code))


cnrt: Library = Library(
    "cnrt",
    {
        "cnrtGetLibVersion": (POINTER, POINTER, POINTER),
        "cnrtGetErrorStr": (INT,),
        "cnrtGetLastError": (),
        "cnrtSetDevice": (INT,),
        "cnrtGetDevice": (POINTER,),
        "cnrtSyncDevice": (),
        "cnrtDeviceGetQueuePriorityRange": (POINTER, POINTER),
        "cnrtQueueCreateWithPriority": (POINTER, UINT, INT),
        "cnrtQueueGetPriority": (_QUEUE, POINTER),
        "cnrtQueueSync": (_QUEUE,),
        "cnrtQueueQuery": (_QUEUE,),
        "cnrtQueueDestroy": (_QUEUE,),
        "cnrtQueueWaitNotifier": (_NOTIFIER, _QUEUE, UINT),
        "cnrtNotifierCreateWithFlags": (POINTER, UINT),
        "cnrtPlaceNotifier": (_NOTIFIER, _QUEUE),
        "cnrtQueryNotifier": (_NOTIFIER,),
        "cnrtNotifierElapsedTime": (_NOTIFIER, _NOTIFIER, POINTER),
        "cnrtMalloc": (POINTER, SIZE),
        "cnrtFree": (POINTER,),
        "cnrtHostMalloc": (POINTER, SIZE),
        "cnrtFreeHost": (POINTER,),
        "cnrtMemcpy": (POINTER, POINTER, SIZE, INT),
        **dict.fromkeys(COPY_ASYNC, (POINTER, POINTER, SIZE, _QUEUE, INT)),
        "cnrtMemsetAsync": (POINTER, INT, SIZE, _QUEUE),
    },
    _error,
)
