"""A card's shared context, which CNRT and torch_mlu use too, and its memory."""

from __future__ import annotations

import contextlib
import ctypes
import operator
from collections import deque
from typing import Any, ClassVar

from hal_core.contract import (
    ArgumentError,
    BackendError,
    Buffer,
    DeviceContext,
    DeviceInfo,
    DeviceLostError,
    DeviceNotFoundError,
    OutOfMemoryError,
    PriorityRange,
    pad_up,
)
from hal_mlu import libraries, probe
from hal_mlu.bindings.cndrv import (
    DEVICE,
    GET_CONTEXT_SETTING,
    Attribute,
    ContextSetting,
    MemoryAttribute,
    MemoryType,
    cndrv,
)
from hal_mlu.bindings.cnrt import OLDEST_MAJOR, cnrt
from hal_mlu.bindings.library import INT, POINTER, UINT64
from hal_mlu.bindings.status import Status
from hal_mlu.streams import MluStream

_SPECIAL_QUEUES = (0, 1, 2)


class MluContext(DeviceContext):
    """An open card. It has no default stream: whether CNRT's is one for each thread is unknown."""

    alignment = 128
    any_opened: ClassVar[bool] = False
    """The process has called the driver, so a further call costs it nothing."""

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        MluContext.any_opened = True
        _check_runtime()
        self.ordinal = _find_ordinal(info)
        self._device = cndrv.fetch("cnDeviceGet", DEVICE, self.ordinal)
        self.handle = cndrv.fetch("cnSharedContextAcquire", POINTER, self._device)
        self.generation = self.attribute(Attribute.CAPABILITY_MAJOR)
        # An MLU370 may report the type, but CNNL neither computes with it nor converts it there.
        self.has_bfloat16 = self.generation >= 5 and bool(
            self.optional_attribute(Attribute.BFLOAT16)
        )
        self.has_tf32 = bool(self.optional_attribute(Attribute.TF32))
        self.idle_notifiers: tuple[deque[int], deque[int]] = (deque(), deque())
        """Untimed and timed notifiers that nobody refers to."""

    def attribute(self, attribute: Attribute) -> int:
        """Ask the driver about this device."""
        return cndrv.fetch("cnDeviceGetAttribute", INT, attribute, self._device)

    def optional_attribute(self, attribute: Attribute) -> int | None:
        """The same for one that an older card or driver may not know."""
        try:
            return self.attribute(attribute)
        except BackendError:
            return None

    def setting(self, setting: ContextSetting) -> int:
        """Read one of the context's limits, as it is now in this thread."""
        function = cndrv.first_of(*GET_CONTEXT_SETTING)
        union = cndrv.fetch_last(function, UINT64, self.handle, setting)
        return union & 0xFFFFFFFF if setting is ContextSetting.UNION_LIMIT else union

    def activate(self) -> object:
        # CNRT has a current device and CNDrv a current context. Neither is known to set the other.
        context = cndrv.fetch("cnCtxGetCurrent", POINTER)
        ordinal = cnrt.fetch("cnrtGetDevice", INT)
        if (ordinal, context) == (self.ordinal, self.handle):
            return None
        self.restore((self.ordinal, self.handle))
        return (ordinal, context) if context or ordinal != self.ordinal else None

    def restore(self, token: tuple[int, int]) -> None:
        cnrt.call("cnrtSetDevice", token[0])
        cndrv.call("cnCtxSetCurrent", token[1])

    def allocate(self, nbytes: int) -> Buffer:
        self.release_discarded()
        address = cnrt.fetch("cnrtMalloc", POINTER, _possible(nbytes))
        if address % self.alignment:  # CNRT promises no alignment.
            cnrt.call("cnrtFree", address)
            address = cnrt.fetch("cnrtMalloc", POINTER, nbytes + self.alignment)
        return Buffer(handle=address, address=pad_up(address, self.alignment))

    def free(self, buffer: Buffer) -> None:
        cnrt.call("cnrtFree", buffer.handle)
        self.release_discarded()

    def allocate_pinned(self, nbytes: int) -> Buffer:
        address = cnrt.fetch("cnrtHostMalloc", POINTER, _possible(nbytes))
        return Buffer(handle=address, address=address)

    def free_pinned(self, buffer: Buffer) -> None:
        cnrt.call("cnrtFreeHost", buffer.handle)

    def wrap(self, address: int, nbytes: int) -> Buffer:
        # Other vendors share our DLPack code, so the memory may be anybody's.
        if not self._owns(address, address + nbytes):
            raise ArgumentError(
                f"The {nbytes} bytes at {address:#x} are not all in the memory of {self.info}. "
                "Check the pointer, the shape and the device, or copy with `dev.tensor`."
            )
        # DLPack has no way to name an MLU's queue, so the owner's work can only be waited for.
        self.synchronize()
        return Buffer(handle=address, address=address)

    def synchronize(self) -> None:
        cnrt.call("cnrtSyncDevice")
        self.release_discarded()

    def priority_range(self) -> PriorityRange:
        """Return the range. The default is its middle, as in torch_mlu, so both ends differ."""
        ends = INT(), INT()
        cnrt.call("cnrtDeviceGetQueuePriorityRange", *map(ctypes.byref, ends))
        greatest, least = sorted(end.value for end in ends)
        return PriorityRange(least=least, greatest=greatest, default=(least + greatest + 1) // 2)

    def create_stream(self, priority: int) -> MluStream:
        """Create a queue, and see that CNRT has not clamped its priority, as it does silently."""
        queue = cnrt.fetch("cnrtQueueCreateWithPriority", POINTER, 0, priority)
        given = cnrt.fetch_last("cnrtQueueGetPriority", INT, queue)
        if given != priority:
            cnrt.call("cnrtQueueDestroy", queue)
            raise BackendError(
                f"{self.info} gave priority {given} to a queue that asked for {priority}, which is "
                "within the range that it reports. Use another priority."
            )
        return MluStream(self, queue, owned=True)

    def stream_handle(self, stream: object) -> int:
        given: Any = getattr(stream, "mlu_stream", stream)
        is_number = hasattr(given, "__index__") and not isinstance(given, bool)
        handle = operator.index(given) if is_number else -1
        if handle in _SPECIAL_QUEUES:
            raise ArgumentError(
                f"Queue {handle} may be another queue in each thread, so it cannot be borrowed. "
                "Create a queue, or use `dev.default_stream`."
            )
        if 0 < handle < 2**64:
            with contextlib.suppress(BackendError):
                if cndrv.fetch_last("cnQueueGetContext", POINTER, handle) == self.handle:
                    return handle
        raise ArgumentError(
            f"{stream!r} is not a queue of {self.info}. Pass a torch_mlu stream, or a cnrtQueue_t."
        )

    def borrow_stream(self, handle: int) -> MluStream:
        return MluStream(self, handle, owned=False)

    def _owns(self, start: int, end: int) -> bool:
        """Say whether this card's allocations cover a range. An allocator may join several."""
        wanted = {
            MemoryAttribute.TYPE: MemoryType.DEVICE,
            MemoryAttribute.DEVICE_ORDINAL: self.ordinal,
        }
        base, size = UINT64(), UINT64()
        with contextlib.suppress(BackendError):
            while 0 < start < end <= 2**64:
                found = {
                    fact: cndrv.fetch("cnGetMemAttribute", INT, fact, start) for fact in wanted
                }
                cndrv.call("cnMemGetAddressRange", ctypes.byref(base), ctypes.byref(size), start)
                if found != wanted or base.value + size.value <= start:
                    break
                start = base.value + size.value
        return start >= end


def _check_runtime() -> None:
    runtime = libraries.load("cnrt")
    version = probe.versions(runtime.code).get("cnrt")
    if version and (major := int(version.partition(".")[0])) < OLDEST_MAJOR:
        raise libraries.too_old(runtime.path, major)


def _find_ordinal(info: DeviceInfo) -> int:
    answer = probe.order(libraries.load("cndrv").code)
    if answer.get("code") == Status.NOT_INITIALIZED:
        raise DeviceLostError(
            "CNDrv cannot start in this process, most likely because it was forked from one that "
            'had used an MLU. Use the "spawn" start method.'
        )
    if "code" in answer:
        raise cndrv.error(answer["call"], answer["code"])
    uuids = [uuid.lower() for uuid in answer["uuids"]]
    # The index is also the device's number in DLPack, so it has to agree.
    if uuids[info.index : info.index + 1] != [info.uuid.lower()]:
        raise DeviceNotFoundError(
            f"CNDrv's device {info.index} is not {info.uuid}; it has {', '.join(uuids)}. Most "
            "likely CN_VISIBLE_DEVICES changed after another library started the driver: set it "
            "before that."
        )
    return info.index


def _possible(nbytes: int) -> int:
    if nbytes >= 2**62:  # ctypes would drop the high bits
        raise OutOfMemoryError(f"No card has {nbytes} bytes.")
    return nbytes
