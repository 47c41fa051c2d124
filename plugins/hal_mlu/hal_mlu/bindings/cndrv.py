"""CNDrv: devices, contexts and their limits, the owners of memory, modules and launches."""

from __future__ import annotations

import ctypes
from enum import IntEnum

from hal_core.contract import HalError
from hal_mlu.bindings import status
from hal_mlu.bindings.library import INT, POINTER, TEXT, UINT, UINT64, Library

# The plain name is a macro. The first of these reads the calling thread's limits.
GET_CONTEXT_SETTING = ("cnGetCtxConfigParam_pt", "cnGetCtxConfigParam")
DEVICE = _ADDRESS = UINT64
_CONTEXT = _MODULE = _KERNEL = _QUEUE = POINTER


class Attribute(IntEnum):
    """Facts about a device."""

    CAPABILITY_MAJOR = 0x01
    BFLOAT16 = 0x07
    TF32 = 0x08
    MAX_X = 0x201
    MAX_Y = 0x202
    MAX_Z = 0x203
    CORES_PER_CLUSTER = 0x206
    ISA = 0x20A
    NRAM_PER_CORE = 0x302
    WRAM_PER_CORE = 0x303
    SRAM_PER_CLUSTER = 0x306


class ContextSetting(IntEnum):
    """Limits that a context puts on its device."""

    VISIBLE_CLUSTERS = 1
    UNION_LIMIT = 2


class MemoryAttribute(IntEnum):
    """Facts about an address, each an int."""

    TYPE = 1
    DEVICE_ORDINAL = 7


class MemoryType(IntEnum):
    """Where an address lies. Page-locked host memory has a device's ordinal too."""

    HOST = 1
    DEVICE = 2


class JobClass(IntEnum):
    """How many cores start together: one, or all those of N clusters."""

    BLOCK = 1
    UNION1 = 4
    UNION2 = 8
    UNION4 = 16
    UNION8 = 32
    UNION16 = 64

    @property
    def clusters(self) -> int:
        """The clusters that one job takes; 0 for BLOCK."""
        return self // 4


def _error(function: str, code: int) -> HalError:
    text = TEXT()
    if cndrv.has("cnGetErrorString"):
        cndrv.function("cnGetErrorString")(code, ctypes.byref(text))
    return status.error(function, code, text.value.decode(errors="replace") if text.value else None)


cndrv: Library = Library(
    "cndrv",
    {
        "cnInit": (UINT,),
        "cnGetErrorString": (INT, POINTER),
        "cnDeviceGet": (POINTER, INT),
        "cnDeviceGetAttribute": (POINTER, INT, DEVICE),
        "cnSharedContextAcquire": (POINTER, DEVICE),
        "cnCtxGetCurrent": (POINTER,),
        "cnCtxSetCurrent": (_CONTEXT,),
        **dict.fromkeys(GET_CONTEXT_SETTING, (_CONTEXT, INT, POINTER)),
        "cnGetMemAttribute": (POINTER, INT, _ADDRESS),
        "cnMemGetAddressRange": (POINTER, POINTER, _ADDRESS),
        "cnQueueGetContext": (_QUEUE, POINTER),
        "cnModuleLoad": (TEXT, POINTER),
        "cnModuleLoadFatBinary": (POINTER, POINTER),
        "cnModuleUnload": (_MODULE,),
        "cnModuleGetKernel": (_MODULE, TEXT, POINTER),
        "cnInvokeKernel": (_KERNEL, UINT, UINT, UINT, INT, UINT, _QUEUE, POINTER, POINTER),
    },
    _error,
)
