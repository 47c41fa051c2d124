"""A tensor as the core sees it."""

from __future__ import annotations

from collections.abc import Callable

from hal_core.contract import Buffer
from hal_core.contract.specs import alignment_of
from hal_core.runtime.engine.ordering import AccessRecord, Timeline
from hal_core.runtime.tensors.layout import Layout, layout_of

NOWHERE = Buffer(handle=None, address=0)
"""The buffer of a tensor without elements."""


class View:
    """Elements in some memory, and that memory's place in the order of work."""

    __slots__ = ("buffer", "layout", "owner", "readonly", "record", "whole")

    def __init__(
        self,
        layout: Layout,
        buffer: Buffer,
        record: AccessRecord,
        owner: object = None,
        whole: bool = True,
        readonly: bool = False,
    ) -> None:
        self.layout = layout
        self.buffer = buffer
        self.record = record
        self.owner = owner
        """What keeps the memory from going back to its pool, unless this view does."""
        self.whole = whole
        """Writing it leaves nothing of what its record's memory held."""
        self.readonly = readonly

    def anchor(self) -> tuple[AccessRecord, int]:
        """Return its memory's record, and a byte count that compares with other views' of it."""
        buffer = self.buffer
        return self.record, (1 << 40) + buffer.offset if buffer.address is None else buffer.address

    def part(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> View:
        """Return another view of the memory. Strides and offset are in elements."""
        base, buffer = self.layout, self.buffer
        spec, alignment = base.spec, base.spec.alignment
        if offset:
            buffer = buffer.at(offset * spec.dtype.itemsize)
            alignment = alignment_of(
                buffer.address or buffer.offset | base.device.context.alignment
            )
        layout = layout_of(base.device, shape, strides, spec.dtype, alignment)
        whole = self.whole and layout.nbytes == base.nbytes
        return View(layout, buffer, self.record, self.owner or self, whole, self.readonly)


class OwningView(View):
    """A view that is its block's Allocation too, which saves `compute` an object."""

    __slots__ = ("__del__",)

    __del__: Callable[[], None]


def new_view(layout: Layout, queue: Timeline | None) -> View:
    """Allocate a dense view, for work on `queue` or else for the host."""
    if not layout.nbytes:
        return View(layout, NOWHERE, AccessRecord())
    allocation = layout.device.pool.allocate(layout.block_bytes, queue, layout.nbytes)
    return View(layout, allocation.block.buffer, allocation.block, allocation)
