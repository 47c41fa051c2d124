"""Whether tensors share bytes."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, TensorSpec
from hal_core.runtime.tensor import Tensor

_MOST_WORK = 100_000


def array_at(address: int, spec: TensorSpec, owner: object, readonly: bool = False) -> NDArray[Any]:
    """Return unsigned integers at an address, without touching it. They keep `owner` alive."""
    itemsize = spec.dtype.itemsize
    interface = {
        "version": 3,
        "shape": spec.shape,
        "strides": tuple(stride * itemsize for stride in spec.strides),
        "typestr": f"=u{itemsize}",
        "data": (address, readonly),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """Say whether two tensors that overlap show the same elements in the same places."""
    return (
        _place(a) == _place(b)
        and a.shape == b.shape
        and a.dtype.itemsize == b.dtype.itemsize
        and all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
    )


def overlap(a: Tensor, b: Tensor) -> bool:
    """Say whether two tensors of one device share a byte; a tangle too hard to judge counts."""
    if b._record not in a._record.with_overlaps() or not (a.nbytes and b.nbytes):
        return False
    try:
        # The arrays get no names: a debugger that printed one would read device addresses.
        return np.shares_memory(
            array_at(_place(a), a._layout.spec, None),
            array_at(_place(b), b._layout.spec, None),
            max_work=_MOST_WORK,  # type: ignore[arg-type,unused-ignore]
        )
    except np.exceptions.TooHardError:
        return True


def check_writable(tensor: Tensor, what: str) -> None:
    """Raise unless each element can be written, to a place of its own."""
    if tensor._readonly:
        raise ArgumentError(f"{what} is read-only. Pass memory that may be written.")
    if tensor._layout.is_dense or not tensor.nbytes:
        return
    spec = tensor._layout.spec
    reach = 1
    for stride, size in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ArgumentError(
                f"{what} has shape {tensor.shape} and strides {tensor.strides}, so its elements "
                "may share memory. Pass a tensor that is not broadcast or folded onto itself."
            )
        reach += (size - 1) * stride


def _place(tensor: Tensor) -> int:
    buffer = tensor._buffer
    return (1 << 40) + buffer.offset if buffer.address is None else buffer.address
