"""Views as arrays, and whether two share bytes."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hal_core.contract import ArgumentError, TensorSpec
from hal_core.runtime.tensors.view import View

_MOST_WORK = 100_000


def array_at(address: int, spec: TensorSpec, owner: object, readonly: bool = False) -> NDArray[Any]:
    """Return unsigned integers at an address, without touching it. They keep `owner` alive."""
    interface = {
        "version": 3,
        "shape": spec.shape,
        "strides": spec.byte_strides,
        "typestr": f"=u{spec.dtype.itemsize}",
        "data": (address, readonly),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def host_array(view: View) -> NDArray[Any]:
    """Return a view of host memory as an array that keeps it alive. Nothing is waited for."""
    spec = view.layout.spec
    if not view.layout.nbytes:
        return np.empty(spec.shape, spec.dtype)
    return array_at(view.buffer.address or 0, spec, view, view.readonly).view(spec.dtype)


def is_same_view(a: View, b: View) -> bool:
    """Say whether two views that overlap show the same elements in the same places."""
    x, y = a.layout.spec, b.layout.spec
    return (
        _place(a) == _place(b)
        and (x.shape, x.dtype.itemsize) == (y.shape, y.dtype.itemsize)
        and all(n == 1 or s == t for n, s, t in zip(x.shape, x.strides, y.strides, strict=True))
    )


def overlap(a: View, b: View) -> bool:
    """Say whether two tensors of one device share a byte; a tangle too hard to judge counts."""
    is_near = b.anchor()[0] in a.anchor()[0].with_overlaps()
    if not (is_near and a.layout.nbytes and b.layout.nbytes):
        return False
    try:
        # The arrays get no names: a debugger that printed one would read device addresses.
        return np.shares_memory(
            array_at(_place(a), a.layout.spec, None),
            array_at(_place(b), b.layout.spec, None),
            max_work=_MOST_WORK,  # type: ignore[arg-type,unused-ignore]
        )
    except np.exceptions.TooHardError:
        return True


def byte_range(view: View) -> tuple[int, int]:
    """Return where a view's bytes begin and end, to compare with another of the same memory."""
    low, high = view.layout.extent
    return _place(view) + low, _place(view) + high


def check_writable(view: View, what: str) -> None:
    """Raise unless each element can be written, to a place of its own."""
    if view.readonly:
        raise ArgumentError(f"{what} is read-only. Pass memory that may be written.")
    if view.layout.is_dense or not view.layout.nbytes:
        return
    spec = view.layout.spec
    reach = 1
    for stride, size in sorted(zip(map(abs, spec.strides), spec.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ArgumentError(
                f"{what} has shape {spec.shape} and strides {spec.byte_strides}, so its elements "
                "may share memory. Pass a tensor that is not broadcast or folded onto itself."
            )
        reach += (size - 1) * stride


def _place(view: View) -> int:
    return view.anchor()[1]
