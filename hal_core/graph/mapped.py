"""Weights that are mapped from a file, and need not stay resident once they are packed or sent."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from typing import Any

import numpy as np

from hal_core.contract._arrays import Array


def borrowed(array: Array) -> Array:
    """Return the array; if it is mapped, as a view whose end gives its pages back to the system."""
    pages: Any = array
    while isinstance(pages, np.ndarray | memoryview):
        pages = pages.base if isinstance(pages, np.ndarray) else pages.obj
    # One that can be written may be private, and would lose what was written.
    if not (isinstance(pages, mmap.mmap) and memoryview(pages).readonly and array.size):
        return array
    first = np.frombuffer(pages, np.uint8).ctypes.data
    start, end = (address - first for address in np.lib.array_utils.byte_bounds(array))
    view = array.view()
    weakref.finalize(view, _give_back, pages, start - start % mmap.PAGESIZE, end)
    return view


def _give_back(pages: mmap.mmap, start: int, end: int) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        pages.madvise(mmap.MADV_DONTNEED, start, end - start)
