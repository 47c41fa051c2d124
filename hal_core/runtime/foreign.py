"""Memory that other libraries own or have seen, and the ordering records that they share."""

from __future__ import annotations

import bisect
import weakref
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any

from hal_core.contract import ArgumentError, Buffer, dense_strides
from hal_core.runtime.dtypes import DType, as_dtype
from hal_core.runtime.layout import (
    MOST_BYTES,
    alignment_of,
    as_integer,
    as_integers,
    as_shape,
    layout_of,
)
from hal_core.runtime.ordering import ORDER, Record
from hal_core.runtime.pool import Block
from hal_core.runtime.tensor import NOWHERE, Tensor

if TYPE_CHECKING:
    from hal_core.runtime.device import Device

Span = tuple[int, int]


class AddressMap:
    """The live records of one device's shared address ranges. Hold ORDER."""

    def __init__(self) -> None:
        self._records: dict[Span, weakref.ref[Record]] = {}
        self._by_length: dict[int, list[Span]] = defaultdict(list)
        """Sorted spans, by the bit length of their sizes, which bounds how far back to look."""
        self._dead: deque[Span] = deque()

    def record_for(self, span: Span) -> Record:
        """Return the record of exactly this range, linked with all that overlap it."""
        known = self._records.get(span)
        record = None if known is None else known()
        if record is None:
            record = Record()
            self.add(span, record)
        return record

    def add(self, span: Span, record: Record) -> None:
        """Enter a range's record, unless it is known."""
        self._forget_dead()
        record.shared = True
        known = self._records.get(span)
        if known is not None and known() is record:
            return
        reference = weakref.ref(record, lambda _: self._dead.append(span))
        neighbours = self._overlapping(span)
        for other in neighbours:
            other.overlaps = (*(alive for alive in other.overlaps if alive()), reference)
        record.overlaps = tuple(weakref.ref(other) for other in neighbours)
        if known is None:
            bisect.insort(self._by_length[(span[1] - span[0]).bit_length()], span)
        self._records[span] = reference

    def _overlapping(self, span: Span) -> list[Record]:
        start, end = span
        found = []
        for bits, spans in self._by_length.items():
            first = bisect.bisect_left(spans, (start - (1 << bits), 0))
            for other in spans[first : bisect.bisect_left(spans, (end, 0))]:
                record = self._records[other]() if other[1] > start else None
                if record is not None:
                    found.append(record)
        return found

    def _forget_dead(self) -> None:
        while self._dead:
            span = self._dead.popleft()
            if span in self._records and self._records[span]() is None:
                del self._records[span]
                bits = (span[1] - span[0]).bit_length()
                spans = self._by_length[bits]
                del spans[bisect.bisect_left(spans, span)]
                if not spans:
                    del self._by_length[bits]


_maps: dict[Device, AddressMap] = defaultdict(AddressMap)


def adopt(
    device: Device,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: DType,
    owner: object,
    readonly: bool = False,
) -> Tensor:
    """Make a tensor of foreign memory. Strides are in elements."""
    layout = layout_of(device, shape, strides, dtype, alignment_of(address))
    if not layout.nbytes:
        return Tensor(layout, NOWHERE, Record(), readonly=readonly)
    low, high = layout.extent
    start, end = address + low, address + high
    if address % dtype.itemsize:
        raise ArgumentError(
            f"The address {address:#x} is no multiple of {dtype.itemsize}, as {dtype.name} needs."
        )
    if not 0 < start < end < 1 << 64 or max(end - start, layout.nbytes) > MOST_BYTES:
        raise ArgumentError(
            f"Shape {shape} with strides {layout.strides} at {address:#x} lies outside all memory."
        )
    opened = device._open()
    with opened.active():
        base = opened.context.wrap(start, end - start)
    buffer = Buffer(handle=base.handle, offset=base.offset - low, address=address, owner=owner)
    with ORDER:
        record = _maps[device].record_for((start, end))
    return Tensor(layout, buffer, record, None, layout.is_dense, readonly)


def note_export(tensor: Tensor) -> None:
    """Make later imports of this memory follow its ordering, and delay its reuse."""
    block = tensor._record
    if isinstance(block, Block) and block.buffer.address is not None:
        with ORDER:
            block.exported = block.needs_quarantine
            _maps[tensor.device].add(
                (block.buffer.address, block.buffer.address + block.size), block
            )


def wrap_pointer(
    device: Device, pointer: Any, shape: Any, dtype: Any, strides: Any, owner: object
) -> Tensor:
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
