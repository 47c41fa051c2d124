"""Memory that other libraries own or have seen, and the ordering records that they share."""

from __future__ import annotations

import bisect
import functools
import weakref
from collections import defaultdict
from typing import Any

from numpy.typing import NDArray

from hal_core.contract import ArgumentError, Buffer, dense_strides
from hal_core.contract._arguments import (
    MOST_AXES,
    MOST_BYTES,
    as_integer,
    as_integers,
    as_shape,
    refuse_masked,
)
from hal_core.contract._arrays import DType, as_dtype
from hal_core.contract.specs import alignment_of
from hal_core.discovery.registry import registry
from hal_core.runtime.engine.device_state import DeviceState
from hal_core.runtime.engine.ordering import ORDER_LOCK, AccessRecord
from hal_core.runtime.engine.pool import Block
from hal_core.runtime.engine.process import host_device
from hal_core.runtime.tensors.layout import layout_of
from hal_core.runtime.tensors.tensor import Tensor
from hal_core.runtime.tensors.view import NOWHERE, View

Span = tuple[int, int]


class AddressMap:
    """The live records of one device's shared address ranges. Hold ORDER_LOCK."""

    def __init__(self) -> None:
        self._records: dict[Span, weakref.ref[AccessRecord]] = {}
        self._by_length: dict[int, list[Span]] = defaultdict(list)
        """Sorted spans, by the bit length of their sizes, which bounds how far back to look."""
        self._dead: dict[Span, object] = {}

    def record_for(self, span: Span) -> AccessRecord:
        """Return the record of exactly this range, linked with all that overlap it."""
        record = self._live(span)
        if record is None:
            record = AccessRecord(span[1] - span[0])
            self.add(span, record)
        return record

    def add(self, span: Span, record: AccessRecord) -> None:
        """Enter a range's record, unless it is known."""
        self._forget_dead()
        record.shared = True
        if self._live(span) is record:
            return
        # No Python function, since Ctrl-C would be lost in one.
        reference = weakref.ref(record, functools.partial(self._dead.setdefault, span))
        neighbours = self._overlapping(span)
        for other in neighbours:
            other.overlaps = (*(alive for alive in other.overlaps if alive()), reference)
        record.overlaps = tuple(weakref.ref(other) for other in neighbours)
        spans = self._by_length[(span[1] - span[0]).bit_length()]
        spans[_place_of(span, spans)] = [span]
        self._records[span] = reference

    def _overlapping(self, span: Span) -> list[AccessRecord]:
        start, end = span
        found = []
        for bits, spans in self._by_length.items():
            first = bisect.bisect_left(spans, (start - (1 << bits), 0))
            for other in spans[first : bisect.bisect_left(spans, (end, 0))]:
                record = self._live(other) if other[1] > start else None
                if record is not None:
                    found.append(record)
        return found

    def _live(self, span: Span) -> AccessRecord | None:
        reference = self._records.get(span)
        return None if reference is None else reference()

    def _forget_dead(self) -> None:
        while self._dead:
            span, _ = self._dead.popitem()
            if self._live(span) is None:
                self._records.pop(span, None)
                bits = (span[1] - span[0]).bit_length()
                spans = self._by_length[bits]
                del spans[_place_of(span, spans)]
                if not spans:
                    del self._by_length[bits]


def _place_of(span: Span, spans: list[Span]) -> slice:
    """Return where it is, or belongs. So adding or removing it twice does no harm."""
    return slice(bisect.bisect_left(spans, span), bisect.bisect_right(spans, span))


_maps: dict[DeviceState, AddressMap] = defaultdict(AddressMap)


def adopt(
    device: DeviceState,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    owner: object,
    readonly: bool = False,
) -> View:
    """Make a view of foreign memory. Strides are in elements."""
    layout = layout_of(device, shape, strides, dtype, alignment_of(address))
    if not layout.nbytes:
        return View(layout, NOWHERE, AccessRecord(), readonly=readonly)
    low, high = layout.extent
    start, end = address + low, address + high
    if address % dtype.itemsize:
        raise ArgumentError(
            f"The address {address:#x} is no multiple of {dtype.itemsize}, as {dtype.name} needs."
        )
    if not 0 < start < end < 1 << 64 or max(end - start, layout.nbytes) > MOST_BYTES:
        raise ArgumentError(
            f"Shape {shape} with strides {layout.spec.byte_strides} at {address:#x} lies outside "
            "all memory."
        )
    device.backlog.admit(end - start)
    with device.active():
        base = device.context.wrap(start, end - start)
    buffer = Buffer(handle=base.handle, offset=base.offset - low, address=address, owner=owner)
    with ORDER_LOCK:
        record = _maps[device].record_for((start, end))
    return View(layout, buffer, record, None, layout.is_dense, readonly)


def unordered(tensor: Tensor) -> Tensor:
    """Return foreign memory as a tensor that follows no earlier work on it, and that none follows.

    It is for a library that orders its memory by one stream. That spares the search for overlaps,
    and the memory does not count towards the backlog, since queued work does not keep it alive.
    """
    view, record = tensor._view, AccessRecord()
    record.shared = True
    return Tensor(View(view.layout, view.buffer, record, None, view.whole, view.readonly))


def note_export(view: View) -> None:
    """Make later imports of this memory follow its ordering, and delay its reuse."""
    block = view.record
    if isinstance(block, Block) and block.buffer.address is not None:
        with ORDER_LOCK:
            block.exported = block.needs_quarantine
            _maps[view.layout.device].add(
                (block.buffer.address, block.buffer.address + block.size), block
            )


def wrap_pointer(
    device: DeviceState, pointer: Any, shape: Any, dtype: Any, strides: Any, owner: object
) -> View:
    """Check `Device.wrap`'s arguments, and adopt the memory."""
    address = as_integer(pointer, "wrap: the pointer")
    shape, dtype = as_shape(shape), as_dtype(dtype)
    if strides is None:
        return adopt(device, address, shape, dense_strides(shape), dtype, owner)
    steps = as_integers(strides, "wrap: the strides")
    if len(steps) != len(shape) or any(s % dtype.itemsize or abs(s) > MOST_BYTES for s in steps):
        raise ArgumentError(
            f"wrap: the strides are {steps}, but must be {len(shape)} numbers of bytes, each a "
            f"multiple of {dtype.itemsize}."
        )
    return adopt(device, address, shape, tuple(s // dtype.itemsize for s in steps), dtype, owner)


def is_addressable(array: NDArray[Any]) -> bool:
    """Say whether kernels can use an array where it lies."""
    itemsize = array.itemsize
    return (
        array.dtype.isnative
        and array.flags.aligned
        and (array.flags.forc or not any(stride % itemsize for stride in array.strides))
    )


def adopt_array(array: NDArray[Any], what: str) -> View:
    """Make a view of a NumPy array."""
    refuse_masked(array, what)
    dtype = as_dtype(array.dtype)
    if not is_addressable(array) or array.ndim > MOST_AXES:
        raise ArgumentError(
            f"{what} cannot be used in place: it must be aligned, in the machine's byte order, "
            f"with at most {MOST_AXES} axes and strides of whole elements. Pass a plain array."
        )
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    address, readonly = array.ctypes.data, not array.flags.writeable
    return adopt(host_device(registry()), address, array.shape, strides, dtype, array, readonly)
