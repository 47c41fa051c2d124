"""A stream's four transfers, at awkward sizes and offsets, and the core's strided ones."""

from __future__ import annotations

import numpy as np

import hal_core as hal
from hal_core.testing.conformance.catalog import Finding, check, native, require
from hal_core.testing.conformance.direct import check_guards
from hal_core.testing.conformance.operands import Operand, scattered
from hal_core.testing.conformance.rig import open_rig
from hal_core.testing.conformance.subject import Subject
from hal_core.testing.conformance.survey import Calls

_SIZES = (1, 2, 3, 7, 16, 63, 64, 257, 4096, 65537, (2 << 20) + 3)
_MARGIN = 256


@check("copies.{transfer}", transfer=("to_device", "to_host", "on_device", "fill"))
def a_transfer_changes_its_range_and_nothing_else(subject: Subject, transfer: str) -> Finding:
    with open_rig(subject) as rig:
        for size in _SIZES * len(subject.rounds(2)):
            whole = size + 3 * _MARGIN
            start, origin = (_MARGIN + subject.pick([0, 1, 3, 16, 61]) for _ in range(2))
            # No byte of one equals any byte of the other, so each one moved or missed shows.
            old = subject.random.integers(1, 128, whole, np.uint8)
            new = subject.random.integers(128, 256, whole, np.uint8)
            expected = old.copy()
            expected[start : start + size] = new[origin : origin + size]
            # Two ranges of one allocation as often as two allocations, as the pool gives both.
            target = rig.allocate(2 * whole)
            source = target.at(whole) if subject.chance() else rig.allocate(whole)
            rig.upload(target, old)
            rig.upload(source, new)
            if transfer == "to_device":
                rig.upload(target.at(start), new[origin : origin + size])
            elif transfer == "on_device":
                rig.stream.copy_on_device(target.at(start), source.at(origin), size)
                rig.stream.flush()
            elif transfer == "fill":
                expected[start : start + size] = byte = subject.pick([0, 0x80, 0xA5, 0xFF])
                rig.fill(target.at(start), byte, size)
            found = rig.read(target, whole)
            if transfer == "to_host":
                found = old.copy()
                rig.download(found[start : start + size], source.at(origin))
                rig.finish()
            # The very ends are left out: a fault there is in the transfers that set the scene.
            wrong = np.flatnonzero((found != expected)[8:-8]) + 8 - start
            require(
                not wrong.size,
                f"after {transfer} of {size} bytes at offset {start}, {wrong.size} bytes are "
                f"wrong, counting from the range's start: {wrong[:8].tolist()}",
            )
            rig.recycle()
    return native()


@check("copies.strided")
def views_are_read_and_written_in_place(subject: Subject) -> Finding:
    calls = Calls()
    for _ in subject.rounds(4):
        shape = tuple(subject.between(2, 6) for _ in range(3))
        values = subject.random.standard_normal(shape).astype(np.float32)
        place = Operand.output(shape, "float32", scattered(subject, 3, reverse=subject.chance()))
        before = place.image(0)
        flat = subject.device.tensor(before)
        calls.note(hal.copy, subject.device.empty(shape, "float32"), out=place.view(flat))
        place.view(flat).copy_from(values)
        after = flat.numpy()
        check_guards("the view", place, before, after)
        require((place.view(after) == values).all(), f"a write to {place.spec()} is wrong")
        require((place.view(flat).numpy() == values).all(), f"a read of {place.spec()} is wrong")
    return calls.finding("by a copy entry")
