"""Descriptions of tensors for the copy engine of capability 9.0."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from hal_core.contract import pad_up
from hal_cuda.bindings import driver

NBYTES = 128
_ALIGNMENT = 64
_TWO_BYTES = 1  # CUtensorMapDataType
_SWIZZLE_128_BYTES = 3
_FETCH_256_BYTES = 3  # CUtensorMapL2promotion


class TensorMap(NamedTuple):
    """A tensor of two-byte elements, innermost axis first, and the box that one copy moves.

    The box arrives in swizzled rows of 128 bytes.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, for all axes but the first."""
    box: tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def encoded(tensor: TensorMap, address: int) -> bytes:
    """Return the CUtensorMap that a kernel takes."""
    room, axes = ctypes.create_string_buffer(NBYTES + _ALIGNMENT), len(tensor.shape)
    place = pad_up(ctypes.addressof(room), _ALIGNMENT)
    driver.call(
        "cuTensorMapEncodeTiled",
        *(c_void_p(place), _TWO_BYTES, axes, c_void_p(address)),
        (c_uint64 * axes)(*tensor.shape),
        (c_uint64 * axes)(*(2 * stride for stride in tensor.strides)),
        (c_uint32 * axes)(*tensor.box),
        (c_uint32 * axes)(*[1] * axes),
        *(0, _SWIZZLE_128_BYTES, _FETCH_256_BYTES, 0),  # Not interleaved; zeros beyond the edges.
    )
    return ctypes.string_at(place, NBYTES)
