"""Sharing one buffer among values that are needed at different times."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterable

from hal_core.contract import pad_up
from hal_core.graph.layout import Region

_SPACING = 256


def assign_offsets(regions: Iterable[Region]) -> int:
    """Give an offset to each region, which come in order of first use. Return the bytes needed."""
    gaps: list[tuple[int, int]] = []  # Starts and ends, in order.
    taken: list[tuple[int, int, int]] = []  # A heap of last uses, with starts and ends.
    top = 0
    for region in regions:
        while taken and taken[0][0] < region.first:
            _, start, end = heapq.heappop(taken)
            low = high = bisect.bisect(gaps, (start, end))
            if high < len(gaps) and gaps[high][0] == end:
                end, high = gaps[high][1], high + 1
            if low and gaps[low - 1][1] == start:
                start, low = gaps[low - 1][0], low - 1
            gaps[low:high] = [(start, end)]
        nbytes = pad_up(region.nbytes, _SPACING)
        fitting = [(end - start, n) for n, (start, end) in enumerate(gaps) if end - start >= nbytes]
        if fitting:
            start, end = gaps[place := min(fitting)[1]]
            gaps[place : place + 1] = [(start + nbytes, end)] * (end - start > nbytes)
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
            top = start + nbytes
        region.offset = start
        heapq.heappush(taken, (region.last, start, start + nbytes))
    return top
