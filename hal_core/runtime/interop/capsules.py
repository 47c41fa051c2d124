"""Reading and making DLPack capsules.

No deleter here is Python code, since a ctypes callback wipes out a pending exception. An import
keeps the producer's capsule unconsumed, so the capsule's own destructor releases the memory. An
export is a capsule that NumPy made, with its device and type rewritten.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from hal_core.contract import ArgumentError, TensorSpec, dense_strides
from hal_core.contract._arguments import MOST_AXES
from hal_core.contract._arrays import DType, as_dtype
from hal_core.runtime.tensors.aliasing import array_at

VERSION = (1, 0)
_READ_ONLY, _COPIED = 1, 2
_LEGACY_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_TYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    (6, 8): "bool",
}
_TYPE_CODES = {name: code for (code, _), name in _TYPES.items()}


class _Description(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", _Description),
    )


# Prototypes of our own, since other libraries change those on `ctypes.pythonapi`.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class Contents:
    """What a capsule describes. Strides are in elements."""

    address: int
    device: tuple[int, int]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    readonly: bool


def read(capsule: object) -> Contents:
    """Return a capsule's contents, which stay valid for as long as it lives."""
    readonly = False
    if _is_valid(ctypes.py_object(capsule), _VERSIONED_NAME):
        managed = _Versioned.from_address(_pointer_of(capsule, _VERSIONED_NAME))
        if managed.major != VERSION[0]:
            raise ArgumentError(f"its DLPack version is {managed.major}.x, and only 1.x is known")
        found, readonly = managed.description, bool(managed.flags & _READ_ONLY)
    elif _is_valid(ctypes.py_object(capsule), _LEGACY_NAME):
        found = _Description.from_address(_pointer_of(capsule, _LEGACY_NAME))
    else:
        raise ArgumentError(f"its __dlpack__ gave {capsule!r}, not an unused DLPack capsule")
    name = _TYPES.get((found.type_code, found.bits)) if found.lanes == 1 else None
    if name is None:
        raise ArgumentError(
            f"its type (DLPack code {found.type_code}, {found.bits} bits, {found.lanes} lanes) is "
            "no real floating-point, integer or bool type"
        )
    dtype, ndim = as_dtype(name), found.ndim
    if not 0 <= ndim <= MOST_AXES:
        raise ArgumentError(f"it has {ndim} axes, and the most is {MOST_AXES}")
    shape = tuple(found.shape[:ndim])
    strides = tuple(found.strides[:ndim]) if found.strides else dense_strides(shape)
    device = (found.device_type, found.device_id)
    return Contents((found.data or 0) + found.byte_offset, device, shape, strides, dtype, readonly)


def make(
    address: int,
    spec: TensorSpec,
    device: tuple[int, int],
    owner: object,
    *,
    versioned: bool,
    readonly: bool,
    copied: bool,
) -> Any:
    """Return a capsule for memory that `owner` keeps alive."""
    if readonly and not versioned:
        raise BufferError("A read-only tensor needs DLPack 1.0: pass max_version=(1, 0).")
    capsule = (array_at(address, spec, owner, readonly) if spec.size else _empty(spec)).__dlpack__(
        max_version=VERSION if versioned else None
    )
    if versioned:
        managed = _Versioned.from_address(_pointer_of(capsule, _VERSIONED_NAME))
        managed.flags |= _COPIED if copied else 0
        made = managed.description
    else:
        made = _Description.from_address(_pointer_of(capsule, _LEGACY_NAME))
    made.device_type, made.device_id = device
    made.type_code = _TYPE_CODES[spec.dtype.name]
    if not spec.size and device[0] != 1:
        made.data = None
    return capsule


def _empty(spec: TensorSpec) -> Any:
    return np.empty(spec.shape, f"u{spec.dtype.itemsize}")
