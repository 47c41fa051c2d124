"""The memory that a graph touches, taken together, and whose failures a replay inherits.

A write to part of a tensor inherits the tensor's failure, since the rest stays as it was. But what
a failed replay has spoiled, the next one writes again. So that failure passes on only where the
graph reads its own earlier results, as a running sum does.
"""

from __future__ import annotations

from collections.abc import Sequence

from hal_core.runtime.engine.ordering import AccessRecord, Submission
from hal_core.runtime.tensors.aliasing import byte_range, is_same_view, overlap
from hal_core.runtime.tensors.view import View

_MOST_PARTS = 256  # Beyond this, comparing each with each would be slow.


class Accesses:
    """What a graph reads before it has overwritten it, and what it writes."""

    def __init__(self) -> None:
        self.reads: dict[AccessRecord, None] = {}
        self.writes: dict[AccessRecord, None] = {}
        self._parts: dict[AccessRecord, list[tuple[View, bool]]] = {}
        """The views of those reads, in order, with True for one that is written."""
        self._carried: set[AccessRecord] = set()
        """What is read, and then overwritten by an included graph, whose views are gone."""
        self._renewed: list[AccessRecord] | None = None
        self._beneath: dict[AccessRecord, Submission | None] = {}
        """For each record that replays renew, its last writer that was no such replay."""

    def add(self, reads: Sequence[View], writes: Sequence[View]) -> None:
        """Note one step's operands."""
        for view, written in [*((v, False) for v in reads), *((v, True) for v in writes)]:
            record = view.record
            if record in self.reads or not (record in self.writes or (written and view.whole)):
                self.reads[record] = None
                self._parts.setdefault(record, []).append((view, written))
            if written:
                self.writes[record] = None

    def include(self, other: Accesses) -> None:
        """Note all of another graph's."""
        for record, parts in other._parts.items():
            if record in self.reads or record not in self.writes:
                self.reads[record] = None
                self._parts.setdefault(record, []).extend(parts)
        self._carried |= other._carried | (self.reads.keys() & (other.writes.keys() - other.reads))
        self.writes.update(other.writes)

    def reads_after(self, replay: str) -> tuple[AccessRecord, ...]:
        """Return the records whose failures the next replay inherits.

        `replay` is its step's label: that very object marks this graph's own submissions.
        """
        if self._renewed is None:
            both = (self.reads.keys() & self.writes) - self._carried
            self._renewed = [record for record in both if _is_renewed(self._parts[record])]
        if not self._renewed:
            return tuple(self.reads)
        reads = self.reads.copy()
        for record in self._renewed:
            writer = record.writer
            if writer is None or writer.label is not replay:
                self._beneath[record] = None if writer is record.stale_writer else writer
            elif not (first := self._beneath.get(record)) or (first.done and not first.failure):
                del reads[record]
        return tuple(reads)


def _is_renewed(parts: Sequence[tuple[View, bool]]) -> bool:
    """Say whether nothing that is read there is left over from the replay before."""
    if len(parts) > _MOST_PARTS:
        return False
    for place, (view, written) in enumerate(parts):
        stale = not written and any(w and overlap(view, other) for other, w in parts[place:])
        if stale and not _is_covered(view, [other for other, w in parts[:place] if w]):
            return False
    return True


def _is_covered(view: View, writes: Sequence[View]) -> bool:
    """Say whether it is plain that these writes leave none of its bytes."""
    low, high = byte_range(view)
    tiles: list[View] = []
    for write in writes:
        start, end = byte_range(write)
        if is_same_view(view, write) or (write.layout.is_dense and start <= low and high <= end):
            return True
        if low <= start and end <= high and not any(overlap(write, tile) for tile in tiles):
            tiles.append(write)
    return sum(tile.layout.nbytes for tile in tiles) == high - low
